// The least and the greatest lane of a vector that holds no NaN.
#pragma once

#include <utility>

#include "simd/vector.h"

namespace lodserve::simd {

template <int kDistance = kLanes / 2, class Combine>
float fold(F32 vector, Combine combine) {
  if constexpr (kDistance == 0) {
    return vector[0];
  } else {
    const F32 partners = [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return F32{vector[kLane ^ kDistance]...};
    }(std::make_integer_sequence<int, kLanes>{});
    return fold<kDistance / 2>(combine(vector, partners), combine);
  }
}

inline float least_lane(F32 vector) {
  return fold(vector, [](F32 a, F32 b) { return min(a, b); });
}

inline float greatest_lane(F32 vector) {
  return fold(vector, [](F32 a, F32 b) { return max(a, b); });
}

}  // namespace lodserve::simd
