#pragma once

#include "simd/vector.h"

namespace lodserve::simd {

// Makes scores safe to interpolate: sums and differences stay finite, and NaN becomes the lowest.
inline F32 finite(F32 scores) {
  constexpr float kMost = 1e37f;
  scores = scores > -kMost ? scores : splat(-kMost);
  return min(scores, splat(kMost));
}

}  // namespace lodserve::simd
