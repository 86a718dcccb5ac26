// Finds the few values among many that pass a test.
#pragma once

#include <algorithm>
#include <bit>

#include "simd/block.h"

namespace lodserve::simd {
namespace scan {

using Masks = std::array<I32, kInterleave>;

inline bool any(const Masks& masks) {
  I32 either{};
  unrolled<kInterleave>([&](int i) { either |= masks[i]; });
#if defined(LODSERVE_NEON)
  // A reduction across lanes would take several times as long.
  return vget_lane_u64(vreinterpret_u64_s16(vmovn_s32(either)), 0) != 0;
#else
  return bits(either) != 0;
#endif
}

inline uint64_t all_bits(const Masks& masks) {
#if defined(LODSERVE_NEON)
  I32 weighted{};
  unrolled<kInterleave>([&](int i) { weighted |= masks[i] & (I32{1, 2, 4, 8} << i * kLanes); });
  return static_cast<uint32_t>(vaddvq_s32(weighted));
#else
  uint64_t lanes = 0;
  unrolled<kInterleave>([&](int i) { lanes |= uint64_t{bits(masks[i])} << i * kLanes; });
  return lanes;
#endif
}

// It stands alone and calls nothing, so that the test's constants stay in registers.
template <class Test>
[[gnu::noinline, gnu::flatten]] int32_t* list_passing(int32_t* found, In<float> x, int32_t size,
                                                      Test test) {
  constexpr int kBlockSize = kInterleave * kLanes;
  int32_t at = 0;
  const auto list = [&](uint64_t lanes) {
    for (; lanes != 0; lanes &= lanes - 1) *found++ = at + std::countr_zero(lanes);
  };
  for (; at + kBlockSize <= size; at += kBlockSize, x += kBlockSize) {
    Masks masks;
    unrolled<kInterleave>([&](int i) { masks[i] = test(load(x + i * kLanes)); });
    if (any(masks)) [[unlikely]] {
      list(all_bits(masks));
    }
  }
  for (; at < size; at += kLanes, x += kLanes) {
    const int count = lanes_for(size - at);
    list(bits(test(load_lanes(x, count))) & ((1u << count) - 1));
  }
  return found;
}

}  // namespace scan

// Calls `visit(position)`, in rising order, where `test`, a comparison of vectors, holds.
template <class Test, class Visit>
void for_each_passing(In<float> x, int64_t size, Test test, const Visit& visit) {
  constexpr int64_t kStretch = 2048;
  int32_t found[kStretch];
  for (int64_t start = 0; start < size; start += kStretch) {
    const int32_t* end =
        scan::list_passing(found, x + start, std::min(kStretch, size - start), test);
    for (const int32_t* at = found; at < end; ++at) visit(start + *at);
  }
}

}  // namespace lodserve::simd
