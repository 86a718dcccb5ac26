// Between interleaved pixels in memory and one vector per channel.
#pragma once

#include "simd/transpose.h"

namespace lodserve::simd {

using U32 = uint32_t __attribute__((vector_size(sizeof(F32))));

inline U32 load_words(const void* from) { return U32(load(In<float>::at(from))); }

inline void store_words(void* to, U32 words) { std::memcpy(to, &words, sizeof words); }

// The nearest whole value from 0 to 255.
[[gnu::always_inline]] inline F32 to_level(F32 value) {
  value = min(max(value, F32{}), splat(255));
#if defined(LODSERVE_AVX512)
  return _mm512_roundscale_ps(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(LODSERVE_AVX2)
  return _mm256_round_ps(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(LODSERVE_NEON)
  return vrndnq_f32(value);
#else
  return value + 0x1p23f - 0x1p23f;
#endif
}

// Eight bytes for each lane, each from a place of its own: two neighbouring pixels.
class LaneBytes {
 public:
  static constexpr int kCount = 8;

  // Plain loads: NEON has no gather, and that of many x86 cores is slower than these.
  [[gnu::always_inline]] LaneBytes(const std::byte* base, const int32_t* offsets) {
    using F64 = double __attribute__((vector_size(sizeof(F32))));
    const auto half = [&]<int... kLane>(const int32_t* at, std::integer_sequence<int, kLane...>) {
      return F32(F64{In<double>::at(base + at[kLane])[0]...});
    };
    constexpr std::make_integer_sequence<int, kLanes / 2> kHalf;
    const F32 a = half(offsets, kHalf), b = half(offsets + kLanes / 2, kHalf);
    words_[0] = U32(shuffle(a, b, [](int lane) { return 2 * lane; }));
    words_[1] = U32(shuffle(a, b, [](int lane) { return 2 * lane + 1; }));
  }

  template <int kIndex>
  [[gnu::always_inline]] F32 get() const {
    return __builtin_convertvector(I32(byte_of<kIndex % 4>(words_[kIndex / 4])), F32);
  }

 private:
  template <int kByte>
  [[gnu::always_inline]] static U32 byte_of(U32 words) {
    if constexpr (kByte == 1 || kByte == 2) {
      // One table lookup in place of a shift and a mask. An index of 0x80 gives 0.
      [[maybe_unused]] const U32 table = U32(lane_indices() & 3) * 4 + (0x80808000u + kByte);
#if defined(LODSERVE_AVX512)
      return U32(_mm512_shuffle_epi8(__m512i(words), __m512i(table)));
#elif defined(LODSERVE_AVX2)
      return U32(_mm256_shuffle_epi8(__m256i(words), __m256i(table)));
#elif defined(LODSERVE_NEON)
      return U32(vqtbl1q_u8(uint8x16_t(words), uint8x16_t(table)));
#endif
    }
    return kByte == 3 ? words >> 24 : words >> (8 * kByte) & 0xff;
  }

  U32 words_[2];
};

// Three vectors that lie one after another.
[[gnu::always_inline]] inline Vectors<3> load_three(const float* from) {
  return each<3>([&](int i) { return load(from + i * kLanes); });
}

// `to` is aligned for a vector. With memcpy, GCC would not pair the stores on NEON.
[[gnu::always_inline]] inline void store_three(float* to, const Vectors<3>& three) {
  unrolled<3>([&](int i) { reinterpret_cast<F32*>(to)[i] = three[i]; });
}

// Writes kLanes pixels of three channels.
[[gnu::always_inline]] inline void store_interleaved(float* to, const Vectors<3>& channels) {
#if defined(LODSERVE_NEON)
  vst3q_f32(to, (float32x4x3_t{{channels[0], channels[1], channels[2]}}));
#else
  unrolled<3>([&]<int kPart>(std::integral_constant<int, kPart>) {
    const F32 two = shuffle(channels[0], channels[1], [](int lane) {
      const int at = kPart * kLanes + lane;
      return at / 3 + (at % 3 == 1 ? kLanes : 0);
    });
    store(to + kPart * kLanes, shuffle(two, channels[2], [](int lane) {
            const int at = kPart * kLanes + lane;
            return at % 3 == 2 ? kLanes + at / 3 : lane;
          }));
  });
#endif
}

}  // namespace lodserve::simd
