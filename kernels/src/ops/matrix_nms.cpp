// Matrix NMS without the matrix. A box's decay depends only on the better boxes of its class, so
// candidates are visited best first, until no later one can earn a place in the result.
#include "detection/best_first.h"
#include "detection/boxes.h"
#include "detection/detections.h"
#include "kernel.h"
#include "simd/reduce.h"

namespace lodserve {
namespace {

using namespace detection;
using simd::F32, simd::kLanes;

// A decay rule gives each pair of boxes a term, and turns a box's least term into its factor.
// `weight` is the part of a term that depends on the better box's own largest IoU alone.
struct LinearDecay {
  static constexpr float kNeutralTerm = 1;
  float weight(float largest_iou) const { return 1 - largest_iou; }
  F32 term(F32 iou, F32 weights) const { return (1 - iou) / weights; }
  float factor(float least_term) const { return least_term; }
};

// The terms are exponents: one scalar exp per box is cheap, and alike on every instruction set.
struct GaussianDecay {
  static constexpr float kNeutralTerm = 0;
  float weight(float largest_iou) const { return largest_iou * largest_iou; }
  F32 term(F32 iou, F32 weights) const { return (weights - iou * iou) * sigma; }
  float factor(float least_term) const { return std::exp(least_term); }

  float sigma;
};

// The boxes of one class that have been visited.
class BetterBoxes {
 public:
  // Adds the next best box, and returns the factor for its score.
  template <class Decay>
  float add(const Box& box, float pad, Decay decay) {
    F32 largest_iou{}, least_term = simd::splat(Decay::kNeutralTerm);
    const auto fold = [&](F32 iou, F32 weights) {
      largest_iou = simd::max(iou, largest_iou);
      least_term = simd::min(decay.term(iou, weights), least_term);
    };
    // Two at a time, so that an in-order core has work to do during a division.
    const Block *block = blocks_.data(), *const end = block + blocks_.size();
    for (; end - block >= 2; block += 2) {
      const F32 first = block[0].boxes.iou(box, pad), second = block[1].boxes.iou(box, pad);
      fold(first, block[0].weights);
      fold(second, block[1].weights);
    }
    if (block != end) fold(block->boxes.iou(box, pad), block->weights);
    // Both are reduced before any call, which would push the vectors out of their registers.
    const float weight = decay.weight(simd::reduce_lanes(largest_iou, simd::kMax)[0]);
    const float term = simd::reduce_lanes(least_term, simd::kMin)[0];
    const int lane = count_++ % kLanes;
    if (lane == 0) blocks_.emplace_back();
    blocks_.back().boxes.set(lane, box);
    blocks_.back().weights[lane] = weight;
    return decay.factor(term);
  }

  uint32_t count() const { return count_; }

 private:
  // Unused lanes give NaN, which max and min skip.
  struct Block {
    BoxLanes boxes;
    F32 weights{};
  };

  std::vector<Block> blocks_;
  uint32_t count_ = 0;
};

// The best `capacity` candidates so far. Once it is full, it is a heap with the worst on top.
class Shortlist {
 public:
  explicit Shortlist(size_t capacity) : capacity_(capacity) {}

  bool full() const { return kept_.size() == capacity_; }
  Candidate worst() const { return kept_.front(); }

  void offer(Candidate candidate) {
    if (!full()) {
      kept_.push_back(candidate);
      if (full()) std::make_heap(kept_.begin(), kept_.end());
    } else if (candidate < worst()) {
      std::pop_heap(kept_.begin(), kept_.end());
      kept_.back() = candidate;
      std::push_heap(kept_.begin(), kept_.end());
    }
  }

  std::vector<Candidate> best_first(WorkMeter& meter) && {
    Candidate::sort(kept_, meter);
    return std::move(kept_);
  }

 private:
  size_t capacity_;
  std::vector<Candidate> kept_;
};

struct Settings {
  int64_t background, per_class, per_image;
  float score_threshold, post_threshold, pad;
};

// Whether every decayed score is at most its raw score or 0. An exception needs a negative score
// and a negative factor, hence an IoU above 1, hence an inverted box.
bool decay_is_bounded(In<float> corners, int64_t boxes, const Settings& settings) {
  if (settings.score_threshold >= 0) return true;
  for (int64_t box = 0; box < boxes; ++box) {
    if (Box(corners + 4 * box, settings.pad).inverted()) return false;
  }
  return true;
}

// If the shortlist has room for every candidate, all are visited, and the work is known beforehand.
void foresee_work(const WorkBudget& budget, Scores scores, float threshold,
                  const Settings& settings) {
  const auto steps_for = [](double count) { return count * (kStepsPerVisit + (count + 1) / 2); };
  if (budget.allows(scores.classes * steps_for(settings.per_class))) return;
  int64_t candidates = 0;
  double steps = 0;
  for (int64_t label = 0; label < scores.classes; ++label) {
    if (label == settings.background) continue;
    const In<float> values = scores.values + label * scores.boxes;
    int64_t count = 0;
    for (int64_t box = 0; box < scores.boxes; ++box) count += values[box] > threshold;
    count = std::min(count, settings.per_class);
    candidates += count;
    steps += steps_for(count);
  }
  if (candidates <= settings.per_image) budget.foresee(steps);
}

template <class Decay>
std::vector<Candidate> suppress(WorkMeter& meter, In<float> corners, Scores scores,
                                const Settings& settings, Decay decay) {
  const bool bounded = decay_is_bounded(corners, scores.boxes, settings);
  float threshold = settings.score_threshold;
  if (bounded && settings.post_threshold >= 0) {
    threshold = std::max(threshold, settings.post_threshold);
  }

  foresee_work(meter.budget(), scores, threshold, settings);
  BestFirst candidates(meter, scores, threshold, settings.background, settings.per_class);
  std::vector<BetterBoxes> classes(scores.classes);
  Shortlist shortlist(settings.per_image);
  float needed = threshold;
  while (const std::optional<Candidate> candidate = candidates.next(needed)) {
    if (bounded && shortlist.full() && shortlist.worst().score() > 0) {
      // Positions take part in the comparison, which settles ties at the bound.
      if (shortlist.worst() < *candidate) break;
      needed = shortlist.worst().score();
    }
    const uint32_t position = candidate->position();
    BetterBoxes& better = classes[position / scores.boxes];
    const Box box(corners + 4 * int64_t{position % scores.boxes}, settings.pad);
    const float decayed = candidate->score() * better.add(box, settings.pad, decay);
    if (decayed > settings.post_threshold) shortlist.offer({decayed, position});
    meter.count(kStepsPerVisit + better.count());
  }
  return std::move(shortlist).best_first(meter);
}

void matrix_nms(Context& context, float* rows, int32_t* indices, int32_t* counts, int64_t* offsets,
                In<float> all_corners, In<float> all_scores, Ints shape, int64_t background,
                int64_t per_class, int64_t per_image, float score_threshold, bool normalized,
                float post_threshold, bool use_gaussian, float sigma, int64_t max_work) {
  const int64_t images = shape[0];
  const Detections detections{rows, indices, counts, offsets, per_image};
  if (images == 0 || per_image == 0) {
    std::fill_n(counts, images, 0);
    return detections.pack(images);
  }

  const uint32_t classes = shape[1], boxes = shape[2];
  const Settings settings{background,      per_class,      per_image,
                          score_threshold, post_threshold, normalized ? 0.0f : 1.0f};
  WorkBudget budget(context, max_work);
  // A candidate costs far more than a read of its score.
  parallel_for(context, images, int64_t{16} * classes * boxes, [&](int64_t begin, int64_t end) {
    WorkMeter meter(budget);
    for (int64_t image = begin; image < end; ++image) {
      const In<float> corners = all_corners + image * boxes * 4;
      const Scores scores{all_scores + image * classes * boxes, classes, boxes};
      const std::vector<Candidate> kept =
          use_gaussian ? suppress(meter, corners, scores, settings, GaussianDecay{sigma})
                       : suppress(meter, corners, scores, settings, LinearDecay{});
      detections.write(image, kept, corners, boxes);
    }
    meter.settle();
  });
  detections.pack(images);
}

LODSERVE_KERNEL(matrix_nms);

}  // namespace
}  // namespace lodserve
