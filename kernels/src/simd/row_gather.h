#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "simd/vector.h"

namespace lodserve::simd {

// Picks the same places out of many rows, a vector at a time. Where a vector's places lie close
// together, that takes two loads and one shuffle. Word is an unsigned integer.
template <class Word = uint32_t, int kCount = kLanes>
class RowGather {
 public:
  typedef Word Words __attribute__((vector_size(sizeof(Word) * kCount)));

  // Each place is below `row_size`. The last vector is filled up with the last place.
  RowGather(std::vector<int32_t> places, int64_t row_size) : places_(std::move(places)) {
    while (places_.size() % kCount != 0) places_.push_back(places_.back());
    windows_.resize(places_.size() / kCount);
    for (const int32_t* group = places_.data(); Window& window : windows_) {
      const auto [low, high] = std::minmax_element(group, group + kCount);
      const int64_t start = std::min<int64_t>(*low, row_size - 2 * kCount);
      window.start = *high - start < 2 * kCount ? start : -1;
      for (int lane = 0; lane < kCount; ++lane) window.lanes[lane] = *group++ - start;
    }
  }

  [[gnu::always_inline]] Words operator()(const void* row, int64_t vector) const {
    const auto words = In<Word>::at(row);
#if !defined(__clang__) && !defined(LODSERVE_PORTABLE)
    if (const Window& window = windows_[vector]; window.start >= 0) {
      Words low, high;
      std::memcpy(&low, (words + window.start).address(), sizeof low);
      std::memcpy(&high, (words + window.start + kCount).address(), sizeof high);
      return __builtin_shuffle(low, high, window.lanes);
    }
#endif
    const int32_t* group = places_.data() + vector * kCount;
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
      return Words{words[group[kLane]]...};
    }(std::make_integer_sequence<int, kCount>{});
  }

 private:
  struct Window {
    Words lanes;
    int64_t start;  // Negative if no two vectors of the row hold all the places.
  };

  std::vector<int32_t> places_;
  std::vector<Window> windows_;
};

}  // namespace lodserve::simd
