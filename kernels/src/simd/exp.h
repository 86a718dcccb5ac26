#pragma once

#include "simd/block.h"

namespace lodserve::simd {

// e^x for x <= 0, within 6e-7 relative. Below -87.7, -inf included, it is exactly 0. NaN stays NaN.
[[gnu::always_inline]] inline F32 exp_nonpositive(F32 x) {
  // -88 gives n = -127 below, whose power of two has the bits of 0. AVX-512 masks instead.
#if defined(LODSERVE_NEON)
  x = vmaxq_f32(splat(-88), x);
#elif !defined(LODSERVE_AVX512)
  x = max(splat(-88), x);
#endif

  // x = n ln 2 + r. Adding kRound leaves the integer n, plus the exponent's bias, in the low bits.
  constexpr float kRound = 0x1.8p23f + 127;
  const F32 rounded = fma(x, splat(1.44269504f), splat(kRound));
  const F32 n = rounded - kRound;
#if !defined(LODSERVE_AVX512)
  using U32 = uint32_t __attribute__((vector_size(sizeof(F32))));
  const F32 power = F32(U32(rounded) << 23);
#endif
#if defined(LODSERVE_PORTABLE)
  // With no fused multiply-add, the first product is exact only if its factor is short.
  const F32 r = x - n * 0.693359375f + n * 2.12194440e-4f;
#else
  const F32 r = fma(n, splat(-0.693147181f), x);
#endif

  // A minimax fit of e^r for |r| <= ln 2 / 2, whose first two coefficients are 1.
  const F32 c2 = splat(0.499992311f), c3 = splat(0.166671142f);
  const F32 c4 = splat(0.0418901481f), c5 = splat(0.0083125215f);
#if defined(LODSERVE_NEON)
  // The multiply-add overwrites its addend, so a constant one costs a move. Horner would need five.
  const F32 square = r * r;
  return fma(power, fma(square, fma(square, fma(r, c5, c4), fma(r, c3, c2)), r), power);
#else
  const F32 fit = fma(r, fma(r, fma(r, fma(r, fma(r, c5, c4), c3), c2), splat(1)), splat(1));
#if defined(LODSERVE_AVX512)
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(n, splat(-127), _CMP_NLE_UQ), fit, n);
#else
  return power * fit;
#endif
#endif
}

// With no store between them, the compiler is free to interleave the vectors.
template <size_t kCount>
[[gnu::always_inline]] inline Vectors<kCount> exp_nonpositive(const Vectors<kCount>& x) {
  return each<kCount>([&](int i) { return exp_nonpositive(x[i]); });
}

}  // namespace lodserve::simd
