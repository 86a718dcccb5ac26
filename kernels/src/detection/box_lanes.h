// Boxes with one in each lane. `count` says how many lanes are in use, from 1 to kLanes.
#pragma once

#include "simd/transpose.h"

namespace lodserve::simd {

// One vector for each of a box's four numbers.
using Quad = Vectors<4>;

// Reads kLanes rows of four.
[[gnu::always_inline]] inline Quad load_boxes(In<float> rows) {
  const auto even = [](int lane) { return 2 * lane; };
  const auto odd = [](int lane) { return 2 * lane + 1; };
  Quad v = each<4>([&](int i) { return load(rows + i * kLanes); });
  unrolled<2>([&](int) {
    v = {shuffle(v[0], v[1], even), shuffle(v[2], v[3], even), shuffle(v[0], v[1], odd),
         shuffle(v[2], v[3], odd)};
  });
  return v;
}

[[gnu::always_inline]] inline void store_boxes(float* rows, int count, Quad v) {
  const auto low = [](int lane) { return lane % 2 * kLanes + lane / 2; };
  const auto high = [](int lane) { return lane % 2 * kLanes + (lane + kLanes) / 2; };
  unrolled<2>([&](int) {
    v = {shuffle(v[0], v[2], low), shuffle(v[0], v[2], high), shuffle(v[1], v[3], low),
         shuffle(v[1], v[3], high)};
  });
  if (count == kLanes) return unrolled<4>([&](int i) { store(rows + i * kLanes, v[i]); });
  const Quad spilled = v;
  std::memcpy(rows, &spilled, 4 * sizeof(float) * count);
}

inline Quad corners(F32 x, F32 y, F32 width, F32 height) {
  return {x - width * 0.5f, y - height * 0.5f, x + width * 0.5f, y + height * 0.5f};
}

}  // namespace lodserve::simd
