// NMS on rotated boxes. As in multiclass_nms.cpp, candidates are visited best first across all
// classes, until the result is full.
#include <map>

#include "detection/best_cells.h"
#include "detection/best_first.h"
#include "detection/detections.h"
#include "detection/rotated_boxes.h"
#include "kernel.h"

namespace lodserve {
namespace {

using namespace detection;
using simd::kLanes;

// As in rotated_nms.py.
enum Style { kBoxes, kYolov8, kRows };

struct Settings {
  float threshold;
  bool polygon, greedy;
};

// The boxes of one class that can suppress later ones.
class BetterBoxes {
 public:
  // Tells whether the next best box is kept.
  bool offer(const RotatedBox& box, const Settings& settings, WorkMeter& meter) {
    meter.count(kStepsPerVisit);
    if (settings.threshold >= 1 || !box.can_overlap()) return true;
    const int64_t rival = first_overlap(box, settings);
    meter.count(rival * (settings.polygon ? kStepsPerPolygon : kStepsPerGaussian));
    const bool kept = rival == count_;
    if (kept || !settings.greedy) {
      if (count_ % kLanes == 0) blocks_.emplace_back();
      blocks_.back().set(count_++ % kLanes, box);
    }
    return kept;
  }

 private:
  // A pair of upright boxes is one step.
  static constexpr int64_t kStepsPerPolygon = 16, kStepsPerGaussian = 4;

  // Gives the count of boxes if none overlaps too much.
  int64_t first_overlap(const RotatedBox& box, const Settings& settings) const {
    for (const RotatedLanes& block : blocks_) {
      const RotatedPairs pairs(box, block);
      const uint32_t lanes = settings.polygon ? pairs.polygon_iou_above(settings.threshold)
                                              : pairs.probabilistic_iou_above(settings.threshold);
      if (lanes) return (&block - blocks_.data()) * kLanes + std::countr_zero(lanes);
    }
    return count_;
  }

  std::vector<RotatedLanes> blocks_;
  int64_t count_ = 0;
};

// Fills in the corners of a row, and their hull.
void outline(const RotatedBox& box, float* corners, float* hull) {
  const std::array<float, 8> points = box.corners();
  std::ranges::copy(points, corners);
  for (int axis = 0; axis < 2; ++axis) {
    const auto along = {points[axis], points[axis + 2], points[axis + 4], points[axis + 6]};
    hull[axis] = std::min(along);
    hull[axis + 2] = std::max(along);
  }
}

// `x` holds the scores. It also holds the boxes, unless the style is kBoxes.
void rotated_nms(Context& context, float* corners, float* rows, int32_t* indices, int32_t* counts,
                 int64_t* offsets, In<float> x, Ints shape, int64_t per_image, In<float> boxes,
                 int64_t style, float score_threshold, float nms_threshold, bool polygon,
                 bool greedy, int64_t max_work) {
  const int64_t images = shape[0];
  const Detections detections{rows, indices, counts, offsets, per_image};
  std::fill_n(counts, images, 0);
  if (per_image == 0) return detections.pack(images);

  const int64_t size = shape[1] * shape[2], count = shape[style == kRows ? 1 : 2];
  const Settings settings{nms_threshold, polygon, greedy};
  const auto box_at = [&](int64_t image, int64_t box) {
    if (style == kYolov8) {
      const In<float> column = x + (image * size + box);
      return RotatedBox(column, count, column[size - count]);
    }
    const int width = style == kRows ? 7 : 5;
    const In<float> row = (style == kRows ? x : boxes) + width * (image * count + box);
    return RotatedBox(row, 1, row[width - 1]);
  };
  const auto suppress = [&](int64_t image, WorkMeter& meter) {
    // The key is a class's bits, since a row's class can be any float.
    std::map<uint32_t, BetterBoxes> classes;
    // Tells whether the result has room for more.
    const auto offer = [&](float label, float score, int64_t box) {
      if (!classes[std::bit_cast<uint32_t>(label + 0.0f)].offer(box_at(image, box), settings,
                                                                meter)) {
        return true;
      }
      const int64_t row = detections.start(image) + counts[image];
      rows[row * Detections::kColumns] = label;
      rows[row * Detections::kColumns + 1] = score;
      indices[row] = static_cast<int32_t>(image * count + box);
      return ++counts[image] < per_image;
    };
    const In<float> head = x + image * size;
    if (style == kBoxes) {
      BestFirst best(meter, {head, uint32_t(shape[1]), uint32_t(count)}, score_threshold, -1,
                     count);
      while (const std::optional<Candidate> one = best.next(score_threshold)) {
        if (!offer(float(one->position() / count), one->score(), one->position() % count)) return;
      }
      return;
    }
    std::vector<Candidate> candidates;
    if (style == kYolov8) {
      candidates = best_cells(head + 4 * count, shape[1] - 5, count, score_threshold);
    } else {
      for (int64_t box = 0; box < count; ++box) {
        if (head[7 * box + 4] > score_threshold) candidates.emplace_back(head[7 * box + 4], box);
      }
    }
    Candidate::sort(candidates, meter);
    for (const Candidate one : candidates) {
      const float label = style == kRows
                              ? head[7 * one.position() + 5]
                              : float(class_of(one, head + 4 * count, shape[1] - 5, count));
      if (!offer(label, one.score(), one.position())) return;
    }
  };
  WorkBudget budget(context, max_work);
  parallel_for(context, images, 16 * size, [&](int64_t begin, int64_t end) {
    WorkMeter meter(budget);
    for (int64_t image = begin; image < end; ++image) suppress(image, meter);
    meter.settle();
  });
  detections.pack(images);
  parallel_for(context, offsets[images], 64, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      outline(box_at(indices[row] / count, indices[row] % count), corners + 8 * row,
              rows + row * Detections::kColumns + 2);
    }
  });
}

LODSERVE_KERNEL(rotated_nms);

}  // namespace
}  // namespace lodserve
