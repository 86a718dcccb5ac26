#pragma once

#include "simd/transpose.h"

namespace lodserve::simd {

// to[column][row] = from[row][column], times factors[row] if there are any.
inline void transposed_copy(float* to, int64_t to_stride, In<float> from, int64_t from_stride,
                            int64_t rows, int64_t columns, In<float> factors = {}) {
  constexpr int kAhead = 64;
  for (int64_t column = 0; column < columns; column += kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      const auto copy_tile = [&](auto height, auto width) {
        const In<float> source = from + (row * from_stride + column);
        const auto tile = transpose(each<kLanes>([&](int i) {
          return i < height ? load_lanes(source + i * from_stride, width) : F32{};
        }));
        const F32 factor = factors ? load_lanes(factors + row, height) : splat(1);
        unrolled<kLanes>([&](int i) {
          if (i >= width) return;
          float* target = to + (column + i) * to_stride + row;
          // The hardware cannot follow this many streams of stores.
          prefetch<1>(In<float>(target) + kAhead);
          store_lanes(target, height, tile[i] * factor);
        });
      };
      constexpr std::integral_constant<int, kLanes> kWhole;
      if (rows - row >= kLanes && columns - column >= kLanes) {
        copy_tile(kWhole, kWhole);
      } else {
        copy_tile(lanes_for(rows - row), lanes_for(columns - column));
      }
    }
  }
}

}  // namespace lodserve::simd
