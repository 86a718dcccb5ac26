#include <cmath>

#include "detection/candidate.h"
#include "detection/source_box.h"
#include "kernel.h"
#include "simd/vector.h"

namespace lodserve {
namespace {

using namespace simd;
using detection::Candidate, detection::Corners, detection::ToSource;

// Edge i runs from point i to point i + 1. A point on an edge is inside, since a clipped box often
// ends on the same border of the image as the zone.
bool contains(In<float> xs, In<float> ys, int64_t edges, float x, float y) {
  int crossings = 0;
  for (int64_t at = 0; at < edges; at += kLanes) {
    const int lanes = lanes_for(edges - at);
    const F32 x0 = load_lanes(xs + at, lanes), x1 = load_lanes(xs + (at + 1), lanes);
    const F32 y0 = load_lanes(ys + at, lanes), y1 = load_lanes(ys + (at + 1), lanes);
    const I32 used = lane_indices() < lanes;
    // Subtracting these products would round differently where multiplication is fused.
    const F32 left = (x1 - x0) * (y - y0), right = (y1 - y0) * (x - x0);
    const I32 between =
        (min(x0, x1) <= x) & (max(x0, x1) >= x) & (min(y0, y1) <= y) & (max(y0, y1) >= y);
    if (bits(used & between & (left == right))) return true;
    const I32 down = (y0 <= y) & (y1 > y), up = (y1 <= y) & (y0 > y);
    crossings ^= std::popcount(bits(used & ((down & (left > right)) | (up & (left < right)))));
  }
  return crossings & 1;
}

bool is_among(In<float> sorted, int64_t count, float value) {
  int64_t first = 0;
  for (; count > 1; count -= count / 2) {
    if (sorted[first + count / 2] <= value) first += count / 2;
  }
  return sorted[first] == value;
}

float along(float from, float to, float share) {
  return share == 0 ? from : share == 1 ? to : (from + to) * 0.5f;
}

// Without `input_offsets`, each image has `length` rows. A `min_score` of NaN allows any score.
void filter_detections(Context& context, float* out, int32_t* out_indices, int64_t* offsets,
                       In<float> x, In<int32_t> indices, In<int64_t> input_offsets, int64_t images,
                       int64_t length, int64_t width, Ints columns, int64_t per_image,
                       In<float> transforms, bool clip, In<float> classes, int64_t class_count,
                       float min_score, bool tests_size, float min_height, float min_width,
                       float max_height, float max_width, In<float> zone, int64_t edges,
                       float across, float down) {
  const auto box_of = [&](In<float> row, int64_t image) {
    const Corners box{row[columns[2]], row[columns[3]], row[columns[4]], row[columns[5]]};
    return transforms ? ToSource(transforms + 6 * image, clip)(box) : box;
  };
  const auto passes = [&](In<float> row, int64_t image) {
    if (classes && !is_among(classes, class_count, row[columns[0]])) return false;
    const Corners box = box_of(row, image);
    const float x1 = box[0], y1 = box[1], x2 = box[2], y2 = box[3];
    const bool fits = x2 - x1 >= min_width && x2 - x1 <= max_width && y2 - y1 >= min_height &&
                      y2 - y1 <= max_height;
    if (tests_size && !fits) return false;
    return !zone ||
           contains(zone, zone + (edges + 1), edges, along(x1, x2, across), along(y1, y2, down));
  };
  // The plan has counted the work, so the meter only notices cancellation.
  WorkBudget budget(context, INT64_MAX);
  WorkMeter meter(budget);
  std::vector<Candidate> kept;
  int64_t written = offsets[0] = 0;
  for (int64_t image = 0; image < images; ++image) {
    const int64_t first = input_offsets ? input_offsets[image] : image * length;
    const int64_t last = input_offsets ? input_offsets[image + 1] : first + length;
    kept.clear();
    for (int64_t row = first; row < last; ++row) {
      meter.count(16 + edges);
      const float score = x[row * width + columns[1]];
      if (std::isnan(score) || score <= min_score || !passes(x + row * width, image)) continue;
      kept.emplace_back(score, row);
    }
    Candidate::sort(kept, meter);
    for (int64_t i = 0; i < std::min<int64_t>(per_image, std::ssize(kept)); ++i, ++written) {
      const int64_t row = kept[i].position();
      for (int at = 0; at < 2; ++at) out[written * 6 + at] = x[row * width + columns[at]];
      const Corners box = box_of(x + row * width, image);
      std::memcpy(out + written * 6 + 2, &box, sizeof box);
      out_indices[written] = indices ? indices[row] : int32_t(row);
    }
    offsets[image + 1] = written;
  }
}

}  // namespace

LODSERVE_KERNEL(filter_detections);

}  // namespace lodserve
