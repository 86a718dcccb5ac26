// The heads of DETRs. Boxes and classes are worked out only for the queries that are kept.
#include "detection/best_first.h"
#include "detection/detections.h"
#include "kernel.h"
#include "simd/exp.h"
#include "simd/reduce.h"

namespace lodserve {
namespace {

using namespace detection;
using namespace simd;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// As in decode_queries.py.
enum Style { kSoftmax, kSigmoid, kProbabilities, kRows };

template <class Op>
float fold(In<float> x, int64_t count, float start, Op op, auto term) {
  F32 total = splat(start);
  for (; count >= kLanes; count -= kLanes, x += kLanes) total = op(term(load(x)), total);
  return reduce_lanes(op(term(load_first(x, count, -kInfinity)), total), op)[0];
}

// NaN is passed over.
float greatest(In<float> x, int64_t count) {
  return fold(
      x, count, -kInfinity, [](F32 a, F32 b) { return a > b ? a : b; }, [](F32 v) { return v; });
}

int64_t best_class(In<float> x, int64_t count) {
  const float top = greatest(x, count);
  int64_t label = 0;
  while (label + 1 < count && x[label] != top) ++label;
  return label;
}

// The probability of the best class but the last, or 0 if it cannot be above `threshold`.
float best_probability(In<float> logits, int64_t count, float threshold) {
  const float best = greatest(logits, count - 1), top = std::max(best, logits[count - 1]);
  const float weight = exp_nonpositive(splat(best - top))[0];
  if (weight <= threshold) return 0;
  const auto weigh = [top](F32 v) { return exp_nonpositive(v - top); };
  return weight / fold(logits, count, 0, std::plus(), weigh);
}

// The logit whose sigmoid is `probability`.
float logit(double probability) {
  if (probability <= 0) return -kInfinity;
  return probability < 1 ? float(std::log(probability / (1 - probability))) : kInfinity;
}

void decode_queries(Context& context, float* rows, int32_t* indices, int32_t* counts,
                    int64_t* offsets, In<float> x, Ints shape, int64_t per_image, In<float> boxes,
                    int64_t style, float input_height, float input_width, float threshold,
                    int64_t max_work) {
  const int64_t images = shape[0], queries = shape[1], width = shape[2];
  const Detections detections{rows, indices, counts, offsets, per_image};
  std::fill_n(counts, images, 0);
  if (per_image == 0) return detections.pack(images);

  const auto keep = [&](int64_t image, int64_t query, float label, float score) {
    const int64_t row = detections.start(image) + counts[image]++, index = image * queries + query;
    const In<float> box = boxes ? boxes + 4 * index : x + width * index;
    const float found[] = {label,
                           score,
                           (box[0] - box[2] / 2) * input_width,
                           (box[1] - box[3] / 2) * input_height,
                           (box[0] + box[2] / 2) * input_width,
                           (box[1] + box[3] / 2) * input_height};
    std::ranges::copy(found, rows + row * Detections::kColumns);
    indices[row] = static_cast<int32_t>(index);
  };
  const auto for_the_best = [&](WorkMeter& meter, In<float> values, uint32_t count, float above,
                                const auto& visit) {
    BestFirst candidates(meter, {values, 1, count}, above, -1, count);
    for (int64_t taken = 0; taken < per_image; ++taken) {
      const std::optional<Candidate> candidate = candidates.next(above);
      if (!candidate) return;
      meter.count(1);
      visit(candidate->position(), candidate->score());
    }
  };
  const auto with_every_class = [&](int64_t image, In<float> head, WorkMeter& meter) {
    for_the_best(meter, head, queries * width, logit(threshold), [&](int64_t at, double value) {
      keep(image, at / width, float(at % width), float(1 / (1 + std::exp(-value))));
    });
  };
  const auto with_best_class = [&](int64_t image, In<float> head, WorkMeter& meter) {
    std::vector<float> scores(queries);
    for (In<float> row = head; float& score : scores) {
      score = style == kSoftmax ? best_probability(row, width, threshold)
              : style == kRows  ? row[4]
                                : greatest(row + 4, width - 4);
      row += width;
      meter.count(1);
    }
    for_the_best(meter, scores.data(), queries, threshold, [&](int64_t query, float score) {
      const In<float> row = head + query * width;
      const float label = style == kSoftmax ? float(best_class(row, width - 1))
                          : style == kRows  ? row[5]
                                            : float(best_class(row + 4, width - 4));
      keep(image, query, label, score);
    });
  };
  WorkBudget budget(context, max_work);
  parallel_for(context, images, kStepsPerVisit + queries * width, [&](int64_t begin, int64_t end) {
    WorkMeter meter(budget);
    for (int64_t image = begin; image < end; ++image) {
      const In<float> head = x + image * queries * width;
      style == kSigmoid ? with_every_class(image, head, meter)
                        : with_best_class(image, head, meter);
    }
    meter.settle();
  });
  detections.pack(images);
}

LODSERVE_KERNEL(decode_queries);

}  // namespace
}  // namespace lodserve
