#include <cmath>

#include "ops/scores/bundles.h"
#include "simd/reduce.h"

namespace lodserve {
namespace {

using namespace scores;

constexpr int64_t kMaxUncancelled = 1 << 16;

// 1 / max(norm, epsilon), or 0 where float32 cannot be trusted: squares may have overflowed,
// underflowed or been NaN.
F32 scales_of(F32 squares, float epsilon) {
  F32 norms{};
  for (int lane = 0; lane < kLanes; ++lane) norms[lane] = std::sqrt(squares[lane]);
  norms = norms < epsilon ? splat(epsilon) : norms;
  return (norms > 1e-14f) & (norms < 1e30f) ? 1 / norms : F32{};
}

// For those rare slices: a double holds the square of any float.
void normalize_in_double(float* out, In<float> x, int64_t size, int64_t stride, double epsilon) {
  double squares = 0;
  for (int64_t at = 0; at < size * stride; at += stride) squares += double{x[at]} * x[at];
  const double scale = squares == 0 ? 1 : 1 / std::max(std::sqrt(squares), epsilon);
  for (int64_t at = 0; at < size * stride; at += stride) out[at] = x[at] * scale;
}

// The sums of the squares of `read(0)` to `read(count - 1)`.
template <class Read>
[[gnu::flatten]] Block sum_squares(int64_t count, const Read& read) {
  std::array<LongSum, kInterleave> sums;
  for (int64_t at = 0; at < count;) {
    Block parts{};
    for (const int64_t end = std::min(count, at + LongSum::kPlainTerms); at < end; ++at) {
      const Block values = read(at);
      parts = each([&](int i) { return fma(values[i], values[i], parts[i]); });
    }
    unrolled<kInterleave>([&](int i) { sums[i].add(parts[i]); });
  }
  return each([&](int i) { return sums[i].total(); });
}

void scale_row(float* out, In<float> x, int64_t size, float scale, double epsilon) {
  if (scale == 0) return normalize_in_double(out, x, size, 1, epsilon);
  if (size < kLanes) return store_first(out, size, load_first(x, size, 0) * scale);
  for (int64_t at = 0; at < size - kLanes; at += kLanes) store(out + at, load(x + at) * scale);
  store(out + size - kLanes, load(x + (size - kLanes)) * scale);
}

void scale_block(float* out, In<float> x, int64_t size, int64_t stride, Block scales) {
  for (int64_t at = 0; at < size * stride; at += stride) {
    prefetch<kInterleave * kLanes, kL2>(In<float>(out) + at + 128);
    const Block scaled = each([&](int i) { return load(x + at + i * kLanes) * scales[i]; });
    unrolled<kInterleave>([&](int i) { store(out + at + i * kLanes, scaled[i]); });
  }
}

void long_row(float* out, In<float> x, int64_t size, double epsilon) {
  constexpr int kBlockSize = kInterleave * kLanes;
  const auto read = [&](int64_t block) {
    const int64_t at = block * kBlockSize;
    prefetch(x + at + kPrefetchDistance);
    prefetch(In<float>(out) + at + kPrefetchDistance);
    return each([&](int i) { return load(x + at + i * kLanes); });
  };
  F32 squares = combine(sum_squares(size / kBlockSize, read), kAdd);
  for (int64_t at = size / kBlockSize * kBlockSize; at < size; at += kLanes) {
    const F32 values = load_first(x + at, std::min<int64_t>(kLanes, size - at), 0);
    squares = fma(values, values, squares);
  }
  scale_row(out, x, size, scales_of(reduce_lanes(squares, kAdd), epsilon)[0], epsilon);
}

void l2_normalize(Context& context, float* out, In<float> x, int64_t outer, int64_t size,
                  int64_t inner, double epsilon) {
  if (outer == 0 || size == 0 || inner == 0) return;
  if (has_long_rows(size, inner)) {
    return parallel_for(context, outer, size, [&](int64_t begin, int64_t end) {
      for (int64_t at = begin * size; at < end * size; at += size)
        long_row(out + at, x + at, size, epsilon);
    });
  }
  for_each_bundle(context, x, outer, size, inner, [&](const Bundle& bundle) {
    const Block squares =
        sum_squares(size, [&](int64_t position) { return bundle.read(position); });
    const Block all_scales = each([&](int i) { return scales_of(squares[i], epsilon); });
    // One walk down the rows writes whole cache lines, where a walk for each run would share them.
    const bool is_one_walk = bundle.contiguous && size <= kMaxUncancelled;
    if (is_one_walk) {
      const int64_t start = bundle.runs[0].plane * size * inner + bundle.runs[0].column;
      scale_block(out + start, x + start, size, inner, all_scales);
    }
    for (int i = 0; i < kInterleave; ++i) {
      const auto [plane, column, count] = bundle.runs[i];
      // A bundle is filled up with copies of its last run.
      if (i > 0 && plane == bundle.runs[i - 1].plane && column == bundle.runs[i - 1].column) break;
      if (size > kMaxUncancelled) context.stop_if_cancelled();
      const F32 scales = all_scales[i];
      const int64_t start = plane * size * inner + column;
      if (inner == 1) {
        for (int64_t lane = 0, at = start; lane < count; ++lane, at += size) {
          scale_row(out + at, x + at, size, scales[lane], epsilon);
        }
        continue;
      }
      for (int64_t at = start; !is_one_walk && at < start + size * inner; at += inner) {
        prefetch<kLanes, kL2>(In<float>(out) + at + 128);
        count == kLanes ? store(out + at, load(x + at) * scales)
                        : store_first(out + at, count, load_first(x + at, count, 0) * scales);
      }
      for (uint32_t rare = bits((scales == 0) & (lane_indices() < count)); rare; rare &= rare - 1) {
        const int64_t at = start + std::countr_zero(rare);
        normalize_in_double(out + at, x + at, size, inner, epsilon);
      }
    }
  });
}

LODSERVE_KERNEL(l2_normalize);

}  // namespace
}  // namespace lodserve
