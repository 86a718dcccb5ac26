#pragma once

#include <algorithm>
#include <type_traits>

#include "simd/block.h"

namespace lodserve::simd {

// Stores integers that all fit in To, which has 8 or 16 bits.
template <class To>
[[gnu::always_inline]] inline void store_narrowed(To* to, std::array<I32, kInterleave> integers) {
#if defined(LODSERVE_AVX2)
  // Packing works within halves of a vector. GCC masks first, and reorders after every step.
  const auto shorts = [&](int i) {
    const auto a = __m256i(integers[i]), b = __m256i(integers[i + 1]);
    return std::is_same_v<To, uint16_t> ? _mm256_packus_epi32(a, b) : _mm256_packs_epi32(a, b);
  };
  const __m256i low = shorts(0), high = shorts(2);
  auto* vectors = reinterpret_cast<__m256i*>(to);
  if constexpr (sizeof(To) == 2) {
    _mm256_storeu_si256(vectors, _mm256_permute4x64_epi64(low, 0b11'01'10'00));
    _mm256_storeu_si256(vectors + 1, _mm256_permute4x64_epi64(high, 0b11'01'10'00));
  } else {
    const __m256i bytes =
        std::is_signed_v<To> ? _mm256_packs_epi16(low, high) : _mm256_packus_epi16(low, high);
    const I32 order{0, 4, 1, 5, 2, 6, 3, 7};
    _mm256_storeu_si256(vectors, _mm256_permutevar8x32_epi32(bytes, __m256i(order)));
  }
#else
  int32_t values[kInterleave * kLanes];
  unrolled<kInterleave>(
      [&](int i) { std::memcpy(values + i * kLanes, &integers[i], sizeof(I32)); });
  std::copy_n(values, kInterleave * kLanes, to);
#endif
}

}  // namespace lodserve::simd
