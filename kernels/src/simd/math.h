// Elementary functions of any float. NaN stays NaN in all of them.
#pragma once

#include <limits>

#include "simd/exp.h"

namespace lodserve::simd {

inline F32 magnitude(F32 x) { return F32(I32(x) & 0x7fffffff); }

// Within 7e-7 relative. It is 0 below -87.7, and infinite above 87.7.
[[gnu::always_inline]] inline F32 exp(F32 x) {
  const F32 small = exp_nonpositive(-magnitude(x));
  return x > 0 ? 1 / small : small;
}

// Within 8e-7 relative, even near 0. It is 0 below -87.7.
[[gnu::always_inline]] inline F32 sigmoid(F32 x) {
  const F32 small = exp_nonpositive(-magnitude(x));
  return (x > 0 ? splat(1) : small) / (1 + small);
}

// Within 3e-7 absolute: tiny results have few correct digits.
[[gnu::always_inline]] inline F32 tanh(F32 x) {
  const F32 small = exp_nonpositive(-2 * magnitude(x));
  return (x < 0 ? small - 1 : 1 - small) / (1 + small);
}

// Within 4e-7 relative. 0 gives -inf, and a negative number NaN.
[[gnu::always_inline]] inline F32 log(F32 x) {
  using Limits = std::numeric_limits<float>;
  constexpr int32_t kRootHalf = 0x3f3504f3;

  // x = m 2^n, with m from sqrt(1/2) to sqrt(2).
  const I32 subnormal = x < Limits::min();
  const I32 above = I32(magnitude(subnormal ? x * 0x1p23f : x)) - kRootHalf;
  const F32 n = __builtin_convertvector((above >> 23) - (subnormal & 23), F32);
  const F32 m = F32((above & 0x7fffff) + kRootHalf);

  // ln m = 2 atanh(s), as a series.
  const F32 s = (m - 1) / (m + 1), z = s * s;
  const F32 high = fma(z, splat(2.f / 7), splat(2.f / 5));
  const F32 series = fma(z, fma(z, high, splat(2.f / 3)), splat(2));
  const F32 result = fma(n, splat(0.693147181f), s * series);

  const F32 undefined = x == 0 ? splat(-Limits::infinity()) : splat(Limits::quiet_NaN());
  return x > 0 ? (x == Limits::infinity() ? x : result) : undefined;
}

// x^y for y from 0 to 1. The relative error grows with |y ln x|, to 1e-5 at the ends of the range.
// x^0 is 1, whatever x is.
[[gnu::always_inline]] inline F32 pow(F32 x, float y) {
  return y == 0 ? splat(1) : exp(y * log(x));
}

// x^0.4 within 7e-7 relative, in a third of pow's instructions. A subnormal x gives less than
// 1e-15.
[[gnu::always_inline]] inline F32 pow_two_fifths(F32 x) {
  using U32 = uint32_t __attribute__((vector_size(sizeof(F32))));
  // A float's bits are nearly its logarithm, so a fifth of them gives x^-0.2 within 4%.
  const F32 root = F32(0x4c2b1a00 - (U32(x) >> 16) * (65536 / 5));
  const F32 square = root * root, guess = x * root * square;
  // The result is guess (1 + e)^-0.6, with a minimax fit for |e| < 0.16. Only infinity is clamped.
  const F32 e = min(guess * square - 1, splat(1)), e2 = e * e;
  const auto pair = [&](float low, float high) { return fma(e, splat(high), splat(low)); };
  const F32 upper = fma(e2, pair(0.385523379f, -0.356431073f), pair(0.479915877f, -0.415877378f));
  return F32(I32(guess * fma(e2, upper, pair(1, -0.600000235f))) | (x < 0));
}

}  // namespace lodserve::simd
