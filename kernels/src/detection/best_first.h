#pragma once

#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "detection/candidate.h"
#include "simd/scan.h"

namespace lodserve::detection {

// One image's scores, [classes, boxes]: at least one, and fewer than 2^31.
struct Scores {
  In<float> values;
  uint32_t classes, boxes;
};

// Hands out an image's candidates, best first across all classes.
//
// Callers tend to stop early, so it collects and sorts only a band of scores at a time. A sample
// of the scores tells where to end each band; a misleading one costs time, and nothing else.
class BestFirst {
 public:
  // Candidates score above `threshold`. Each class but `background` has at most `per_class`.
  BestFirst(WorkMeter& meter, Scores scores, float threshold, int64_t background,
            uint32_t per_class)
      : meter_(meter), scores_(scores), threshold_(threshold), room_(scores.classes, per_class) {
    if (background >= 0 && background < scores.classes) room_[background] = 0;
    meter_.count(kStepsPerVisit);
    take_sample();
  }

  // Candidates that score below `needed` may be left out, in this call and in later ones.
  std::optional<Candidate> next(float needed) {
    do {
      while (taken_ < band_.size()) {
        const Candidate candidate = band_[taken_++];
        uint32_t& room = room_[candidate.position() / scores_.boxes];
        if (room == 0) continue;
        --room;
        return candidate;
      }
    } while (next_band(needed));
    return std::nullopt;
  }

 private:
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();
  static constexpr uint32_t kSampleSize = 512;
  static constexpr uint32_t kFirstBandSize = 512;
  static constexpr uint32_t kBandGrowth = 3;

  void take_sample() {
    const uint32_t count = scores_.classes * scores_.boxes;
    if (count <= kFirstBandSize) return;
    const uint32_t stride = std::max(32u, count / kSampleSize);
    sample_.reserve(count / stride);
    for (uint32_t step = 0; step < count / stride; ++step) {
      // The jitter keeps the stride from falling in step with a detector's grid.
      const uint32_t position = step * stride + (uint64_t{step * 0x9e3779b9u} * stride >> 32);
      const float score = scores_.values[position];
      if (score > threshold_ && room_[position / scores_.boxes] > 0) {
        sample_.emplace_back(score, position);
      }
    }
    Candidate::sort(sample_, meter_);
    sample_rank_ = std::max(2u, kFirstBandSize / stride);
  }

  bool next_band(float needed) {
    threshold_ = std::max(threshold_, std::nextafter(needed, -kInfinity));
    if (ceiling_ <= threshold_) return false;
    float floor = threshold_;
    if (sample_rank_ < sample_.size()) floor = std::max(floor, sample_[sample_rank_].score());
    sample_rank_ *= kBandGrowth;

    band_.clear();
    band_.reserve(2 * kFirstBandSize);
    taken_ = 0;
    for (uint32_t label = 0; label < scores_.classes && floor < ceiling_; ++label) {
      if (room_[label] == 0) continue;
      const size_t before = band_.size();
      collect(label * scores_.boxes, floor, ceiling_);
      meter_.count(8 * (band_.size() - before));
    }
    Candidate::sort(band_, meter_);
    ceiling_ = floor;
    return true;
  }

  // Adds the scores in (floor, ceiling] of the class that starts at position `at`.
  void collect(uint32_t at, float floor, float ceiling) {
    const In<float> values = scores_.values + at;
    // Few scores are above the ceiling, so the scan does without that test.
    simd::for_each_passing(
        values, scores_.boxes, [floor](simd::F32 scores) { return scores > floor; },
        [&](int64_t box) {
          if (values[box] <= ceiling) band_.emplace_back(values[box], at + box);
        });
  }

  WorkMeter& meter_;
  Scores scores_;
  float threshold_;
  float ceiling_ = kInfinity;   // Every score above it has been collected.
  std::vector<uint32_t> room_;  // How many more candidates each class may have.
  std::vector<Candidate> sample_, band_;
  size_t sample_rank_ = 0, taken_ = 0;
};

}  // namespace lodserve::detection
