// What the decoders of a detector's raw output share. A head has one prediction for each cell.
#pragma once

#include "detection/box_lanes.h"
#include "kernel.h"
#include "simd/transposed_copy.h"

namespace lodserve::simd {

// Cells at a time: whole cache lines of each class's scores, from rows that still fit in L1.
constexpr int kRun = 64;

// Calls `body(plane, first, count)` on runs that cover each plane's cells.
template <class Body>
void for_each_run(Context& context, int64_t planes, int64_t cells, int64_t channels,
                  const Body& body) {
  if (planes == 0 || cells == 0) return;
  const int64_t runs = divide_up(cells, kRun);
  const int64_t cost = std::min<int64_t>(cells, kRun) * channels;
  parallel_for(context, planes * runs, cost, [&](int64_t begin, int64_t end) {
    for (int64_t run = begin; run < end; ++run) {
      const int64_t first = run % runs * kRun;
      body(run / runs, first, int(std::min<int64_t>(kRun, cells - first)));
    }
  });
}

// The columns and rows of kLanes cells, from cell `first` of a grid that is `width` wide.
inline Vectors<2> cell_positions(int64_t first, int64_t width) {
  const F32 along = float(first % width) + __builtin_convertvector(lane_indices(), F32);
  const I32 whole_rows = __builtin_convertvector((along + 0.5f) / float(width), I32);
  const F32 wraps = __builtin_convertvector(whole_rows, F32);
  return {along - wraps * float(width), float(first / width) + wraps};
}

}  // namespace lodserve::simd
