// How every operator that only moves data copies it: in runs of bytes, whatever the dtype.
#pragma once

#include "kernel.h"

namespace lodserve {

[[gnu::always_inline]] inline void copy_each(std::byte* __restrict out, In<std::byte> x,
                                             int64_t count, int64_t stride, int64_t size) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(out + i * size, (x + i * stride).address(), size);
}

// A constant size turns memcpy into one move, and a constant stride turns the loop into vectors.
template <int64_t kSize>
void copy_runs_of(std::byte* __restrict out, In<std::byte> x, int64_t count, int64_t stride) {
  if (stride == 0) return copy_each(out, x, count, 0, kSize);
  if (stride == -kSize) return copy_each(out, x, count, -kSize, kSize);
  copy_each(out, x, count, stride, kSize);
}

// Packs `count` runs of `size` bytes that lie `stride` apart: 0 repeats one, -size reverses them.
inline void copy_runs(std::byte* out, In<std::byte> x, int64_t count, int64_t stride,
                      int64_t size) {
  switch (size) {
    case 1:
      return copy_runs_of<1>(out, x, count, stride);
    case 2:
      return copy_runs_of<2>(out, x, count, stride);
    case 4:
      return copy_runs_of<4>(out, x, count, stride);
    case 8:
      return copy_runs_of<8>(out, x, count, stride);
    case 16:
      return copy_runs_of<16>(out, x, count, stride);
    default:
      return copy_each(out, x, count, stride, size);
  }
}

inline void copy_run(std::byte* out, In<std::byte> x, int64_t size) {
  if (size > 0) std::memcpy(out, x.address(), size);
}

}  // namespace lodserve
