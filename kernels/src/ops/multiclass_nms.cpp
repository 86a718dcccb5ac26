// Greedy NMS. A box's fate depends only on the better boxes of its class, so candidates are visited
// best first across all classes, until the result is full.
#include "detection/best_cells.h"
#include "detection/best_first.h"
#include "detection/boxes.h"
#include "detection/detections.h"
#include "kernel.h"
#include "simd/transposed_copy.h"

namespace lodserve {
namespace {

using namespace detection;
using simd::kLanes;

struct Settings {
  int64_t background, per_class, per_image;
  float score_threshold, pad, nms_threshold, eta;
  bool whole_pixels;
};

// The box as OpenCV's integer rectangles hold it: the first corner and the sides lose their
// fractions.
Box in_whole_pixels(In<float> corners, float pad) {
  const float x = std::trunc(corners[0]), y = std::trunc(corners[1]);
  const float whole[] = {x, y, x + std::trunc(corners[2] - corners[0]),
                         y + std::trunc(corners[3] - corners[1])};
  return Box(whole, pad);
}

// The boxes that one class has kept.
class KeptBoxes {
 public:
  explicit KeptBoxes(float threshold) : threshold_(threshold) {}

  // Keeps the next best box unless an earlier one suppresses it, and tells which.
  bool offer(const Box& box, const Settings& settings, WorkMeter& meter) {
    for (const BoxLanes& block : blocks_) {
      if (const uint32_t lanes = simd::bits(~(block.iou(box, settings.pad) <= threshold_))) {
        meter.count(kStepsPerVisit + (&block - blocks_.data()) * kLanes + std::countr_zero(lanes));
        return false;
      }
    }
    meter.count(kStepsPerVisit + count_);
    const int lane = count_++ % kLanes;
    if (lane == 0) {
      // An unset lane would suppress everything, whereas copies change nothing.
      blocks_.emplace_back(box);
    } else {
      blocks_.back().set(lane, box);
    }
    if (settings.eta < 1 && threshold_ > 0.5f) threshold_ *= settings.eta;
    return true;
  }

 private:
  std::vector<BoxLanes> blocks_;
  uint32_t count_ = 0;
  float threshold_;
};

// Best first.
std::vector<Candidate> suppress(WorkMeter& meter, const ImageBoxes& boxes, Scores scores,
                                const Settings& settings) {
  BestFirst candidates(meter, scores, settings.score_threshold, settings.background,
                       settings.per_class);
  std::vector<KeptBoxes> classes(scores.classes, KeptBoxes(settings.nms_threshold));
  std::vector<Candidate> kept;
  while (std::ssize(kept) < settings.per_image) {
    const std::optional<Candidate> candidate = candidates.next(settings.score_threshold);
    if (!candidate) break;
    KeptBoxes& better = classes[boxes.label(*candidate)];
    const In<float> corners = boxes.corners(*candidate);
    const Box box =
        settings.whole_pixels ? in_whole_pixels(corners, settings.pad) : Box(corners, settings.pad);
    if (better.offer(box, settings, meter)) kept.push_back(*candidate);
  }
  return kept;
}

// With `input_offsets`, each class has boxes of its own: the inputs are [rows, classes, ...], and
// shape[2] is the most rows that an image has.
void multiclass_nms(Context& context, float* rows, int32_t* indices, int32_t* counts,
                    int64_t* offsets, In<float> corners, In<float> all_scores, Ints shape,
                    int64_t background, int64_t per_class, int64_t per_image,
                    In<int64_t> input_offsets, In<int64_t> starts, float score_threshold,
                    bool normalized, float nms_threshold, float eta, bool whole_pixels,
                    int64_t max_work) {
  const int64_t images = shape[0];
  const Detections detections{rows, indices, counts, offsets, per_image, starts};
  std::fill_n(counts, images, 0);
  if (per_image == 0) return detections.pack(images);

  const uint32_t classes = shape[1], most = shape[2];
  const Settings settings{
      background,    per_class, per_image,   score_threshold, normalized ? 0.0f : 1.0f,
      nms_threshold, eta,       whole_pixels};
  const auto with_shared_boxes = [&](int64_t image, WorkMeter& meter) {
    const ImageBoxes boxes{corners, image * most, most};
    const Scores scores{all_scores + boxes.first * classes, classes, most};
    std::vector<Candidate> kept = suppress(meter, boxes, scores, settings);
    std::ranges::stable_sort(kept, {},
                             [&](Candidate one) { return meter.count(1), boxes.label(one); });
    detections.write(image, kept, boxes);
  };
  const auto with_own_boxes = [&](int64_t image, WorkMeter& meter) {
    const uint32_t count = input_offsets[image + 1] - input_offsets[image];
    if (count == 0) return;
    const ImageBoxes boxes{corners, input_offsets[image] * classes, count, classes, 1};
    std::vector<float> by_class(count * classes);
    simd::transposed_copy(by_class.data(), count, all_scores + boxes.first, classes, count,
                          classes);
    std::vector<Candidate> kept =
        suppress(meter, boxes, {by_class.data(), classes, count}, settings);
    std::ranges::sort(kept, {}, [&](Candidate one) { return meter.count(1), one.position(); });
    detections.write(image, kept, boxes);
  };
  WorkBudget budget(context, max_work);
  // A candidate costs far more than a read of its score.
  parallel_for(context, images, int64_t{16} * classes * most, [&](int64_t begin, int64_t end) {
    WorkMeter meter(budget);
    for (int64_t image = begin; image < end; ++image) {
      input_offsets ? with_own_boxes(image, meter) : with_shared_boxes(image, meter);
    }
    meter.settle();
  });
  detections.pack(images);
}

// `x` is [images, 4 + classes + extra, cells], and each cell competes with its best class alone.
void yolo_nms(Context& context, float* rows, int32_t* indices, int32_t* counts, int64_t* offsets,
              In<float> x, Ints shape, int64_t per_image, int64_t classes, float score_threshold,
              float nms_threshold, int64_t max_work) {
  const int64_t images = shape[0], channels = shape[1], cells = shape[2];
  const Detections detections{rows, indices, counts, offsets, per_image};
  std::fill_n(counts, images, 0);
  if (per_image == 0) return detections.pack(images);

  Settings settings{};
  settings.eta = 1;
  const auto detect = [&](int64_t image, WorkMeter& meter) {
    const In<float> head = x + image * channels * cells;
    std::vector<Candidate> candidates =
        best_cells(head + 4 * cells, classes, cells, score_threshold);
    Candidate::sort(candidates, meter);
    std::vector<KeptBoxes> kept(classes, KeptBoxes(nms_threshold));
    for (const Candidate candidate : candidates) {
      const int64_t cell = candidate.position();
      const auto value = [&](int64_t channel) { return head[channel * cells + cell]; };
      const int64_t label = class_of(candidate, head + 4 * cells, classes, cells);
      const float half_width = value(2) * 0.5f, half_height = value(3) * 0.5f;
      const float found[] = {float(label),           candidate.score(),     value(0) - half_width,
                             value(1) - half_height, value(0) + half_width, value(1) + half_height};
      if (!kept[label].offer(Box(found + 2, 0), settings, meter)) continue;
      const int64_t row = detections.start(image) + counts[image];
      std::ranges::copy(found, rows + row * Detections::kColumns);
      indices[row] = int32_t(image * cells + cell);
      if (++counts[image] == per_image) break;
    }
  };
  WorkBudget budget(context, max_work);
  parallel_for(context, images, classes * cells, [&](int64_t begin, int64_t end) {
    WorkMeter meter(budget);
    for (int64_t image = begin; image < end; ++image) detect(image, meter);
    meter.settle();
  });
  detections.pack(images);
}

LODSERVE_KERNEL(multiclass_nms);
LODSERVE_KERNEL(yolo_nms);

}  // namespace
}  // namespace lodserve
