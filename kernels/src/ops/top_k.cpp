// top_k_v2 and sequence_top_k. An axis or a sequence has fewer than 2^31 values.

#include <cmath>
#include <vector>

#include "ops/scores/bundles.h"
#include "simd/reduce.h"
#include "simd/scan.h"

namespace lodserve {
namespace {

using namespace scores;

constexpr int32_t kAboveInfinity = 0x7f800001;

// Integers that are greater for better values. Both zeros get one key, and so do all NaNs.
I32 keys_of(F32 values, bool largest) {
  const I32 magnitude = I32(values) & INT32_MAX;
  const I32 keys = magnitude >= kAboveInfinity ? kAboveInfinity + I32{}
                   : I32(values) < 0           ? -magnitude
                                               : magnitude;
  return largest ? keys : -keys;
}

// Finds the best of a row, and keeps its scratch memory for the next.
class Selector {
 public:
  Selector(Context& context, bool largest) : context_(context), largest_(largest) {}

  // k is from 1 to `size`. Results are written `stride` apart.
  void select(float* out, int64_t* indices, int64_t stride, In<float> x, int64_t size, int64_t k) {
    const int64_t groups = divide_up(2 * k, kLanes) * kLanes;
    const bool filtered = size >= kInterleave * groups;
    if (filtered) {
      largest_ ? collect<true>(x, size, k, groups) : collect<false>(x, size, k, groups);
      rank(values_.data(), values_.size(), k);
    } else {
      rank(x, size, k);
    }
    for (int64_t i = 0; i < k; ++i) {
      const int64_t position = filtered ? positions_[order_[i]] : order_[i];
      out[i * stride] = x[position];
      indices[i * stride] = position;
    }
  }

 private:
  static constexpr int kBlockSize = kInterleave * kLanes;
  static constexpr int kMaxCounted = 24 * kLanes;
  static constexpr int kMaxSpare = 1 << 16;

  template <bool kLargest>
  static I32 beats(F32 a, F32 b) {
    return kLargest ? a > b : a < b;
  }

  // A value that at least k of the row reach, and usually few more: the k-th best of the bests of
  // `groups` disjoint groups.
  template <bool kLargest>
  float bound(In<float> x, int64_t size, int64_t k, int64_t groups) {
    values_.assign(groups, kLargest ? -INFINITY : INFINITY);
    float* const tops = values_.data();
    // A NaN may hide other values here, which only loosens the bound.
    const auto better = [](F32 a, F32 b) { return kLargest ? max(a, b) : min(a, b); };
    float* group = tops;
    for (int64_t blocks = size / kBlockSize; blocks > 0; --blocks, x += kBlockSize) {
      prefetch(x + kPrefetchDistance);
      const F32 top = combine(each([&](int i) { return load(x + i * kLanes); }), better);
      const F32 held = load(group);
      store(group, beats<kLargest>(top, held) ? top : held);
      group = group + kLanes == tops + groups ? tops : group + kLanes;
    }
    rank(tops, groups, k);
    return tops[order_[k - 1]];
  }

  // Gathers the values that are no worse than the bound, and every NaN.
  template <bool kLargest>
  void collect(In<float> x, int64_t size, int64_t k, int64_t groups) {
    const float limit = bound<kLargest>(x, size, k, groups);
    values_.clear();
    positions_.clear();
    for_each_passing(
        x, size, [limit](F32 values) { return ~beats<kLargest>(splat(limit), values); },
        [&](int64_t position) {
          positions_.push_back(position);
          values_.push_back(x[position]);
          if (std::ssize(values_) > 2 * k + kMaxSpare) keep_best(x, k);
        });
  }

  // Otherwise a row of ties would be gathered whole. Equal values stay in their order.
  [[gnu::noinline]] void keep_best(In<float> x, int64_t k) {
    context_.stop_if_cancelled();
    rank(values_.data(), values_.size(), k);
    for (int64_t i = 0; i < k; ++i) order_[i] = positions_[order_[i]];
    positions_.assign(order_.begin(), order_.begin() + k);
    values_.clear();
    for (const int32_t position : positions_) values_.push_back(x[position]);
  }

  // Starts `order_` with the positions of the k best values, best first.
  void rank(In<float> values, int64_t count, int64_t k) {
    const int64_t padded = divide_up(count, kLanes) * kLanes;
    if (std::ssize(keys_) < padded) {
      keys_.resize(padded);
      order_.resize(padded);
    }
    for (int64_t at = 0; at < count; at += kLanes) {
      const I32 keys = keys_of(load_lanes(values + at, lanes_for(count - at)), largest_);
      std::memcpy(&keys_[at], &keys, sizeof keys);
    }
    count <= kMaxCounted ? rank_by_counting(count) : rank_by_sorting(count, k);
  }

  // A key's rank is the number of better ones. That is quadratic, but has no branch to mispredict.
  void rank_by_counting(int count) {
    for (int at = 0; at < count; at += kLanes) {
      I32 keys, ranks{};
      std::memcpy(&keys, &keys_[at], sizeof keys);
      const int end = std::min(count, at + kLanes);
      // A comparison that holds is -1. An equal key is better if it comes earlier.
      for (int other = 0; other < at; ++other) ranks -= keys_[other] >= keys;
      for (int other = at; other < end; ++other) {
        ranks -= keys_[other] > keys + (other - at < lane_indices());
      }
      for (int other = end; other < count; ++other) ranks -= keys_[other] > keys;
      for (int i = at; i < end; ++i) order_[ranks[i - at]] = i;
    }
  }

  void rank_by_sorting(int64_t count, int64_t k) {
    pairs_.resize(count);
    for (int64_t i = 0; i < count; ++i) pairs_[i] = int64_t{-keys_[i]} << 32 | i;
    uint32_t comparisons = 0;
    const auto better = [&](int64_t a, int64_t b) {
      if (++comparisons % (1 << 20) == 0) context_.stop_if_cancelled();
      return a < b;
    };
    std::nth_element(pairs_.begin(), pairs_.begin() + k, pairs_.end(), better);
    std::sort(pairs_.begin(), pairs_.begin() + k, better);
    for (int64_t i = 0; i < k; ++i) order_[i] = static_cast<int32_t>(pairs_[i]);
  }

  Context& context_;
  bool largest_;
  std::vector<float> values_;
  std::vector<int32_t> positions_, keys_, order_;
  std::vector<int64_t> pairs_;
};

constexpr int kMaxBundledK = 8;
constexpr int kMaxBundledSize = 1 << 18;  // A bundle cannot be cancelled.

// Each slice's best keys, and where they are.
struct Places {
  IntBlock keys[kMaxBundledK], positions[kMaxBundledK];
};

// An insertion sort in each lane, which drops whatever falls below place k.
template <class Int>
[[gnu::flatten]] void bundle_top_k(Places& places, const Bundle& bundle, int32_t size, Int k,
                                   bool largest) {
  IntBlock best[kMaxBundledK], positions[kMaxBundledK];
  for (int place = 0; place < k; ++place) {
    best[place].fill(INT32_MIN + I32{});
    positions[place] = {};
  }
  // Backwards with >=, so that of equal keys the earlier ends up in front.
  bundle.read_backwards(size, [&](const Block& values, I32 position) {
    IntBlock keys, from;
    unrolled<kInterleave>([&](int i) {
      keys[i] = keys_of(values[i], largest);
      from[i] = position;
    });
    for (int place = 0; place < k; ++place) {
      unrolled<kInterleave>([&](int i) {
        const I32 held = best[place][i], held_from = positions[place][i], wins = keys[i] >= held;
        best[place][i] = wins ? keys[i] : held;
        positions[place][i] = wins ? from[i] : held_from;
        keys[i] = wins ? held : keys[i];
        from[i] = wins ? held_from : from[i];
      });
    }
  });
  for (int place = 0; place < k; ++place) {
    unrolled<kInterleave>([&](int i) {
      places.keys[place][i] = best[place][i];
      places.positions[place][i] = positions[place][i];
    });
  }
}

// Writes a whole vector of results, unless a key does not tell its value: a zero's or a NaN's.
bool store_from_keys(float* out, int64_t* indices, I32 keys, I32 positions, bool largest) {
  const I32 magnitude = keys < 0 ? -keys : keys;
  if (bits((magnitude == 0) | (magnitude == kAboveInfinity))) return false;
  store(out, F32(magnitude | ((largest ? keys : -keys) & INT32_MIN)));
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = positions[lane];
  return true;
}

void top_k_v2(Context& context, float* out, int64_t* indices, In<float> x, int64_t outer,
              int64_t size, int64_t inner, int64_t k, bool largest) {
  if (outer == 0 || inner == 0) return;
  if (k <= kMaxBundledK && size <= kMaxBundledSize && !has_long_rows(size, inner)) {
    // From one lane to the next is a row, or else a column.
    const int64_t x_step = inner == 1 ? size : 1, out_step = inner == 1 ? k : 1;
    return for_each_bundle(context, x, outer, size, inner, [&](const Bundle& bundle) {
      Places places;
      // With a constant k, the places stay in registers.
      if (k == 1) {
        bundle_top_k(places, bundle, size, std::integral_constant<int, 1>{}, largest);
      } else if (k == 2) {
        bundle_top_k(places, bundle, size, std::integral_constant<int, 2>{}, largest);
      } else {
        bundle_top_k(places, bundle, size, k, largest);
      }
      for (int i = 0; i < kInterleave; ++i) {
        const auto [plane, column, count] = bundle.runs[i];
        const In<float> slices = x + plane * size * inner + column;
        for (int place = 0; place < k; ++place) {
          const int64_t to = (plane * k + place) * inner + column;
          const I32& positions = places.positions[place][i];
          if (out_step == 1 && count == kLanes &&
              store_from_keys(out + to, indices + to, places.keys[place][i], positions, largest)) {
            continue;
          }
          for (int lane = 0; lane < count; ++lane) {
            const int64_t position = indices[to + lane * out_step] = positions[lane];
            out[to + lane * out_step] = slices[lane * x_step + position * inner];
          }
        }
      }
    });
  }
  parallel_for(context, outer * inner, size, [&](int64_t begin, int64_t end) {
    Selector selector(context, largest);
    std::vector<float> copy(inner == 1 ? 0 : size);
    for (int64_t slice = begin; slice < end; ++slice) {
      const int64_t plane = slice / inner, column = slice % inner, to = plane * k * inner + column;
      const In<float> from = x + plane * size * inner + column;
      for (int64_t i = 0; i < std::ssize(copy); ++i) copy[i] = from[i * inner];
      selector.select(out + to, indices + to, inner, inner == 1 ? from : copy.data(), size, k);
    }
  });
}

LODSERVE_KERNEL(top_k_v2);

void sequence_top_k(Context& context, float* out, int64_t* indices, In<float> x,
                    In<int64_t> offsets, In<int64_t> kept_offsets, int64_t count, bool largest) {
  if (offsets[count] == 0) return;
  parallel_for(context, count, offsets[count] / count, [&](int64_t begin, int64_t end) {
    Selector selector(context, largest);
    for (int64_t i = begin; i < end; ++i) {
      const int64_t start = offsets[i], to = kept_offsets[i], k = kept_offsets[i + 1] - to;
      if (k > 0) selector.select(out + to, indices + to, 1, x + start, offsets[i + 1] - start, k);
    }
  });
}

LODSERVE_KERNEL(sequence_top_k);

}  // namespace
}  // namespace lodserve
