// Softmax of rows no longer than a vector: each lane takes a row, so nothing is reduced across
// lanes.
#pragma once

#include <algorithm>

#include "ops/softmax/forms.h"
#include "simd/exp.h"
#include "simd/reduce.h"

namespace lodserve::softmax_paths {

using namespace simd;

template <class Form, int kSize>
[[gnu::flatten]] void short_rows_of(float* out, In<float> x, int64_t rows) {
  constexpr int kSets = std::max(1, kInterleave / kSize), kSetValues = kLanes * kSize;
  constexpr int kStride = kSets * kSetValues;

  for (int64_t at = 0, count = rows * kSize; at < count; at += kStride) {
    // Columns overshoots, so the last rows go through a buffer. They get the same arithmetic.
    float buffer[kStride + kLanes];
    const bool buffered = count - at < std::ssize(buffer);
    const size_t bytes = sizeof(float) * std::min<int64_t>(count - at, kStride);
    if (buffered) [[unlikely]] {
      std::ranges::fill(buffer, 0);
      std::memcpy(buffer, (x + at).address(), bytes);
    }

    prefetch<kStride>(x + at + kPrefetchDistance);
    prefetch<kStride>(In<float>(out) + at + kPrefetchDistance);
    Vectors<kSets * kSize> values;
    unrolled<kSets>([&](int set) {
      const auto columns = Columns<kSize>::load((buffered ? buffer : x + at) + set * kSetValues);
      const F32 top = combine(columns, kMax);
      unrolled<kSize>([&](int i) { values[set * kSize + i] = columns[i] - top; });
    });
    const auto all_powers = exp_nonpositive(values);
    unrolled<kSets>([&](int set) {
      const auto powers = each<kSize>([&](int i) { return all_powers[set * kSize + i]; });
      const F32 scale = Form::scale(combine(powers, kAdd));
      Columns<kSize>::store(
          (buffered ? buffer : out + at) + set * kSetValues, each<kSize>([&](int i) {
            return Form::normalized(Form::term(values[set * kSize + i], powers[i]), scale);
          }));
    });

    if (buffered) std::memcpy(out + at, buffer, bytes);
  }
}

// `size` is from 1 to kLanes.
template <class Form>
void short_rows(float* out, In<float> x, int64_t rows, int64_t size) {
  unrolled<kLanes>([&](auto i) {
    if (size == i + 1) short_rows_of<Form, i + 1>(out, x, rows);
  });
}

}  // namespace lodserve::softmax_paths
