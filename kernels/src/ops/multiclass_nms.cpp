// Greedy NMS. A box's fate depends only on the better boxes of its class, so candidates are visited
// best first across all classes, until the result is full.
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
};

// The boxes that one class has kept.
class KeptBoxes {
 public:
  explicit KeptBoxes(float threshold) : threshold_(threshold) {}

  // Keeps the next best box unless an earlier one suppresses it, and tells which.
  bool offer(const Box& box, const Settings& settings) {
    for (const BoxLanes& block : blocks_) {
      if (simd::bits(~(block.iou(box, settings.pad) <= threshold_))) return false;
    }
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

  uint32_t count() const { return count_; }

 private:
  std::vector<BoxLanes> blocks_;
  uint32_t count_ = 0;
  float threshold_;
};

// Best first.
std::vector<Candidate> suppress(Context& context, const ImageBoxes& boxes, Scores scores,
                                const Settings& settings) {
  constexpr int64_t kPairsBetweenChecks = 1 << 20;
  BestFirst candidates(scores, settings.score_threshold, settings.background, settings.per_class);
  std::vector<KeptBoxes> classes(scores.classes, KeptBoxes(settings.nms_threshold));
  std::vector<Candidate> kept;
  for (int64_t pairs = 0; std::ssize(kept) < settings.per_image;) {
    const std::optional<Candidate> candidate = candidates.next(settings.score_threshold);
    if (!candidate) break;
    KeptBoxes& better = classes[boxes.label(*candidate)];
    if (better.offer(Box(boxes.corners(*candidate), settings.pad), settings)) {
      kept.push_back(*candidate);
    }
    if ((pairs += better.count()) > kPairsBetweenChecks) {
      context.stop_if_cancelled();
      pairs = 0;
    }
  }
  return kept;
}

// With `input_offsets`, each class has boxes of its own: the inputs are [rows, classes, ...], and
// shape[2] is the most rows that an image has.
void multiclass_nms(Context& context, float* rows, int32_t* indices, int32_t* counts,
                    int64_t* offsets, In<float> corners, In<float> all_scores, Ints shape,
                    int64_t background, int64_t per_class, int64_t per_image,
                    In<int64_t> input_offsets, In<int64_t> starts, float score_threshold,
                    bool normalized, float nms_threshold, float eta) {
  const int64_t images = shape[0];
  const Detections detections{rows, indices, counts, offsets, per_image, starts};
  std::fill_n(counts, images, 0);
  if (per_image == 0) return detections.pack(images);

  const uint32_t classes = shape[1], most = shape[2];
  const Settings settings{
      background,    per_class, per_image, score_threshold, normalized ? 0.0f : 1.0f,
      nms_threshold, eta};
  const auto with_shared_boxes = [&](int64_t image) {
    const ImageBoxes boxes{corners, image * most, most};
    const Scores scores{all_scores + boxes.first * classes, classes, most};
    std::vector<Candidate> kept = suppress(context, boxes, scores, settings);
    std::ranges::stable_sort(kept, {}, [&](Candidate one) { return boxes.label(one); });
    detections.write(image, kept, boxes);
  };
  const auto with_own_boxes = [&](int64_t image) {
    const uint32_t count = input_offsets[image + 1] - input_offsets[image];
    if (count == 0) return;
    const ImageBoxes boxes{corners, input_offsets[image] * classes, count, classes, 1};
    std::vector<float> by_class(count * classes);
    simd::transposed_copy(by_class.data(), count, all_scores + boxes.first, classes, count,
                          classes);
    std::vector<Candidate> kept =
        suppress(context, boxes, {by_class.data(), classes, count}, settings);
    std::ranges::sort(kept, {}, &Candidate::position);
    detections.write(image, kept, boxes);
  };
  // A candidate costs far more than a read of its score.
  parallel_for(context, images, int64_t{16} * classes * most, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      input_offsets ? with_own_boxes(image) : with_shared_boxes(image);
    }
  });
  detections.pack(images);
}

LODSERVE_KERNEL(multiclass_nms);

}  // namespace
}  // namespace lodserve
