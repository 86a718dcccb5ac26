// The path depends only on `size` and `inner`, so a batch gives the bits of its items run singly.
//
// No path tests for infinities or NaN. Whatever the maximum makes of them, x - max holds a NaN for
// just the slices that must be all NaN, and the sum spreads it.
#pragma once

#include "kernel.h"
#include "ops/softmax/columns.h"
#include "ops/softmax/long_rows.h"
#include "ops/softmax/row_groups.h"
#include "ops/softmax/short_rows.h"

namespace lodserve::softmax_paths {

template <class Form>
void last_axis(float* out, In<float> x, int64_t rows, int64_t size) {
  if (size <= kMaxShortRow) {
    short_rows<Form>(out, x, rows, size);
  } else if (size <= RowGroups<Form>::kMaxSize) {
    RowGroups<Form> groups(out, x);
    for (int64_t row = 0; row < rows; ++row) groups.add(row * size, size);
    groups.finish();
  } else {
    long_rows<Form>(out, x, rows, size);
  }
}

template <class Form>
void narrow_inner(float* out, In<float> x, int64_t planes, int64_t size, int inner) {
  const int64_t plane = size * inner;
  if (plane <= kMaxSmallPlane) return small_planes<Form>(out, x, planes, size, inner);
  interleaved_slices<Form>(out, x, planes, plane, inner);
}

template <class Form>
void wide_inner(Context& context, float* out, In<float> x, int64_t outer, int64_t size,
                int64_t inner) {
  // A plane's last vector overlaps its neighbour. The last tile takes both, so that two threads
  // never write the same column.
  const int64_t tiles = std::max<int64_t>(1, inner / kTileWidth);
  parallel_for(context, outer * tiles, size * inner / tiles, [&](int64_t begin, int64_t end) {
    Strip strips[kTileStrips];
    unsigned filled = 0;
    int64_t latest = 0;
    const auto add = [&](int64_t start) {
      strips[filled / kInterleave].place(filled % kInterleave, start);
      latest = start;
      ++filled;
    };
    const auto flush = [&] {
      while (filled % kInterleave != 0) add(latest);
      tile<Form>(out, x, strips, std::exchange(filled, 0) / kInterleave, size, inner);
    };
    for (int64_t plane = begin / tiles; plane * tiles < end; ++plane) {
      const int64_t first = std::max<int64_t>(0, begin - plane * tiles), last = end - plane * tiles;
      const int64_t stop = last < tiles ? last * kTileWidth : inner;
      for (int64_t column = first * kTileWidth; column < stop; column += kLanes) {
        add(plane * size * inner + std::min(column, inner - kLanes));
        if (filled * kLanes == kTileWidth) flush();
      }
    }
    if (filled > 0) flush();
  });
}

template <class Form>
void along_axis(Context& context, float* out, In<float> x, int64_t outer, int64_t size,
                int64_t inner) {
  if (outer == 0 || size == 0 || inner == 0) return;
  if (size == 1) outer *= std::exchange(inner, 1);
  if (inner >= kLanes) return wide_inner<Form>(context, out, x, outer, size, inner);
  const int64_t plane = size * inner;
  parallel_for(context, outer, plane, [&](int64_t begin, int64_t end) {
    const int64_t at = begin * plane;
    if (inner == 1) return last_axis<Form>(out + at, x + at, end - begin, size);
    narrow_inner<Form>(out + at, x + at, end - begin, size, inner);
  });
}

}  // namespace lodserve::softmax_paths
