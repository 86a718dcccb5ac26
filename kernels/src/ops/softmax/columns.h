// Softmax over an inner axis: each lane follows one column down the rows.
#pragma once

#include <algorithm>
#include <cmath>

#include "ops/softmax/forms.h"
#include "simd/exp.h"
#include "simd/reduce.h"

namespace lodserve::softmax_paths {

using namespace simd;

constexpr int kStripWidth = kInterleave * kLanes;

// A block of columns. Its vectors may start anywhere, and may overlap.
struct Strip {
  // In bytes, since NEON cannot scale an index by the size of a float.
  std::array<int64_t, kInterleave> offsets;

  static Strip contiguous() {
    Strip strip;
    unrolled<kInterleave>([&](int i) { strip.place(i, i * kLanes); });
    return strip;
  }

  void place(int vector, int64_t start) { offsets[vector] = start * int64_t{sizeof(float)}; }

  Block read(In<float> row) const {
    const auto* bytes = static_cast<const std::byte*>(row.address());
    return each([&](int i) { return load(In<float>::at(bytes + offsets[i])); });
  }

  void write(float* row, const Block& values) const {
    auto* bytes = reinterpret_cast<std::byte*>(row);
    const auto to = offsets;
    unrolled<kInterleave>(
        [&](int i) { store(reinterpret_cast<float*>(bytes + to[i]), values[i]); });
  }
};

inline Block highest(const Block& tops, const Block& values) {
  return each([&](int i) { return max(tops[i], values[i]); });
}

// Writes the terms to `out`, which may be `x`, and returns the scales. `on_row` may prefetch.
template <class Form, class OnRow>
Block exponentiate(float* out, In<float> x, const Strip strip, int64_t size, int64_t stride,
                   const Block tops, const OnRow& on_row) {
  const auto sum_rows = [&](int64_t row) {
    Block parts{};
    for (const int64_t end = std::min(size, row + LongSum::kPlainTerms); row < end; ++row) {
      on_row();
      const Block values = strip.read(x + row * stride);
      const Block shifted = each([&](int i) { return values[i] - tops[i]; });
      const Block powers = exp_nonpositive(shifted);
      strip.write(out + row * stride, Form::term(shifted, powers));
      parts = each([&](int i) { return parts[i] + powers[i]; });
    }
    return parts;
  };
  std::array<LongSum, kInterleave> sums;
  for (int64_t row = 0; row < size; row += LongSum::kPlainTerms) {
    const Block parts = sum_rows(row);
    unrolled<kInterleave>([&](int i) { sums[i].add(parts[i]); });
  }
  return each([&](int i) { return Form::scale(sums[i].total()); });
}

template <class Form>
[[gnu::flatten]] void columns(float* out, In<float> x, const Strip strip, int64_t size,
                              int64_t stride) {
  Block tops = splat_block(-INFINITY);
  for (int64_t at = 0; at < size * stride; at += stride) tops = highest(tops, strip.read(x + at));
  const Block scales = exponentiate<Form>(out, x, strip, size, stride, tops, [] {});
  for (float* row = out; row < out + size * stride; row += stride) {
    strip.write(row, normalized<Form>(strip.read(row), scales));
  }
}

constexpr int kTileWidth = 128, kTileStrips = kTileWidth / kStripWidth;

// Up to kTileStrips strips, worked on in a copy. Rows a power of two apart compete for the same
// cache sets, so it pays to read and write each value there just once.
template <class Form>
[[gnu::flatten]] void tile(float* out, In<float> x, const Strip* strips, int count, int64_t size,
                           int64_t stride) {
  constexpr int kMaxSize = 128;
  if (size > kMaxSize) {
    for (int s = 0; s < count; ++s) columns<Form>(out, x, strips[s], size, stride);
    return;
  }
  alignas(F32) float copy[kMaxSize * kTileWidth];
  const Strip copied = Strip::contiguous();
  Block scales[kTileStrips];

  // Meanwhile fetch the output and the next tile. Along the rows is twice as fast as down them.
  int64_t ahead = strips[0].offsets[0] / int64_t{sizeof(float)} + kLanes - 1;
  unsigned fetched = 0;
  const auto fetch_more = [&] {
    prefetch<kStripWidth, kL2>(x + ahead + kTileWidth);
    prefetch<kStripWidth, kL2>(In<float>(out) + ahead);
    ahead += kStripWidth + (++fetched % kTileStrips == 0 ? stride - kTileWidth : 0);
  };
  for (int s = 0; s < count; ++s) {
    const Strip strip = strips[s];
    float* terms = copy + s * kStripWidth;
    Block tops = splat_block(-INFINITY);
    for (int64_t row = 0; row < size; ++row) {
      const Block values = strip.read(x + row * stride);
      tops = highest(tops, values);
      copied.write(terms + row * kTileWidth, values);
    }
    scales[s] = exponentiate<Form>(terms, terms, copied, size, kTileWidth, tops, fetch_more);
  }
  for (int64_t row = 0; row < size; ++row) {
    for (int s = 0; s < count; ++s) {
      const Block terms = copied.read(copy + row * kTileWidth + s * kStripWidth);
      strips[s].write(out + row * stride, normalized<Form>(terms, scales[s]));
    }
  }
}

constexpr int kMaxSmallPlane = 128;

// `count` planes of size * inner values, from 4 to kMaxSmallPlane, whose rows are narrower than a
// vector. A transposed copy gives each lane a plane.
template <class Form>
[[gnu::flatten]] void small_planes(float* out, In<float> x, int64_t count, int size, int inner) {
  constexpr int kPlanes = kStripWidth;
  const int plane = size * inner, width = kLanes == 4 ? kLanes : std::min(plane, kLanes);
  alignas(F32) float copy[kMaxSmallPlane * kPlanes];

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
      columns<Form>(column, column, Strip::contiguous(), size, inner * kPlanes);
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
