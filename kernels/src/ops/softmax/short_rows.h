// Softmax of short rows: each lane takes a row, so nothing is reduced across lanes.
#pragma once

#include <algorithm>

#include "ops/softmax/forms.h"
#include "simd/exp.h"
#include "simd/reduce.h"

namespace lodserve::softmax_paths {

using namespace simd;

// Each size has code of its own, which keeps a vector for each column.
constexpr int kMaxShortRow = 16;

// A pass takes enough sets of kLanes rows to have vectors to interleave.
template <int kSize>
constexpr int kSetsOfPass = std::max(1, kInterleave / kSize);

// AVX2's 16 registers cannot hold a pass, so there each stage runs on a batch of passes in turn.
constexpr int kPassesOfBatch = kLanes == 8 ? 8 : 1;

// Whole passes over `count` values, or more. Like Columns, it touches up to kLanes beyond them.
// Despite `flatten`, GCC leaves the larger lambdas as calls unless it is told otherwise.
template <class Form, int kSize>
[[gnu::flatten, gnu::noinline]] void short_passes(float* out, In<float> x, int64_t count) {
  constexpr int kSets = kSetsOfPass<kSize>, kSetValues = kLanes * kSize;
  constexpr int kStride = kSets * kSetValues;

  for (; count > 0; count -= kPassesOfBatch * kStride) {
    const int passes = std::clamp<int64_t>((count + kStride - 1) / kStride, 1, kPassesOfBatch);
    Vectors<kSets * kSize> values[kPassesOfBatch];
    Vectors<kSets> scales[kPassesOfBatch];
#pragma GCC unroll 1
    for (int pass = 0; pass < passes; ++pass, x += kStride) {
      unrolled<kSets>([&](int set) __attribute__((always_inline)) {
        const auto columns = Columns<kSize>::load(x + set * kSetValues);
        const F32 top = combine(columns, kMax);
        unrolled<kSize>([&](int i) { values[pass][set * kSize + i] = columns[i] - top; });
      });
    }
#pragma GCC unroll 1
    for (int pass = 0; pass < passes; ++pass) {
      prefetch<kStride>(x + pass * kStride + kPrefetchDistance);
      prefetch<kStride>(In<float>(out) + pass * kStride + kPrefetchDistance);
      auto& terms = values[pass];
      const auto all_powers = exp_nonpositive(terms);
      unrolled<kSets * kSize>([&](int i) { terms[i] = Form::term(terms[i], all_powers[i]); });
      unrolled<kSets>([&](int set) __attribute__((always_inline)) {
        const auto powers = each<kSize>([&](int i) { return all_powers[set * kSize + i]; });
        scales[pass][set] = Form::scale(combine(powers, kAdd));
      });
    }
#pragma GCC unroll 1
    for (int pass = 0; pass < passes; ++pass, out += kStride) {
      unrolled<kSets>([&](int set) __attribute__((always_inline)) {
        Columns<kSize>::store(out + set * kSetValues, each<kSize>([&](int i) {
                                return Form::normalized(values[pass][set * kSize + i],
                                                        scales[pass][set]);
                              }));
      });
    }
  }
}

template <class Form, int kSize>
void short_rows_of(float* out, In<float> x, int64_t rows) {
  constexpr int kStride = kSetsOfPass<kSize> * kLanes * kSize;
  const int64_t whole = std::max<int64_t>(0, rows * kSize - kLanes) / kStride * kStride;
  short_passes<Form, kSize>(out, x, whole);

  // The last rows go through buffers, and get the same arithmetic.
  const int64_t rest = rows * kSize - whole;
  float last[2 * kStride + kLanes] = {}, results[std::size(last)];
  std::memcpy(last, (x + whole).address(), sizeof(float) * rest);
  short_passes<Form, kSize>(results, last, rest);
  std::memcpy(out + whole, results, sizeof(float) * rest);
}

// `size` is from 1 to kMaxShortRow.
template <class Form>
void short_rows(float* out, In<float> x, int64_t rows, int64_t size) {
  unrolled<kMaxShortRow>([&](auto i) {
    if (size == i + 1) short_rows_of<Form, i + 1>(out, x, rows);
  });
}

}  // namespace lodserve::softmax_paths
