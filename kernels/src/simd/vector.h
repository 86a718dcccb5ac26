// The SIMD layer: compiler vector types, with intrinsics only where their operators fall short.
#pragma once

#include <cstdint>
#include <cstring>

#include "input.h"

#if defined(LODSERVE_NEON)
#include <arm_neon.h>
#elif defined(LODSERVE_AVX2) || defined(LODSERVE_AVX512)
// GCC 12 takes the deliberately undefined registers in these headers for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

namespace lodserve::simd {

#if defined(LODSERVE_AVX512)
constexpr int kLanes = 16;
#elif defined(LODSERVE_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using F32 = float __attribute__((vector_size(4 * kLanes)));
// Also what comparisons give: all ones where they hold.
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));

inline F32 splat(float value) { return value - F32{}; }

inline I32 lane_indices() {
  I32 indices{};
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

inline F32 load(In<float> from) {
  F32 vector;
  std::memcpy(&vector, from.address(), sizeof vector);
  return vector;
}

inline void store(float* to, F32 vector) { std::memcpy(to, &vector, sizeof vector); }

// Reads `count` values, from 0 to kLanes, and touches no memory beyond them.
inline F32 load_first(In<float> from, int count, float fill) {
#if defined(LODSERVE_AVX512)
  return _mm512_mask_loadu_ps(splat(fill), (1u << count) - 1, from.address());
#elif defined(LODSERVE_AVX2)
  const I32 wanted = lane_indices() < count;
  const F32 loaded = _mm256_maskload_ps(static_cast<const float*>(from.address()), __m256i(wanted));
  return wanted ? loaded : splat(fill);
#else
  F32 vector = splat(fill);
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) vector[lane] = from[lane];
  }
  return vector;
#endif
}

inline void store_first(float* to, int count, F32 vector) {
#if defined(LODSERVE_AVX512)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, vector);
#elif defined(LODSERVE_AVX2)
  _mm256_maskstore_ps(to, __m256i(lane_indices() < count), vector);
#else
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < count) to[lane] = vector[lane];
  }
#endif
}

// For loops whose last vector may be short: `count` is from 1 to kLanes.
inline int lanes_for(int64_t remaining) { return remaining < kLanes ? int(remaining) : kLanes; }

inline F32 load_lanes(In<float> from, int count) {
  return count == kLanes ? load(from) : load_first(from, count, 0);
}

inline void store_lanes(float* to, int count, F32 vector) {
  count == kLanes ? store(to, vector) : store_first(to, count, vector);
}

// a * b + c, rounded once where the instruction set can.
inline F32 fma(F32 a, F32 b, F32 c) {
#if defined(LODSERVE_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(LODSERVE_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(LODSERVE_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// max and min give `b` where `a` is a quiet NaN. With a NaN in `b`, instruction sets differ.
inline F32 max(F32 a, F32 b) {
#if defined(LODSERVE_AVX512)
  return _mm512_max_ps(a, b);
#elif defined(LODSERVE_AVX2)
  return _mm256_max_ps(a, b);
#elif defined(LODSERVE_NEON)
  return vmaxnmq_f32(a, b);
#else
  return a > b ? a : b;
#endif
}

inline F32 min(F32 a, F32 b) {
#if defined(LODSERVE_AVX512)
  return _mm512_min_ps(a, b);
#elif defined(LODSERVE_AVX2)
  return _mm256_min_ps(a, b);
#elif defined(LODSERVE_NEON)
  return vminnmq_f32(a, b);
#else
  return a < b ? a : b;
#endif
}

// Bit i is set where lane i of a comparison holds.
inline uint32_t bits(I32 holds) {
#if defined(LODSERVE_AVX512)
  return _mm512_movepi32_mask(__m512i(holds));
#elif defined(LODSERVE_AVX2)
  return _mm256_movemask_ps(__m256(holds));
#elif defined(LODSERVE_NEON)
  return vaddvq_s32(holds & I32{1, 2, 4, 8});
#else
  return (holds[0] & 1) | (holds[1] & 2) | (holds[2] & 4) | (holds[3] & 8);
#endif
}

}  // namespace lodserve::simd
