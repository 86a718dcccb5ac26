#include "detection/box_lanes.h"
#include "kernel.h"
#include "simd/math.h"

namespace lodserve {
namespace {

using namespace simd;

// Broadcasts `size` boxes over the output, whose row k gets box `k / repeat % size`.
class BoxReader {
 public:
  BoxReader(In<float> boxes, int64_t size, int64_t repeat, int64_t first)
      : boxes_(boxes),
        size_(size),
        repeat_(repeat),
        box_(first / repeat % size),
        used_(first % repeat) {}

  // The next kLanes rows. It starts again after the last box, so it never reads beyond it.
  Quad next() {
    const In<float> from = boxes_ + 4 * box_;
    if (repeat_ == 1 && box_ + kLanes < size_) {
      box_ += kLanes;
      return load_boxes(from);
    }
    if (used_ + kLanes < repeat_) {
      used_ += kLanes;
      return each<4>([&](int i) { return splat(from[i]); });
    }
    float rows[kLanes][4];
    for (auto& row : rows) {
      std::memcpy(row, (boxes_ + 4 * box_).address(), sizeof row);
      if (++used_ < repeat_) continue;
      used_ = 0;
      if (++box_ == size_) box_ = 0;
    }
    return load_boxes(rows[0]);
  }

 private:
  In<float> boxes_;
  int64_t size_, repeat_, box_, used_;
};

// The output is [outer, inner, 4], and the priors run along `prior_axis`.
void box_coder(Context& context, float* out, In<float> priors, In<float> variances,
               In<float> targets, int64_t outer, int64_t inner, int prior_axis, bool encode,
               bool normalized, float v0, float v1, float v2, float v3) {
  const int64_t total = outer * inner;
  const int64_t count = prior_axis == 0 ? outer : inner, repeat = prior_axis == 0 ? inner : 1;
  const float pixel = normalized ? 0 : 1;
  const Quad shared_variance = {splat(v0), splat(v1), splat(v2), splat(v3)};
  parallel_for(context, total, 8, [&](int64_t begin, int64_t end) {
    BoxReader prior_reader(priors, count, repeat, begin);
    BoxReader variance_reader(variances, count, repeat, begin);
    BoxReader target_reader(targets, encode ? outer : total, encode ? inner : 1, begin);
    for (int64_t row = begin; row < end; row += kLanes) {
      const Quad prior = prior_reader.next(), target = target_reader.next();
      const Quad variance = variances ? variance_reader.next() : shared_variance;
      Quad result;
      unrolled<2>([&](int low) {
        const int high = low + 2;
        const F32 size = prior[high] - prior[low] + pixel, center = prior[low] + size * 0.5f;
        if (encode) {
          const F32 ratio = (target[high] - target[low] + pixel) / size;
          result[low] = ((target[low] + target[high]) * 0.5f - center) / size / variance[low];
          result[high] = log(magnitude(ratio)) / variance[high];
        } else {
          const F32 moved = center + variance[low] * target[low] * size;
          const F32 half = exp(variance[high] * target[high]) * size * 0.5f;
          result[low] = moved - half;
          result[high] = moved + half - pixel;
        }
      });
      store_boxes(out + 4 * row, lanes_for(end - row), result);
    }
  });
}

}  // namespace

LODSERVE_KERNEL(box_coder);

}  // namespace lodserve
