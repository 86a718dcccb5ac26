// Slices along an axis, one in each lane, for where a vector cannot run along the slice: inner
// axes and short rows. Slice `plane * inner + column` is x[plane, :, column].
#pragma once

#include "kernel.h"
#include "simd/transpose.h"

namespace lodserve::scores {

using namespace simd;

using IntBlock = std::array<I32, kInterleave>;

constexpr int kMaxShortRow = 32;

constexpr bool has_long_rows(int64_t size, int64_t inner) {
  return inner == 1 && size > kMaxShortRow;
}

// The slices of one vector: `count` consecutive ones, of which the first is at (plane, column).
struct Run {
  int64_t plane, column;
  int count;
};

// A block's worth of runs. The last may be repeated.
struct Bundle {
  std::array<Run, kInterleave> runs;
  std::array<In<float>, kInterleave> starts;
  int64_t stride;
  bool whole;
  bool contiguous;  // Whether the runs are full, and follow one another in one plane.

  // Each slice's value at `position`. Spare lanes hold anything.
  [[gnu::always_inline]] Block read(int64_t position) const {
    const int64_t at = position * stride;
    // Hardware follows only a few streams, and every position is one.
    prefetch<kInterleave * kLanes, kL2>(starts[0] + at + 128);
    if (whole) return each([&](int i) { return load(starts[i] + at); });
    return each([&](int i) { return load_first(starts[i] + at, runs[i].count, 0); });
  }

  // Calls `body(values, position)` for each position, the last first.
  template <class Body>
  [[gnu::always_inline]] void read_backwards(int32_t size, const Body& body) const {
    const auto loop = [&](Bundle copy) __attribute__((always_inline)) {
      I32 positions = size + I32{};
      for (int64_t at = size - 1; at >= 0; --at) body(copy.read(at), positions -= 1);
    };
    // A copy stays in registers, and a constant `whole` takes its test out of the loop.
    whole ? loop({runs, starts, stride, true, false}) : loop({runs, starts, stride, false, false});
  }
};

// Copies kLanes of the `rows`, from `first` on, to a vector for each position.
inline void transpose_rows(F32* to, In<float> x, int64_t first, int64_t rows, int size) {
  for (int at = 0; at < size; at += kLanes) {
    Vectors<kLanes> square;
    const int64_t start = first * size + at;
    if (start + (kLanes - 1) * size + kLanes <= rows * size) [[likely]] {
      square = each<kLanes>([&](int i) { return load(x + start + i * size); });
    } else {
      square = {};
      for (int i = 0; i < kLanes && first + i < rows; ++i) {
        square[i] = load_first(x + start + i * size, std::min(kLanes, size - at), 0);
      }
    }
    const auto columns = transpose(square);
    unrolled<kLanes>([&](int i) { to[at + i] = columns[i]; });
  }
}

// Calls `body(bundle)` until every slice has had its turn. Not for long rows or empty tensors.
template <class Body>
void for_each_bundle(Context& context, In<float> x, int64_t outer, int64_t size, int64_t inner,
                     const Body& body) {
  const int64_t per_plane = divide_up(inner, kLanes);
  const int64_t runs = inner == 1 ? divide_up(outer, kLanes) : outer * per_plane;
  const auto part = [&](int64_t begin, int64_t end) {
    F32 copies[kInterleave][kMaxShortRow];
    // The next run of an inner axis.
    int64_t plane = begin * kInterleave / per_plane;
    int64_t column = begin * kInterleave % per_plane * kLanes;
    for (int64_t item = begin; item < end; ++item) {
      Bundle bundle;
      bundle.stride = inner == 1 ? kLanes : inner;
      bundle.whole = true;
      bundle.contiguous = column + kInterleave * kLanes <= inner;
      if (bundle.contiguous) {
        unrolled<kInterleave>([&](int i) {
          bundle.runs[i] = {plane, column + i * kLanes, kLanes};
          bundle.starts[i] = x + plane * size * inner + column + i * kLanes;
        });
        column += kInterleave * kLanes;
        if (column == inner) ++plane, column = 0;
      } else if (inner == 1) {
        for (int i = 0; i < kInterleave; ++i) {
          const int64_t row = std::min(item * kInterleave + i, runs - 1) * kLanes;
          bundle.runs[i] = {row, 0, lanes_for(outer - row)};
          transpose_rows(copies[i], x, row, outer, size);
          bundle.starts[i] = In<float>::at(copies[i]);
        }
      } else {
        for (int i = 0; i < kInterleave; ++i) {
          bundle.runs[i] = {plane, column, lanes_for(inner - column)};
          bundle.starts[i] = x + plane * size * inner + column;
          // A short run may read on into the next row, unless the tensor ends there.
          bundle.whole &= (outer - plane - 1) * size * inner + inner - column >= kLanes;
          if (item * kInterleave + i + 1 >= runs) continue;
          column += kLanes;
          if (column >= inner) ++plane, column = 0;
        }
      }
      body(bundle);
    }
  };
  parallel_for(context, divide_up(runs, kInterleave), size * kInterleave * kLanes, part);
}

// max(a, b) that gives `b` for any NaN in `a`. NEON's own lets a signalling one through.
constexpr auto kLarger = [](F32 a, F32 b) { return a > b ? a : b; };

}  // namespace lodserve::scores
