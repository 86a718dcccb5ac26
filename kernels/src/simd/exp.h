#pragma once

#include "simd/block.h"

namespace lodserve::simd {

// e^x for x <= 0, within 3e-7 relative down to -40 and 5e-7 down to -87. Below -87.7, -inf
// included, it is exactly 0. NaN stays NaN. Each step covers all the vectors, to interleave them.
template <size_t kCount>
[[gnu::always_inline]] inline Vectors<kCount> exp_nonpositive(Vectors<kCount> x) {
  using U32 = uint32_t __attribute__((vector_size(sizeof(F32))));
  const auto all = [](const auto& make) { return each<kCount>(make); };

  // -88 gives n = -127 below, whose power of two has the bits of 0.
#if defined(LODSERVE_NEON)
  x = all([&](int i) -> F32 { return vmaxq_f32(splat(-88), x[i]); });
#else
  x = all([&](int i) { return max(splat(-88), x[i]); });
#endif

  // x = n ln 2 + r. Adding kRound leaves the integer n, plus the exponent's bias, in the low bits.
  constexpr float kRound = 0x1.8p23f + 127;
  const auto rounded = all([&](int i) { return fma(x[i], splat(1.44269504f), splat(kRound)); });
  const auto n = all([&](int i) { return rounded[i] - kRound; });
  const auto power = all([&](int i) { return F32(U32(rounded[i]) << 23); });
#if defined(LODSERVE_PORTABLE)
  // With no fused multiply-add, the first product is exact only if its factor is short.
  const auto r = all([&](int i) { return x[i] - n[i] * 0.693359375f + n[i] * 2.12194440e-4f; });
#else
  const auto r = all([&](int i) { return fma(n[i], splat(-0.693147181f), x[i]); });
#endif

  // A minimax fit of e^r - 1 for |r| <= ln 2 / 2. NEON's multiply-add overwrites its addend, so
  // each constant addend costs a move: this form has two where Horner's has five.
  const auto square = all([&](int i) { return r[i] * r[i]; });
  const auto high =
      all([&](int i) { return fma(r[i], splat(0.0083125215f), splat(0.0418901481f)); });
  const auto low = all([&](int i) { return fma(r[i], splat(0.166671142f), splat(0.499992311f)); });
  const auto curve = all([&](int i) { return fma(square[i], high[i], low[i]); });
  const auto excess = all([&](int i) { return fma(square[i], curve[i], r[i]); });
  return all([&](int i) { return fma(power[i], excess[i], power[i]); });
}

}  // namespace lodserve::simd
