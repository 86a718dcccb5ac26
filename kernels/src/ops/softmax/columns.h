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

// Rows are `stride` apart. `out` may be `x`. Given room for `size` blocks in `copy`, it works
// there: rows a power of two apart would otherwise evict each other from the cache between passes.
template <class Copy = std::nullptr_t>
[[gnu::flatten]] void columns(float* out, In<float> x, const Strip starts, int64_t size,
                              int64_t stride, Copy copy = nullptr) {
  constexpr bool kCopies = std::is_pointer_v<Copy>;
  const auto load_row = [&](In<float> from, int64_t row) {
    return each([&](int i) { return load(from + row * stride + starts[i]); });
  };
  const auto store_row = [&](int64_t row, const Block& values) {
    unrolled<kInterleave>([&](int i) { store(out + row * stride + starts[i], values[i]); });
  };
  const auto keep = [&](int64_t row, const Block& values) {
    if constexpr (kCopies) {
      unrolled<kInterleave>([&](int i) { copy[row][i] = values[i]; });
    } else {
      store_row(row, values);
    }
  };
  const auto recall = [&](In<float> from, int64_t row) {
    if constexpr (kCopies) {
      return each([&](int i) { return copy[row][i]; });
    } else {
      return load_row(from, row);
    }
  };

  Block tops = splat_block(-INFINITY);
  for (int64_t row = 0; row < size; ++row) {
    const Block values = load_row(x, row);
    if (kCopies) keep(row, values);
    tops = each([&](int i) { return max(tops[i], values[i]); });
  }

  std::array<LongSum, kInterleave> sums;
  for (int64_t row = 0; row < size;) {
    Block parts{};
    for (const int64_t end = std::min(size, row + LongSum::kPlainTerms); row < end; ++row) {
      const int64_t ahead = row * stride + starts.back() + 2 * kLanes - 1;
      prefetch(x + ahead);
      prefetch(In<float>(out) + (ahead - kInterleave * kLanes));
      const Block values = recall(x, row);
      const Block powers = exp_nonpositive(each([&](int i) { return values[i] - tops[i]; }));
      keep(row, powers);
      parts = each([&](int i) { return parts[i] + powers[i]; });
    }
    unrolled<kInterleave>([&](int i) { sums[i].add(parts[i]); });
  }

  const Block scales = each([&](int i) { return 1 / sums[i].total(); });
  for (int64_t row = 0; row < size; ++row) {
    const Block powers = recall(out, row);
    store_row(row, each([&](int i) { return powers[i] * scales[i]; }));
  }
}

inline void distant_columns(float* out, In<float> x, const Strip& starts, int64_t size,
                            int64_t stride) {
  Block copy[32 * 1024 / sizeof(Block)];
  if (size <= std::ssize(copy)) return columns(out, x, starts, size, stride, copy);
  columns(out, x, starts, size, stride);
}

constexpr int kMaxSmallPlane = 128;

// `count` planes of size * inner values, from 4 to kMaxSmallPlane, whose rows are narrower than a
// vector. A transposed copy gives each lane a plane.
[[gnu::flatten]] inline void small_planes(float* out, In<float> x, int64_t count, int size,
                                          int inner) {
  constexpr int kPlanes = kInterleave * kLanes;
  const int plane = size * inner, width = kLanes == 4 ? kLanes : std::min(plane, kLanes);
  alignas(F32) float copy[kMaxSmallPlane * kPlanes];
  Strip strip;
  unrolled<kInterleave>([&](int i) { strip[i] = i * kLanes; });

  for (int64_t first = 0; first < count; first += kPlanes) {
    // Squares overlap at the end of a plane, and the last plane stands in for missing ones.
    const auto for_each_square = [&](const auto& body) {
      for (int lane = 0; lane < kPlanes; lane += kLanes) {
        for (int next = 0; next < plane; next += kLanes) {
          const int at = std::min(next, plane - width);
          body(copy + at * kPlanes + lane,
               [&](int i) { return std::min(first + lane + i, count - 1) * plane + at; });
        }
      }
    };
    for_each_square([&](float* square, const auto& start) {
      const auto vectors = transpose(each<kLanes>([&](int i) {
        return width == kLanes ? load(x + start(i)) : load_first(x + start(i), width, 0);
      }));
      unrolled<kLanes>([&](int i) { store(square + i * kPlanes, vectors[i]); });
    });
    for (float* column = copy; column < copy + inner * kPlanes; column += kPlanes) {
      columns(column, column, strip, size, inner * kPlanes);
    }
    for_each_square([&](float* square, const auto& start) {
      const auto vectors =
          transpose(each<kLanes>([&](int i) { return load(square + i * kPlanes); }));
      unrolled<kLanes>([&](int i) {
        width == kLanes ? store(out + start(i), vectors[i])
                        : store_first(out + start(i), width, vectors[i]);
      });
    });
  }
}

}  // namespace lodserve::softmax_paths
