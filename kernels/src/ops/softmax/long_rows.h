// Softmax along the vectors: for long rows, and for a long axis with a narrow one inside it.
#pragma once

#include <algorithm>
#include <cmath>

#include "ops/softmax/forms.h"
#include "simd/exp.h"
#include "simd/reduce.h"

namespace lodserve::softmax_paths {

using namespace simd;

// `count` contiguous values, of which value i belongs to slice i % inner; inner < kLanes. Vectors
// lie a whole number of periods apart, so that each lane stays with one slice.
template <class Form, class Int>
[[gnu::flatten]] void interleaved_slices(float* out, In<float> x, int64_t count, Int inner) {
  const int step = kLanes / inner * inner, stride = kInterleave * step;
  const int64_t whole = std::max<int64_t>(0, count - (kLanes - step)) / stride * stride;
  const auto per_slice = [&](F32 vector, auto op) {
    return inner == 1 ? reduce_lanes(vector, op) : reduce_groups(vector, inner, op);
  };
  const auto load_block = [&](In<float> from) {
    return each([&](int i) { return load(from + i * step); });
  };
  const auto rest = [&](int64_t at) {
    return static_cast<int>(std::min<int64_t>(step, count - at));
  };

  Block tops = splat_block(-INFINITY);
  for (int64_t at = 0; at < whole; at += stride) {
    const Block values = load_block(x + at);
    tops = each([&](int i) { return max(tops[i], values[i]); });
  }
  for (int64_t at = whole; at < count; at += step) {
    tops[0] = max(tops[0], load_first(x + at, rest(at), -INFINITY));
  }
  const F32 top = per_slice(combine(tops, kMax), kMax);

  LongSum sum;
  for (int64_t at = 0; at < whole;) {
    F32 part{};
    for (const int64_t end = std::min(whole, at + LongSum::kPlainTerms * stride); at < end;
         at += stride) {
      // Only this pass has time to spare for memory, so it fetches the next row.
      prefetch(x + count + at);
      prefetch(In<float>(out) + at + kPrefetchDistance);
      const Block values = load_block(x + at);
      const Block shifted = each([&](int i) { return values[i] - top; });
      const Block powers = exp_nonpositive(shifted), terms = Form::term(shifted, powers);
      unrolled<kInterleave>([&](int i) { store(out + at + i * step, terms[i]); });
      part += combine(powers, kAdd);
    }
    sum.add(part);
  }
  for (int64_t at = whole; at < count; at += step) {
    const F32 shifted = load_first(x + at, rest(at), -INFINITY) - top;
    const F32 power = exp_nonpositive(shifted);
    store_first(out + at, rest(at), Form::term(shifted, power));
    sum.add(power);
  }

  // Spare lanes overlap the next vector, which has yet to be scaled.
  const F32 scale = Form::scale(lane_indices() < step ? per_slice(sum.total(), kAdd) : splat(1));
  for (int64_t at = 0; at < whole; at += stride) {
    const Block terms = load_block(out + at);
    unrolled<kInterleave>(
        [&](int i) { store(out + at + i * step, Form::normalized(terms[i], scale)); });
  }
  for (int64_t at = whole; at < count; at += step) {
    store_first(out + at, rest(at), Form::normalized(load_first(out + at, rest(at), 0), scale));
  }
}

template <class Form>
void long_row(float* out, In<float> x, int64_t size) {
  interleaved_slices<Form>(out, x, size, std::integral_constant<int, 1>{});
}

}  // namespace lodserve::softmax_paths
