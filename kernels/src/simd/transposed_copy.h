#pragma once

#include "simd/transpose.h"

namespace lodserve::simd {

// to[column * to_stride + row] = from[row * from_stride + column]
inline void transposed_copy(float* to, int64_t to_stride, In<float> from, int64_t from_stride,
                            int64_t rows, int64_t columns) {
  const int64_t whole_rows = rows - rows % kLanes, whole_columns = columns - columns % kLanes;
  for (int64_t row = 0; row < whole_rows; row += kLanes) {
    for (int64_t column = 0; column < whole_columns; column += kLanes) {
      const auto square = transpose(
          each<kLanes>([&](int i) { return load(from + (row + i) * from_stride + column); }));
      unrolled<kLanes>([&](int i) { store(to + (column + i) * to_stride + row, square[i]); });
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      to[column * to_stride + row] = from[row * from_stride + column];
    }
  }
}

}  // namespace lodserve::simd
