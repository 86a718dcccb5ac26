// Reductions. Each has a fixed order, so equal inputs give equal bits wherever they lie.
#pragma once

#include "simd/transpose.h"

namespace lodserve::simd {

constexpr auto kAdd = [](F32 a, F32 b) { return a + b; };
constexpr auto kMax = [](F32 a, F32 b) { return max(a, b); };
constexpr auto kMin = [](F32 a, F32 b) { return min(a, b); };

// Lane by lane, as a balanced tree.
template <size_t kCount, class Op>
[[gnu::always_inline]] inline F32 combine(const Vectors<kCount>& vectors, Op op) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    constexpr int kHalf = (kCount + 1) / 2;
    const auto pair = [&](auto i) {
      if constexpr (i + kHalf < kCount) return op(vectors[i], vectors[i + kHalf]);
      return vectors[i];
    };
    return combine(each<kHalf>(pair), op);
  }
}

// Gives every lane the reduction of all lanes.
template <int kDistance = kLanes / 2, class Op>
[[gnu::always_inline]] inline F32 reduce_lanes(F32 vector, Op op) {
  vector = op(vector, shuffle(vector, vector, [](int lane) { return lane ^ kDistance; }));
  if constexpr (kDistance > 1) return reduce_lanes<kDistance / 2>(vector, op);
  return vector;
}

// For a vector that holds whole groups of `period` lanes and then some spare ones: gives every
// lane the reduction of its position in each group.
template <class Op>
inline F32 reduce_groups(F32 vector, int period, Op op) {
  float lanes[2 * kLanes] = {};
  store(lanes, vector);
  for (int at = period; at + period <= kLanes; at += period) vector = op(vector, load(lanes + at));
  for (int at = 0; at < kLanes; at += period) store(lanes + at, vector);
  return load(lanes);
}

// Lane i of the result is the reduction of vectors[i]: a third of the work of one at a time.
template <size_t kCount, class Op>
[[gnu::always_inline]] inline F32 reduce_each(const Vectors<kCount>& vectors, Op op) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    constexpr int kHalf = kCount / 2;
    const auto pair = [&](int i) {
      const auto [low, high] = exchange<kHalf>(vectors[i], vectors[i + kHalf]);
      return op(low, high);
    };
    return reduce_each(each<kHalf>(pair), op);
  }
}

// Kahan's sum, whose error does not grow with the number of terms. To keep it out of inner loops,
// add up to kPlainTerms terms plainly first.
class LongSum {
 public:
  static constexpr int kPlainTerms = 16;

  void add(F32 term) {
    term -= error_;
    const F32 total = total_ + term;
    error_ = (total - total_) - term;
    total_ = total;
  }

  F32 total() const { return total_; }

 private:
  F32 total_{}, error_{};
};

}  // namespace lodserve::simd
