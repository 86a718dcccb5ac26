// Picks the same bytes out of row after row, with a table lookup for each 16 that lie together.
#pragma once

#include <vector>

#include "simd/pixels.h"

namespace lodserve::simd {

class ByteGather {
 public:
  // Byte k of word i comes from `offsets(i)[k]`, which is below `extent`, the bytes of a row.
  // Any further bytes are 0. `count` is a multiple of kLanes.
  template <class Offsets>
  ByteGather(int64_t count, int64_t extent, const Offsets& offsets)
      : count_(count), extent_(extent) {
    const int64_t last_base = std::max<int64_t>(0, extent - kWindow);
    for (int64_t group = 0; group < count / 4; ++group) {
      int used = 0;
      for (int64_t word = 4 * group; word < 4 * group + 4; ++word) {
        int64_t at = 4 * word;
        for (const int64_t offset : offsets(word)) {
          int pass = 0;
          while (pass < used && uint64_t(offset - passes_[pass].bases[group]) >= kWindow) ++pass;
          if (pass == std::ssize(passes_)) {
            passes_.push_back({std::vector<uint32_t>(count / 4), std::vector(4 * count, kNone)});
          }
          if (pass == used) passes_[used++].bases[group] = std::min(offset & ~3, last_base);
          passes_[pass].table[at++] = offset - passes_[pass].bases[group];
        }
      }
    }
  }

  // Meanwhile it prefetches the row `next`.
  void gather(uint32_t* words, const std::byte* row, const std::byte* next) const {
    std::byte short_row[kWindow] = {};
    if (extent_ < kWindow) {
      std::copy_n(row, extent_, short_row);
      row = short_row;
    }
    for (const Pass& pass : passes_) {
      const bool is_first = &pass == passes_.data();
      const uint32_t* bases = pass.bases.data();
      const uint8_t* table = pass.table.data();
      for (int64_t i = 0, count = count_; i < count; i += kLanes) {
        __builtin_prefetch(next + bases[i / 4]);
        const U32 found = look_up(row, bases + i / 4, table + 4 * i);
        store_words(words + i, is_first ? found : found | load_words(words + i));
      }
    }
  }

 private:
  static constexpr int kWindow = 16;
  static constexpr uint8_t kNone = 0x80;  // This index gives 0 on every instruction set.

  // Each group of four words takes what it can from one window of the row.
  struct Pass {
    std::vector<uint32_t> bases;
    std::vector<uint8_t> table;
  };

  [[gnu::always_inline]] static U32 look_up(const std::byte* row, const uint32_t* bases,
                                            const uint8_t* table) {
#if defined(LODSERVE_AVX512) || defined(LODSERVE_AVX2)
    const auto two = [&](int at) {
      return _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(row + bases[at + 1]),
                                 reinterpret_cast<const __m128i*>(row + bases[at]));
    };
#endif
#if defined(LODSERVE_AVX512)
    const __m512i windows = _mm512_inserti64x4(_mm512_castsi256_si512(two(0)), two(2), 1);
    return U32(_mm512_shuffle_epi8(windows, __m512i(load_words(table))));
#elif defined(LODSERVE_AVX2)
    return U32(_mm256_shuffle_epi8(two(0), __m256i(load_words(table))));
#elif defined(LODSERVE_NEON)
    return U32(vqtbl1q_u8(uint8x16_t(load_words(row + bases[0])), vld1q_u8(table)));
#else
    const auto word = [&](const uint8_t* indices) {
      uint32_t bytes = 0;
      for (int k = 0; k < 4; ++k) {
        if (indices[k] != kNone) bytes |= uint32_t(row[bases[0] + indices[k]]) << 8 * k;
      }
      return bytes;
    };
    return U32{word(table), word(table + 4), word(table + 8), word(table + 12)};
#endif
  }

  int64_t count_, extent_;
  std::vector<Pass> passes_;
};

}  // namespace lodserve::simd
