#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "simd/vector.h"

namespace lodserve::simd {

// Picks the same places out of many rows, a vector at a time. Where a vector's places lie close
// together, that takes a few loads and shuffles. Word is an unsigned integer.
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
      window.wide = kCount >= 8 && *high - *low >= 2 * kCount;
      const int size = (window.wide ? 4 : 2) * kCount;
      const int64_t start = std::min<int64_t>(*low, row_size - size);
      window.start = *high - start < size ? start : -1;
      for (int lane = 0; lane < kCount; ++lane) window.lanes[lane] = *group++ - start;
    }
  }

  [[gnu::always_inline]] Words operator()(const void* row, int64_t vector) const {
    const auto words = In<Word>::at(row);
#if !defined(__clang__) && !defined(LODSERVE_PORTABLE)
    if (const Window& window = windows_[vector]; window.start >= 0) {
      const auto part = [&](int index) {
        Words loaded;
        std::memcpy(&loaded, (words + window.start + index * kCount).address(), sizeof loaded);
        return loaded;
      };
      const Words first = __builtin_shuffle(part(0), part(1), window.lanes);
      if (kCount < 8 || !window.wide) return first;
      return window.lanes < 2 * kCount ? first : __builtin_shuffle(part(2), part(3), window.lanes);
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
    int64_t start;  // Negative if no window of the row holds all the places.
    bool wide;      // Four vectors long rather than two, which pays only if there are many lanes.
  };

  std::vector<int32_t> places_;
  std::vector<Window> windows_;
};

}  // namespace lodserve::simd
