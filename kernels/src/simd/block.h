// Several independent vectors at a time. An in-order core, such as a Cortex-A53, has nothing else
// to do while it waits for a result.
#pragma once

#include <array>
#include <utility>

#include "simd/vector.h"

namespace lodserve::simd {

// Enough to hide the latency of a multiply-add, and few enough to stay in registers.
constexpr int kInterleave = 4;

template <size_t kCount>
using Vectors = std::array<F32, kCount>;
using Block = Vectors<kInterleave>;

// Calls `body` with each index below kCount, as a compile-time constant.
template <int kCount, class Body>
[[gnu::always_inline]] inline void unrolled(const Body& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (body(std::integral_constant<int, kIndex>{}), ...);
  }(std::make_integer_sequence<int, kCount>{});
}

// {make(0), make(1), ...}
template <int kCount = kInterleave, class Make>
[[gnu::always_inline]] inline Vectors<kCount> each(const Make& make) {
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return Vectors<kCount>{make(std::integral_constant<int, kIndex>{})...};
  }(std::make_integer_sequence<int, kCount>{});
}

inline Block splat_block(float value) {
  return each([&](int) { return splat(value); });
}

// In values: far enough ahead to cover the latency of memory.
constexpr int kPrefetchDistance = 512;

// The values are __builtin_prefetch's.
enum Cache { kL2 = 2, kL1 = 3 };

// Only a hint: the addresses need not be valid.
template <int kValues = kInterleave * kLanes, Cache kCache = kL1>
[[gnu::always_inline]] inline void prefetch(In<float> from) {
  constexpr int kLine = 16;
  for (int at = 0; at < kValues; at += kLine) __builtin_prefetch((from + at).address(), 0, kCache);
}

}  // namespace lodserve::simd
