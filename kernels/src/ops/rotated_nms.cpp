// NMS on rotated boxes. As in multiclass_nms.cpp, candidates are visited best first across all
// classes, until the result is full.
#include <tuple>

#include "detection/best_first.h"
#include "detection/detections.h"
#include "detection/rotated_boxes.h"
#include "kernel.h"

namespace lodserve {
namespace {

using namespace detection;
using simd::kLanes;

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
    std::tie(hull[axis], hull[axis + 2]) =
        std::minmax({points[axis], points[axis + 2], points[axis + 4], points[axis + 6]});
  }
}

void rotated_nms(Context& context, float* corners, float* rows, int32_t* indices, int32_t* counts,
                 int64_t* offsets, In<float> boxes, In<float> scores, Ints shape,
                 int64_t background, int64_t per_class, int64_t per_image, float score_threshold,
                 float nms_threshold, bool polygon, bool greedy, int64_t max_work) {
  const int64_t images = shape[0];
  const Detections detections{rows, indices, counts, offsets, per_image};
  std::fill_n(counts, images, 0);
  if (per_image == 0) return detections.pack(images);

  const uint32_t classes = shape[1], count = shape[2];
  const Settings settings{nms_threshold, polygon, greedy};
  const auto box_at = [&](int64_t index) { return RotatedBox(boxes + RotatedBox::kSize * index); };
  const auto suppress = [&](int64_t image, WorkMeter& meter) {
    BestFirst candidates(meter, {scores + image * classes * count, classes, count}, score_threshold,
                         background, per_class);
    std::vector<BetterBoxes> better(classes);
    while (counts[image] < per_image) {
      const std::optional<Candidate> candidate = candidates.next(score_threshold);
      if (!candidate) break;
      const uint32_t label = candidate->position() / count;
      const int64_t index = image * count + candidate->position() % count;
      if (!better[label].offer(box_at(index), settings, meter)) continue;
      const int64_t row = detections.start(image) + counts[image]++;
      rows[row * Detections::kColumns] = static_cast<float>(label);
      rows[row * Detections::kColumns + 1] = candidate->score();
      indices[row] = static_cast<int32_t>(index);
    }
  };
  WorkBudget budget(context, max_work);
  parallel_for(context, images, int64_t{16} * classes * count, [&](int64_t begin, int64_t end) {
    WorkMeter meter(budget);
    for (int64_t image = begin; image < end; ++image) suppress(image, meter);
    meter.settle();
  });
  detections.pack(images);
  parallel_for(context, offsets[images], 64, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      outline(box_at(indices[row]), corners + 8 * row, rows + row * Detections::kColumns + 2);
    }
  });
}

LODSERVE_KERNEL(rotated_nms);

}  // namespace
}  // namespace lodserve
