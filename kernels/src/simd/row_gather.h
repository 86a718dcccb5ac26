#pragma once

#include <algorithm>
#include <bit>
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
    starts_.resize(places_.size() / kCount);
    int32_t span = 0;
    for (const int32_t* group = places_.data(); int32_t& start : starts_) {
      int32_t low = *group, high = *group;
      for (int lane = 0; lane < kCount; ++lane, ++group) {
        low = std::min(low, *group);
        high = std::max(high, *group);
      }
      start = low;
      span = std::max(span, high - low);
    }
    const int64_t window = std::bit_ceil(uint32_t(span / kCount + 1));
    if (window > kMaxWindow || window * kCount > row_size) return;
    window_ = window;
    lanes_.resize(starts_.size());
    for (size_t i = 0; i < starts_.size(); ++i) {
      const int32_t start = starts_[i] = std::min<int64_t>(starts_[i], row_size - window * kCount);
      for (int lane = 0; lane < kCount; ++lane)
        lanes_[i].of[lane] = places_[i * kCount + lane] - start;
    }
    places_ = {};
  }

  // Calls `body(pick)`, where `pick(row, index)` gives that vector of the row's places.
  template <class Body>
  [[gnu::always_inline]] void with_picker(const Body& body) const {
    if constexpr (kMaxWindow > 0) {
      if (window_ == 1) return body(picker<1>());
      if (window_ == 2) return body(picker<2>());
    }
    if constexpr (kMaxWindow == 4) {
      if (window_ == 4) return body(picker<4>());
    }
    body([places = places_.data()](const void* row, int64_t index) {
      return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
        return Words{In<Word>::at(row)[places[index * kCount + kLane]]...};
      }(std::make_integer_sequence<int, kCount>{});
    });
  }

 private:
  // In vectors. Four pay only if there are many lanes.
#if defined(__clang__) || defined(LODSERVE_PORTABLE)
  static constexpr int kMaxWindow = 0;
#else
  static constexpr int kMaxWindow = kCount >= 8 ? 4 : 2;
#endif

  // A vector's places, counted from its window's start.
  struct Lanes {
    Words of;
  };

  // It holds copies of the pointers, which a store of the results cannot alias.
  template <int kWindow>
  auto picker() const {
    return [starts = starts_.data(), all = lanes_.data()](const void* row, int64_t index) {
      const auto part = [&](int i) {
        Words loaded;
        std::memcpy(&loaded, (In<Word>::at(row) + starts[index] + i * kCount).address(),
                    sizeof loaded);
        return loaded;
      };
      const Words lanes = all[index].of;
#if !defined(__clang__)
      if (kWindow == 1) return __builtin_shuffle(part(0), lanes);
      const Words first = __builtin_shuffle(part(0), part(1), lanes);
      if (kWindow == 2) return first;
      return lanes < 2 * kCount ? first : __builtin_shuffle(part(2), part(3), lanes);
#endif
    };
  }

  int window_ = 0;  // The vectors of a row that hold any vector's places, or 0 if too many.
  std::vector<int32_t> places_, starts_;
  std::vector<Lanes> lanes_;
};

}  // namespace lodserve::simd
