// Softmax over an inner axis: each lane follows one column down the rows.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd/exp.h"
#include "simd/reduce.h"

namespace lodserve::softmax_paths {

using namespace simd;

// Where kInterleave vectors of columns start. They may overlap.
using Strip = std::array<int64_t, kInterleave>;

// Rows are `stride` apart. `out` may be `x`.
[[gnu::flatten]] inline void columns(float* out, In<float> x, const Strip starts, int64_t size,
                                     int64_t stride) {
  const auto load_row = [&](In<float> from, int64_t row) {
    return each([&](int i) { return load(from + row * stride + starts[i]); });
  };
  const auto store_row = [&](int64_t row, const Block& values) {
    unrolled<kInterleave>([&](int i) { store(out + row * stride + starts[i], values[i]); });
  };

  Block tops = splat_block(-INFINITY);
  for (int64_t row = 0; row < size; ++row) {
    const Block values = load_row(x, row);
    tops = each([&](int i) { return max(tops[i], values[i]); });
  }

  std::array<LongSum, kInterleave> sums;
  for (int64_t row = 0; row < size;) {
    Block parts{};
    for (const int64_t end = std::min(size, row + LongSum::kPlainTerms); row < end; ++row) {
      const Block values = load_row(x, row);
      const Block powers = exp_nonpositive(each([&](int i) { return values[i] - tops[i]; }));
      store_row(row, powers);
      parts = each([&](int i) { return parts[i] + powers[i]; });
    }
    unrolled<kInterleave>([&](int i) { sums[i].add(parts[i]); });
  }

  const Block scales = each([&](int i) { return 1 / sums[i].total(); });
  for (int64_t row = 0; row < size; ++row) {
    const Block powers = load_row(out, row);
    store_row(row, each([&](int i) { return powers[i] * scales[i]; }));
  }
}

}  // namespace lodserve::softmax_paths
