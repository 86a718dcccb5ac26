// Shuffles that turn rows into lanes, so that short rows fill whole vectors.
#pragma once

#include <algorithm>
#include <bit>

#include "simd/block.h"

namespace lodserve::simd {

// Lane i of the result is lane `pick(i)` of `a` followed by `b`.
template <class Vector, class Pick>
[[gnu::always_inline]] inline Vector shuffle(Vector a, Vector b, Pick) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, Pick{}(kLane)...);
#else
    return __builtin_shuffle(a, b, decltype(a < b){Pick{}(kLane)...});
#endif
  }(std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

// Trades the lanes of `a` whose index has kBit set for those of `b` where it is clear.
template <int kBit, class Vector>
[[gnu::always_inline]] inline std::array<Vector, 2> exchange(Vector a, Vector b) {
  constexpr int kCount = sizeof a / sizeof a[0];
  return {shuffle(a, b, [](int lane) { return lane & kBit ? kCount + lane - kBit : lane; }),
          shuffle(a, b, [](int lane) { return lane & kBit ? kCount + lane : lane + kBit; })};
}

// Interleaves the low or the high halves of each four lanes.
template <int kHalf>
[[gnu::always_inline]] inline F32 zip(F32 a, F32 b) {
  return shuffle(
      a, b, [](int lane) { return lane % 2 * kLanes + lane / 4 * 4 + 2 * kHalf + lane % 4 / 2; });
}

// Transposes each square of kCount vectors by kCount lanes. kCount is a power of two.
template <size_t kCount, int kBit = 1>
[[gnu::always_inline]] inline Vectors<kCount> transpose(const Vectors<kCount>& vectors) {
  if constexpr (kBit == kCount) {
    return vectors;
  } else if constexpr (kBit == 1 && kCount >= 4) {
    // Two zips do the work of the first two exchanges, and AVX2 has an instruction for them.
    const auto zipped = [](const Vectors<kCount>& from) {
      return each<kCount>([&](auto i) {
        constexpr int kFirst = i / 4 * 4 + i % 4 / 2;
        return zip<i % 2>(from[kFirst], from[kFirst + 2]);
      });
    };
    return transpose<kCount, 4>(zipped(zipped(vectors)));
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

// Rows wider than a vector go square by square. The last square overlaps its neighbour.
template <int kWidth>
  requires(kWidth > kLanes)
class Columns<kWidth> {
  static constexpr int kSquares = (kWidth + kLanes - 1) / kLanes;
  static constexpr int start(int square) { return std::min(square * kLanes, kWidth - kLanes); }

 public:
  [[gnu::always_inline]] static Vectors<kWidth> load(In<float> rows) {
    Vectors<kWidth> columns;
    unrolled<kSquares>([&](int square) __attribute__((always_inline)) {
      const auto part = transpose(
          each<kLanes>([&](int i) { return simd::load(rows + i * kWidth + start(square)); }));
      unrolled<kLanes>([&](int i) { columns[start(square) + i] = part[i]; });
    });
    return columns;
  }

  [[gnu::always_inline]] static void store(float* rows, const Vectors<kWidth>& columns) {
    unrolled<kSquares>([&](int square) __attribute__((always_inline)) {
      const auto part = transpose(each<kLanes>([&](int i) { return columns[start(square) + i]; }));
      unrolled<kLanes>([&](int i) { simd::store(rows + i * kWidth + start(square), part[i]); });
    });
  }
};

}  // namespace lodserve::simd
