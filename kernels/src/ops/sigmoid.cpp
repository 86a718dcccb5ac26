#include "kernel.h"
#include "simd/math.h"

namespace lodserve {
namespace {

using simd::kLanes;

void sigmoid(Context& context, float* out, In<float> x, int64_t count) {
  parallel_for(context, count, 1, [=](int64_t at, int64_t end) {
    constexpr int kStep = simd::kInterleave * kLanes;
    for (; at + kStep <= end; at += kStep) {
      simd::prefetch(x + (at + simd::kPrefetchDistance));
      simd::prefetch(In<float>(out) + (at + simd::kPrefetchDistance));
      const auto block =
          simd::each([&](int i) { return simd::sigmoid(simd::load(x + (at + i * kLanes))); });
      simd::unrolled<simd::kInterleave>(
          [&](int i) { simd::store(out + at + i * kLanes, block[i]); });
    }
    for (; at < end; at += kLanes) {
      const int lanes = int(std::min<int64_t>(kLanes, end - at));
      simd::store_first(out + at, lanes, simd::sigmoid(simd::load_first(x + at, lanes, 0)));
    }
  });
}

}  // namespace

LODSERVE_KERNEL(sigmoid);

}  // namespace lodserve
