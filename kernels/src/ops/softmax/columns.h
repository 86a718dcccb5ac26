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
  std::array<int64_t, kInterleave> starts;
  int64_t stride;

  static Strip contiguous(int64_t stride) {
    Strip strip{{}, stride};
    unrolled<kInterleave>([&](int i) { strip.starts[i] = i * kLanes; });
    return strip;
  }

  Block read(In<float> from, int64_t row) const {
    return each([&](int i) { return load(from + row * stride + starts[i]); });
  }

  void write(float* to, int64_t row, const Block& values) const {
    unrolled<kInterleave>([&](int i) { store(to + row * stride + starts[i], values[i]); });
  }
};

template <class Form>
Block normalized(const Block& terms, const Block& scales) {
  return each([&](int i) { return Form::normalized(terms[i], scales[i]); });
}

// Writes the terms to `out`, which may be `x`, and returns the scales. `on_row` may prefetch.
template <class Form, class OnRow>
Block exponentiate(float* out, In<float> x, const Strip strip, int64_t size, const OnRow& on_row) {
  Block tops = splat_block(-INFINITY);
  for (int64_t row = 0; row < size; ++row) {
    const Block values = strip.read(x, row);
    tops = each([&](int i) { return max(tops[i], values[i]); });
  }

  std::array<LongSum, kInterleave> sums;
  for (int64_t row = 0; row < size;) {
    Block parts{};
    for (const int64_t end = std::min(size, row + LongSum::kPlainTerms); row < end; ++row) {
      on_row();
      const Block values = strip.read(x, row);
      const Block shifted = each([&](int i) { return values[i] - tops[i]; });
      const Block powers = exp_nonpositive(shifted);
      strip.write(out, row, Form::term(shifted, powers));
      parts = each([&](int i) { return parts[i] + powers[i]; });
    }
    unrolled<kInterleave>([&](int i) { sums[i].add(parts[i]); });
  }
  return each([&](int i) { return Form::scale(sums[i].total()); });
}

template <class Form>
[[gnu::flatten]] void columns(float* out, In<float> x, const Strip strip, int64_t size) {
  const Block scales = exponentiate<Form>(out, x, strip, size, [] {});
  for (int64_t row = 0; row < size; ++row) {
    strip.write(out, row, normalized<Form>(strip.read(out, row), scales));
  }
}

constexpr int kTileWidth = 128, kTileStrips = kTileWidth / kStripWidth;

// Up to kTileStrips strips, worked on in a copy. Rows a power of two apart compete for the same
// cache sets, so it pays to visit each just once, and for several lines.
template <class Form>
[[gnu::flatten]] void tile(float* out, In<float> x, const Strip* strips, int count, int64_t size) {
  constexpr int kMaxSize = 128;
  if (size > kMaxSize) {
    for (int s = 0; s < count; ++s) columns<Form>(out, x, strips[s], size);
    return;
  }
  alignas(F32) float copy[kMaxSize * kTileWidth];
  const Strip copied = Strip::contiguous(kTileWidth);
  Block scales[kTileStrips];

  for (int64_t row = 0; row < size; ++row) {
    for (int s = 0; s < count; ++s)
      copied.write(copy + s * kStripWidth, row, strips[s].read(x, row));
  }
  // Meanwhile fetch the output and the next tile. Along the rows is twice as fast as down them.
  int64_t row_start = strips[0].starts[0] + kLanes - 1;
  unsigned column = 0;
  const auto fetch_more = [&, stride = strips[0].stride] {
    prefetch<kStripWidth, kL2>(x + row_start + column + kTileWidth);
    prefetch<kStripWidth, kL2>(In<float>(out) + row_start + column);
    column = (column + kStripWidth) % kTileWidth;
    if (column == 0) row_start += stride;
  };
  for (int s = 0; s < count; ++s) {
    float* strip = copy + s * kStripWidth;
    scales[s] = exponentiate<Form>(strip, strip, copied, size, fetch_more);
  }
  for (int64_t row = 0; row < size; ++row) {
    for (int s = 0; s < count; ++s) {
      strips[s].write(out, row,
                      normalized<Form>(copied.read(copy + s * kStripWidth, row), scales[s]));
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
      columns<Form>(column, column, Strip::contiguous(inner * kPlanes), size);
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
