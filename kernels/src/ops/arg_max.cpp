// arg_max, and greedy CTC decoding on top of it. An axis has fewer than 2^31 values.

#include <cmath>
#include <numeric>
#include <vector>

#include "ops/scores/bundles.h"
#include "simd/exp.h"
#include "simd/reduce.h"

namespace lodserve {
namespace {

using namespace scores;

constexpr int kBlockSize = kInterleave * kLanes;

// Each lane notes only the chunk in which it met its maximum, and one chunk is searched again.
int64_t row_arg_max(In<float> x, int64_t size) {
  constexpr int kChunkSize = 4 * kBlockSize;
  F32 best = splat(-INFINITY);
  I32 best_chunk{};
  Block tops = splat_block(-INFINITY);
  for (int64_t chunk = 0; chunk < size; chunk += kChunkSize) {
    const int64_t end = std::min(size, chunk + kChunkSize);
    int64_t at = chunk;
    for (; at + kBlockSize <= end; at += kBlockSize) {
      prefetch(x + at + kPrefetchDistance);
      tops = each([&](int i) { return kLarger(load(x + at + i * kLanes), tops[i]); });
    }
    for (; at < end; at += kLanes) {
      tops[0] = kLarger(load(x + std::min(at, size - kLanes)), tops[0]);
    }
    const F32 top = combine(tops, kMax);
    best_chunk = top > best ? int32_t(chunk) + I32{} : best_chunk;
    best = top;
  }

  const F32 top = reduce_lanes(best, kMax);
  const auto earlier = [](F32 a, F32 b) { return I32(a) < I32(b) ? a : b; };
  const I32 first_chunk =
      I32(reduce_lanes(F32(best == top ? best_chunk : INT32_MAX + I32{}), earlier));
  for (int64_t next = first_chunk[0]; next < size; next += kLanes) {
    const int64_t at = std::min(next, size - kLanes);
    if (const uint32_t found = bits(load(x + at) == top)) return at + std::countr_zero(found);
  }
  return 0;
}

// Going backwards with >=, the first maximum wins even if it is -inf, and NaN never does.
[[gnu::flatten, gnu::always_inline]] inline IntBlock bundle_arg_max(const Bundle& bundle,
                                                                    int32_t size) {
  Block best = splat_block(-INFINITY);
  IntBlock positions{};
  bundle.read_backwards(size, [&](const Block& values, I32 position) {
    unrolled<kInterleave>([&](int i) {
      const I32 wins = values[i] >= best[i];
      best[i] = wins ? values[i] : best[i];
      positions[i] = wins ? position : positions[i];
    });
  });
  return positions;
}

template <class Index>
void find_maxima(Context& context, Index* out, In<float> x, int64_t outer, int64_t size,
                 int64_t inner) {
  if (outer == 0 || inner == 0) return;
  if (has_long_rows(size, inner)) {
    return parallel_for(context, outer, size, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) out[row] = row_arg_max(x + row * size, size);
    });
  }
  for_each_bundle(context, x, outer, size, inner, [&](const Bundle& bundle) {
    const IntBlock positions = bundle_arg_max(bundle, size);
    const auto place = [&](Run run) { return out + run.plane * inner + run.column; };
    const auto store_whole = [](Index* to, I32 lanes) {
      for (int lane = 0; lane < kLanes; ++lane) to[lane] = lanes[lane];
    };
    if (bundle.contiguous) {
      Index* to = place(bundle.runs[0]);
      return unrolled<kInterleave>([&](int i) { store_whole(to + i * kLanes, positions[i]); });
    }
    unrolled<kInterleave>([&](int i) {
      const Run run = bundle.runs[i];
      Index* to = place(run);
      if (run.count == kLanes) return store_whole(to, positions[i]);
      const I32 lanes = positions[i];
      for (int lane = 0; lane < run.count; ++lane) to[lane] = lanes[lane];
    });
  });
}

constexpr auto arg_max_int32 = find_maxima<int32_t>;
constexpr auto arg_max_int64 = find_maxima<int64_t>;
LODSERVE_KERNEL(arg_max_int32);
LODSERVE_KERNEL(arg_max_int64);

// What softmax gives the largest of the logits, `top`.
[[gnu::flatten]] float top_probability(In<float> x, int64_t size, float top) {
  LongSum sum;
  const int64_t whole = size / kBlockSize * kBlockSize;
  for (int64_t at = 0; at < whole;) {
    F32 part{};
    for (const int64_t end = std::min(whole, at + LongSum::kPlainTerms * kBlockSize); at < end;
         at += kBlockSize) {
      prefetch(x + at + kPrefetchDistance);
      const Block shifted = each([&](int i) { return load(x + at + i * kLanes) - top; });
      part += combine(exp_nonpositive(shifted), kAdd);
    }
    sum.add(part);
  }
  for (int64_t at = whole; at < size; at += kLanes) {
    sum.add(
        exp_nonpositive(load_first(x + at, std::min<int64_t>(kLanes, size - at), -INFINITY) - top));
  }
  return 1 / reduce_lanes(sum.total(), kAdd)[0];
}

// The `count` sequences lie at `offsets`, or else `steps` rows apart, and are cut to `lengths` if
// given. `tokens` and `probabilities` have room for every step within a sequence.
void ctc_greedy_decode(Context& context, int64_t* tokens, float* probabilities, float* confidence,
                       int64_t* kept_offsets, In<float> x, In<int64_t> offsets, In<int64_t> lengths,
                       int64_t count, int64_t steps, int64_t classes, int64_t blank,
                       bool from_logits) {
  const auto start = [&](int64_t i) { return offsets ? offsets[i] : i * steps; };
  if (!lengths) find_maxima(context, tokens, x, start(count), classes, 1);

  std::vector<int64_t> kept_rows;
  kept_offsets[0] = 0;
  int64_t* best = tokens;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = start(i), length = lengths ? lengths[i] : start(i + 1) - first;
    if (lengths || i % 1024 == 0) context.stop_if_cancelled();
    if (lengths) find_maxima(context, best, x + first * classes, length, classes, 1);
    for (int64_t step = 0, previous = blank; step < length; ++step) {
      const int64_t token = *best++;
      if (token != std::exchange(previous, token) && token != blank) {
        tokens[kept_rows.size()] = token;
        kept_rows.push_back(first + step);
      }
    }
    kept_offsets[i + 1] = kept_rows.size();
  }

  parallel_for(context, kept_rows.size(), from_logits ? classes : 1,
               [&](int64_t begin, int64_t end) {
                 for (int64_t i = begin; i < end; ++i) {
                   const In<float> row = x + kept_rows[i] * classes;
                   const float top = row[tokens[i]];
                   probabilities[i] = from_logits ? top_probability(row, classes, top) : top;
                 }
               });

  for (int64_t i = 0; i < count; ++i) {
    const int64_t begin = kept_offsets[i], end = kept_offsets[i + 1];
    confidence[i] = std::accumulate(probabilities + begin, probabilities + end, 0.0) /
                    std::max<int64_t>(1, end - begin);
  }
}

LODSERVE_KERNEL(ctc_greedy_decode);

}  // namespace
}  // namespace lodserve
