// A bitonic sorting network. It takes no branch that depends on the keys.
#pragma once

#include <bit>
#include <limits>

#include "simd/transpose.h"

namespace lodserve::simd {
namespace network {

// NEON and AVX2 have a minimum and a maximum of doubles, but none of 64-bit integers.
using Keys = double __attribute__((vector_size(sizeof(F32))));
constexpr int kKeyLanes = kLanes / 2;

// A tile is sorted in registers.
constexpr int kTileVectors = 8, kTileKeys = kTileVectors * kKeyLanes;
using Tile = std::array<Keys, kTileVectors>;

[[gnu::always_inline]] inline void order(Keys& low, Keys& high) {
  const Keys a = low, b = high;
#if defined(LODSERVE_NEON)
  low = vminq_f64(a, b);
  high = vmaxq_f64(a, b);
#elif defined(LODSERVE_AVX2)
  low = _mm256_min_pd(a, b);
  high = _mm256_max_pd(a, b);
#else
  low = a < b ? a : b;
  high = b < a ? a : b;
#endif
}

template <int kMask>
[[gnu::always_inline]] inline Keys flipped(Keys keys) {
  return shuffle(keys, keys, [](int lane) { return lane ^ kMask; });
}

// Orders each key i of the tile with key i ^ kMask.
template <int kMask>
[[gnu::always_inline]] inline void step(Tile& tile) {
  constexpr int kAcross = kMask / kKeyLanes, kWithin = kMask % kKeyLanes;
  unrolled<kTileVectors>([&](auto i) __attribute__((always_inline)) {
    if constexpr (kAcross > 0 && i < (i ^ kAcross)) {
      Keys other = flipped<kWithin>(tile[i ^ kAcross]);
      order(tile[i], other);
      tile[i ^ kAcross] = flipped<kWithin>(other);
    } else if constexpr (kAcross == 0 && i % 2 == 0) {
      constexpr int kBit = std::bit_floor(unsigned{kWithin});
      auto [low, high] = exchange<kBit>(tile[i], tile[i + 1]);
      high = flipped<kWithin - kBit>(high);
      order(low, high);
      const auto ordered = exchange<kBit>(low, flipped<kWithin - kBit>(high));
      tile[i] = ordered[0];
      tile[i + 1] = ordered[1];
    }
  });
}

// Sorts each kSize keys, which rise and then fall, or are a rotation of such keys.
template <int kSize>
[[gnu::always_inline]] inline void merge(Tile& tile) {
  if constexpr (kSize > 1) {
    step<kSize / 2>(tile);
    merge<kSize / 2>(tile);
  }
}

template <int kSize>
[[gnu::always_inline]] inline void sort(Tile& tile) {
  if constexpr (kSize > 1) {
    sort<kSize / 2>(tile);
    step<kSize - 1>(tile);
    merge<kSize / 2>(tile);
  }
}

template <class Change>
[[gnu::always_inline]] inline void change_each(Tile* tiles, int count, const Change& change) {
  for (Tile* at = tiles; at < tiles + count; ++at) {
    Tile tile;
    unrolled<kTileVectors>([&](int i) { tile[i] = (*at)[i]; });
    change(tile);
    unrolled<kTileVectors>([&](int i) { (*at)[i] = tile[i]; });
  }
}

// Orders each tile with the one `distance` away, or with its mirror image.
// Missing tiles count as infinite.
template <bool kMirrored>
[[gnu::always_inline]] inline void step_across(Tile* tiles, int count, int distance) {
  for (int high = distance; high < count; high = (high + 1) | distance) {
    Tile &a = tiles[high ^ (kMirrored ? 2 * distance - 1 : distance)], &b = tiles[high];
    constexpr int kFlip = kMirrored ? kKeyLanes - 1 : 0, kLast = kMirrored ? kTileVectors - 1 : 0;
    Tile lows, highs;
    unrolled<kTileVectors>([&](int i) {
      lows[i] = a[i];
      highs[i] = flipped<kFlip>(b[i ^ kLast]);
      order(lows[i], highs[i]);
    });
    unrolled<kTileVectors>([&](int i) { a[i] = lows[i]; });
    unrolled<kTileVectors>([&](int i) { b[i ^ kLast] = flipped<kFlip>(highs[i]); });
  }
}

}  // namespace network

// The network's work grows faster than a radix sort's.
constexpr int kMaxNetworkKeys = 1024;

// Sorts up to kMaxNetworkKeys keys of 64 bits, each of which has the bits of a normal double.
[[gnu::noinline, gnu::flatten]] inline void sort_keys(void* keys, int count) {
  using namespace network;
  if (count < 2) return;
  Tile tiles[kMaxNetworkKeys / kTileKeys];
  const int used = (count + kTileKeys - 1) / kTileKeys;
  tiles[used - 1].fill(Keys{} + std::numeric_limits<double>::infinity());
  std::memcpy(tiles, keys, count * sizeof(double));
  change_each(tiles, used, [](Tile& tile) { sort<kTileKeys>(tile); });
  for (int sorted = 1; sorted < used; sorted *= 2) {
    step_across<true>(tiles, used, sorted);
    for (int distance = sorted / 2; distance > 0; distance /= 2) {
      step_across<false>(tiles, used, distance);
    }
    change_each(tiles, used, [](Tile& tile) { merge<kTileKeys>(tile); });
  }
  std::memcpy(keys, tiles, count * sizeof(double));
}

}  // namespace lodserve::simd
