// Shuffles that turn rows into lanes, so that short rows fill whole vectors.
#pragma once

#include <bit>

#include "simd/block.h"

namespace lodserve::simd {

// Lane i of the result is lane `pick(i)` of `a` followed by `b`.
template <class Pick>
[[gnu::always_inline]] inline F32 shuffle(F32 a, F32 b, Pick) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Pick{}(kLane)...);
#else
    return __builtin_shuffle(a, b, I32{Pick{}(kLane)...});
#endif
  }(std::make_integer_sequence<int, kLanes>{});
}

// Trades the lanes of `a` whose index has kBit set for those of `b` where it is clear.
template <int kBit>
[[gnu::always_inline]] inline Vectors<2> exchange(F32 a, F32 b) {
  return {shuffle(a, b, [](int lane) { return lane & kBit ? kLanes + lane - kBit : lane; }),
          shuffle(a, b, [](int lane) { return lane & kBit ? kLanes + lane : lane + kBit; })};
}

// Transposes each square of kCount vectors by kCount lanes. kCount is a power of two.
template <size_t kCount, int kBit = 1>
[[gnu::always_inline]] inline Vectors<kCount> transpose(const Vectors<kCount>& vectors) {
  if constexpr (kBit == kCount) {
    return vectors;
  } else {
    return transpose<kCount, 2 * kBit>(each<kCount>([&](int i) {
      return exchange<kBit>(vectors[i & ~kBit], vectors[i | kBit])[!!(i & kBit)];
    }));
  }
}

// kLanes consecutive rows of kWidth values, as one vector per column. The rows' order among the
// lanes is arbitrary, and `store` undoes it. Both touch up to kLanes values beyond the rows.
template <int kWidth>
class Columns {
  static constexpr int kPadded = std::bit_ceil(unsigned{kWidth});
  static constexpr int kStep = kLanes / kPadded * kWidth;

 public:
  [[gnu::always_inline]] static Vectors<kWidth> load(In<float> rows) {
    const auto columns = transpose(each<kPadded>([&](int i) {
      const F32 packed = simd::load(rows + i * kStep);
      return shuffle(packed, packed, [](int lane) {
        return lane % kPadded < kWidth ? lane / kPadded * kWidth + lane % kPadded : lane;
      });
    }));
    return each<kWidth>([&](int i) { return columns[i]; });
  }

  [[gnu::always_inline]] static void store(float* rows, const Vectors<kWidth>& columns) {
    const auto padded = transpose(each<kPadded>([&](int i) { return columns[i % kWidth]; }));
    unrolled<kPadded>([&](int i) {
      simd::store(rows + i * kStep, shuffle(padded[i], padded[i], [](int lane) {
                    return lane < kStep ? lane / kWidth * kPadded + lane % kWidth : lane;
                  }));
    });
  }
};

}  // namespace lodserve::simd
