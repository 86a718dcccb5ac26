#include <vector>

#include "image/cell_axis.h"
#include "kernel.h"
#include "simd/block.h"
#include "simd/finite.h"
#include "work.h"

namespace lodserve {
namespace {

using namespace simd;

constexpr int64_t kStepsPerMask = 64, kStepsPerEdge = 8;

// The pixels of an axis from `low` up to, but not including, `high`. NaN leaves none.
struct Span {
  int64_t begin = 0, end = 0;

  Span(double low, double high, double pixels) {
    if (!(low < high)) return;
    begin = int64_t(std::ceil(std::clamp(low, 0.0, pixels)));
    end = int64_t(std::ceil(std::clamp(high, 0.0, pixels)));
  }
};

// Counts every run, and stores those that fit.
struct Runs {
  int32_t* out;
  int64_t capacity, count = 0;

  void add(int64_t y, int64_t begin, int64_t end) {
    if (begin >= end) return;
    if (count < capacity) {
      int32_t* run = out + 3 * count;
      run[0] = int32_t(y), run[1] = int32_t(begin), run[2] = int32_t(end);
    }
    ++count;
  }
};

// Between two rows of cells, a row of pixels is linear from cell to cell. Its runs therefore end
// at zero crossings, which only the few cells on the mask's outline can hold.
class MaskTracer {
 public:
  MaskTracer(Ints shape, WorkMeter& meter)
      : depth_(shape[1]),
        plane_(shape[2] * shape[3]),
        width_(shape[3]),
        meter_(meter),
        upper_(width_ + kLanes),
        lower_(width_ + kLanes),
        outline_(width_) {}

  void trace(Runs& runs, In<float> prototypes, In<float> coefficients, In<float> box,
             const CellAxis& across, const CellAxis& down) {
    const Span xs(box[0], box[2], across.pixels), ys(box[1], box[3], down.pixels);
    if (xs.begin >= xs.end) return;
    const int64_t left = across.taps(xs.begin).low;
    cells_ = across.taps(xs.end - 1).high - left + 1;
    pitch_ = 1 / across.step;
    origin_ = (left + 0.5 - across.start) * pitch_ - 0.5;
    int64_t upper_row = -1, lower_row = -1;
    for (int64_t y = ys.begin; y < ys.end; ++y) {
      const auto [low, high, weight] = down.taps(y);
      if (low != upper_row) {
        if (low == lower_row) {
          upper_.swap(lower_);
        } else {
          combine(upper_.data(), prototypes, low * width_ + left, coefficients);
        }
        combine(lower_.data(), prototypes, high * width_ + left, coefficients);
        upper_row = low, lower_row = high;
        find_outline();
      }
      trace_row(runs, y, weight, xs);
      meter_.count(kStepsPerEdge * (1 + edges_));
    }
  }

 private:
  // The sums use no fused multiply-add, so that every instruction set gives the same runs.
  void combine(float* logits, In<float> prototypes, int64_t start, In<float> coefficients) {
    const auto sum = [&]<int kCount>(int64_t at, auto read) {
      Vectors<kCount> sums{};
      In<float> cells = prototypes + (start + at);
      for (int64_t d = 0; d < depth_; ++d, cells += plane_) {
        const F32 factor = splat(coefficients[d]);
        unrolled<kCount>([&](int i) { sums[i] += factor * read(cells + i * kLanes); });
      }
      unrolled<kCount>([&](int i) { store(logits + at + i * kLanes, finite(sums[i])); });
    };
    const auto whole = [](In<float> from) { return load(from); };
    // Whole vectors may read past the box, as long as they stay inside the plane.
    const int64_t end = std::min(divide_up(cells_, kLanes) * kLanes, plane_ - start);
    int64_t at = 0;
    for (; at + 4 * kLanes <= end; at += 4 * kLanes) sum.operator()<4>(at, whole);
    for (; at + 2 * kLanes <= end; at += 2 * kLanes) sum.operator()<2>(at, whole);
    for (; at + kLanes <= end; at += kLanes) sum.operator()<1>(at, whole);
    if (at < cells_) {
      sum.operator()<1>(at, [&](In<float> from) { return load_first(from, cells_ - at, 0); });
    }
    meter_.count(cells_ * (depth_ + 1));
  }

  // Lists each cell that differs in sign from a neighbour to its right or below.
  void find_outline() {
    const float *upper = upper_.data(), *lower = lower_.data();
    int64_t edges = 0;
    for (int64_t at = 0; at < cells_ - 1; at += kLanes) {
      const I32 corner = load(upper + at) > 0;
      const auto differs = [&](const float* row) { return corner ^ (load(row + at) > 0); };
      uint32_t lanes = bits(differs(upper + 1) | differs(lower) | differs(lower + 1));
      lanes &= (1u << lanes_for(cells_ - 1 - at)) - 1;
      for (; lanes != 0; lanes &= lanes - 1) outline_[edges++] = at + __builtin_ctz(lanes);
    }
    edges_ = edges;
  }

  void trace_row(Runs& runs, int64_t y, double weight, Span xs) const {
    const auto logit = [&](int64_t at) { return upper_[at] * (1 - weight) + lower_[at] * weight; };
    // A run waits in `begin` and `end`, as the next one may follow it without a pixel between.
    int64_t begin = xs.begin, end = xs.begin;
    for (int64_t edge = 0; edge < edges_; ++edge) {
      const int64_t at = outline_[edge];
      const double before = logit(at), after = logit(at + 1);
      if ((before > 0) == (after > 0)) continue;
      const double zero = origin_ + (at + before / (before - after)) * pitch_;
      const double x = std::clamp<double>(zero, xs.begin - 1, xs.end);
      const int64_t next = int64_t(x + 1);  // The first pixel past the crossing.
      if (before > 0) {
        end = std::clamp(next - (next - 1 == x), xs.begin, xs.end);
      } else if (next > end) {
        runs.add(y, begin, end);
        begin = end = std::min(next, xs.end);
      }
    }
    runs.add(y, begin, logit(cells_ - 1) > 0 ? xs.end : end);
  }

  const int64_t depth_, plane_, width_;
  WorkMeter& meter_;
  std::vector<float> upper_, lower_;  // The logits of the two rows of cells around a row of pixels.
  std::vector<int64_t> outline_;
  int64_t cells_ = 0, edges_ = 0;
  double origin_ = 0, pitch_ = 0;  // In pixels: the centre of the box's first cell, and a cell.
};

// A row of pixels changes sign at most once between two cells, so a run takes two cells.
// Without `offsets`, all boxes belong to one image.
void bound_mask_runs(Context&, int64_t* most, Ints shape, In<float> boxes, int64_t count,
                     int64_t columns, In<int64_t> offsets, In<float> transforms, Ints input_size) {
  *most = 0;
  for (int64_t image = 0, row = 0; image < shape[0]; ++image) {
    const In<float> transform = transforms + 6 * image;
    const CellAxis across = CellAxis::of(transform, 0, shape[3], input_size[1]);
    for (const int64_t end = offsets ? offsets[image + 1] : count; row < end; ++row) {
      const In<float> box = boxes + (row * columns + columns - 4);
      const Span xs(box[0], box[2], across.pixels), ys(box[1], box[3], int64_t(transform[5]));
      if (xs.begin >= xs.end) continue;
      const int64_t cells = across.taps(xs.end - 1).high - across.taps(xs.begin).low + 1;
      *most += (ys.end - ys.begin) * divide_up(std::min(cells, xs.end - xs.begin), 2);
    }
  }
}

// If the runs do not fit in `capacity`, the offsets still count them all.
void decode_masks(Context& context, float* kept_boxes, int32_t* out, int64_t* box_offsets,
                  int64_t* run_offsets, In<float> prototypes, In<float> coefficients, Ints shape,
                  In<float> boxes, int64_t count, int64_t columns, In<int64_t> offsets,
                  In<float> transforms, Ints input_size, bool drop_empty, int64_t capacity,
                  int64_t work_limit) {
  const int64_t images = shape[0], depth = shape[1], height = shape[2], width = shape[3];
  int64_t kept = box_offsets[0] = run_offsets[0] = 0;
  if (images == 0) return;
  WorkBudget budget(context, work_limit);
  WorkMeter meter(budget);
  MaskTracer tracer(shape, meter);
  Runs runs{out, capacity};
  for (int64_t image = 0, row = 0; image < images; ++image) {
    const In<float> transform = transforms + 6 * image;
    const CellAxis across = CellAxis::of(transform, 0, width, input_size[1]);
    const CellAxis down = CellAxis::of(transform, 1, height, input_size[0]);
    for (const int64_t end = offsets ? offsets[image + 1] : count; row < end; ++row) {
      const In<float> box = boxes + row * columns;
      tracer.trace(runs, prototypes + image * depth * height * width, coefficients + row * depth,
                   box + (columns - 4), across, down);
      meter.count(kStepsPerMask);
      if (drop_empty && runs.count == run_offsets[kept]) continue;
      std::memcpy(kept_boxes + kept * columns, box.address(), columns * sizeof(float));
      run_offsets[++kept] = runs.count;
    }
    box_offsets[image + 1] = kept;
    meter.count(kStepsPerMask);
  }
  meter.settle();
}

LODSERVE_KERNEL(bound_mask_runs);
LODSERVE_KERNEL(decode_masks);

}  // namespace
}  // namespace lodserve
