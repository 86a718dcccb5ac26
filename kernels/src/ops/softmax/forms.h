// What softmax and log_softmax differ in. A path keeps a `term` for each value, given x - max and
// its power, and then normalises it with the `scale` of the powers' sum. A sum of 1 changes
// nothing.
#pragma once

#include <initializer_list>

#include "simd/block.h"

namespace lodserve::softmax_paths {

using namespace simd;

struct Probabilities {
  template <class T>
  static T term(const T&, const T& power) {
    return power;
  }
  static F32 scale(F32 sum) { return 1 / sum; }
  static F32 normalized(F32 term, F32 scale) { return term * scale; }
};

struct Logarithms {
  template <class T>
  static T term(const T& shifted, const T&) {
    return shifted;
  }

  // ln(sum), for a sum that is NaN, or finite and at least 1.
  static F32 scale(F32 sum) {
    // sum = 2^n m, with m from sqrt(1/2) to sqrt(2).
    constexpr int32_t kRootOfHalf = 0x3f3504f3;
    const I32 magnitude = I32(sum) & INT32_MAX, n = (magnitude - kRootOfHalf) >> 23;
    const F32 m = F32(magnitude - (n << 23));
    // ln m = 2 atanh(s). The second summand is 0, or the NaN that m has lost.
    const F32 s = (m - 1) / (m + 1) + (sum - sum), square = s * s;
    F32 series = splat(2.0f / 9);
    for (float factor : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f})
      series = fma(series, square, splat(factor));
    return fma(__builtin_convertvector(n, F32), splat(0.693147181f), s * series);
  }

  static F32 normalized(F32 term, F32 scale) { return term - scale; }
};

template <class Form>
Block normalized(const Block& terms, const Block& scales) {
  return each([&](int i) { return Form::normalized(terms[i], scales[i]); });
}

}  // namespace lodserve::softmax_paths
