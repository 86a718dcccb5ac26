#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "simd/sort.h"
#include "work.h"

namespace lodserve::detection {

// The work of visiting a candidate, or of starting on an image, where a pair of boxes is one step.
// It is generous, so that the limit on work also bounds the memory that visited boxes take.
constexpr int64_t kStepsPerVisit = 1024;

// A score other than NaN and its position, `class * boxes + box`, packed into one integer. The
// lesser of two candidates is the better one: by higher score, then by lower position.
// A position has 31 bits, so the integer also has the bits of a positive, normal double.
class Candidate {
 public:
  Candidate() = default;
  // Adding zero turns -0 into 0, with which it must tie.
  Candidate(float score, uint32_t position)
      : key_(uint64_t{flip(std::bit_cast<uint32_t>(score + 0.0f))} << 31 | position) {}

  float score() const { return std::bit_cast<float>(flip(key_ >> 31)); }
  uint32_t position() const { return key_ & INT32_MAX; }
  bool operator<(Candidate other) const { return key_ < other.key_; }

  // Best first. Neither sort branches on a comparison of scores, which cannot be predicted.
  static void sort(std::vector<Candidate>& candidates, WorkMeter& meter) {
    if (candidates.size() <= simd::kMaxNetworkKeys) {
      meter.count(8 * candidates.size());
      return simd::sort_keys(candidates.data(), candidates.size());
    }
    uint64_t varying = 0;
    for (Candidate candidate : candidates) varying |= candidate.key_ ^ candidates[0].key_;
    const bool by_position = std::ranges::is_sorted(candidates, {}, &Candidate::position);
    std::vector<Candidate> sorted(candidates.size());
    for (int shift = by_position ? 31 : 0; shift < 63; shift += 8) {
      if (uint8_t(varying >> shift) == 0) continue;
      meter.count(2 * candidates.size());
      std::array<uint32_t, 256> starts{};
      for (Candidate candidate : candidates) ++starts[uint8_t(candidate.key_ >> shift)];
      for (uint32_t total = 0; uint32_t& start : starts) total += std::exchange(start, total);
      for (Candidate candidate : candidates) {
        sorted[starts[uint8_t(candidate.key_ >> shift)]++] = candidate;
      }
      candidates.swap(sorted);
    }
  }

 private:
  // Makes a float's bits rise as its value falls. It is its own inverse.
  static uint32_t flip(uint32_t bits) { return bits >> 31 ? bits : bits ^ 0x7fffffff; }

  uint64_t key_;
};

}  // namespace lodserve::detection
