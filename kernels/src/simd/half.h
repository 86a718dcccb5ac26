// float16 to and from float32. Rounding is to the nearest, ties to even, and NaN becomes quiet.
#pragma once

#include <bit>

#include "simd/vector.h"

namespace lodserve::simd {

enum class Half : uint16_t {};

inline float from_half(Half half) {
  const uint32_t bits = static_cast<uint32_t>(half), rest = bits & 0x7fff;
  uint32_t wide = (rest << 13) + (112 << 23);
  if (rest < 0x400) wide = std::bit_cast<uint32_t>(float(rest) * 0x1p-24f);
  if (rest >= 0x7c00) wide |= rest > 0x7c00 ? 0x7fc00000 : 0x7f800000;
  return std::bit_cast<float>(wide | (bits & 0x8000) << 16);
}

inline Half to_half(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value), rest = bits & 0x7fffffff;
  uint32_t half = (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
  // Beside 0.5, a float32's last place is that of a subnormal float16, so the addition rounds.
  if (rest < 113 << 23) half = std::bit_cast<uint32_t>(std::bit_cast<float>(rest) + 0.5f) & 0x7ff;
  if (rest >= 143 << 23) half = rest > 0x7f800000 ? 0x7e00 | (rest >> 13 & 0x3ff) : 0x7c00;
  return static_cast<Half>(half | (bits >> 16 & 0x8000));
}

#if defined(LODSERVE_AVX2) || defined(LODSERVE_AVX512)
// Every CPU with AVX2 has these instructions too.
#define LODSERVE_WITH_HALVES [[gnu::target("f16c")]]
#else
#define LODSERVE_WITH_HALVES
#endif

LODSERVE_WITH_HALVES inline void from_halves(float* out, In<Half> x, int64_t count) {
  int64_t at = 0;
#if defined(LODSERVE_AVX2) || defined(LODSERVE_AVX512)
  for (; at + 8 <= count; at += 8) {
    const __m128i halves = _mm_loadu_si128(static_cast<const __m128i_u*>((x + at).address()));
    _mm256_storeu_ps(out + at, _mm256_cvtph_ps(halves));
  }
#elif defined(LODSERVE_NEON)
  for (; at + 4 <= count; at += 4) {
    store(out + at, vcvt_f32_f16(In<float16x4_t>::at((x + at).address())[0]));
  }
#endif
  for (; at < count; ++at) out[at] = from_half(x[at]);
}

LODSERVE_WITH_HALVES inline void to_halves(Half* out, In<float> x, int64_t count) {
  int64_t at = 0;
#if defined(LODSERVE_AVX2) || defined(LODSERVE_AVX512)
  for (; at + 8 <= count; at += 8) {
    const __m256 values = _mm256_loadu_ps(static_cast<const float*>((x + at).address()));
    const __m128i halves = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
    std::memcpy(out + at, &halves, sizeof halves);
  }
#elif defined(LODSERVE_NEON)
  for (; at + 4 <= count; at += 4) {
    const float16x4_t halves = vcvt_f16_f32(load(x + at));
    std::memcpy(out + at, &halves, sizeof halves);
  }
#endif
  for (; at < count; ++at) out[at] = to_half(x[at]);
}

}  // namespace lodserve::simd
