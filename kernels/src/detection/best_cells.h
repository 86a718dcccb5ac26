// For heads in which each cell competes with its best class alone.
#pragma once

#include <limits>
#include <vector>

#include "detection/candidate.h"
#include "simd/scan.h"

namespace lodserve::detection {

// The cells whose best score is above `threshold`. `scores` is [classes, cells].
inline std::vector<Candidate> best_cells(In<float> scores, int64_t classes, int64_t cells,
                                         float threshold) {
  // Long runs of each plane suit the prefetcher, and the best of a run still fits in L1.
  constexpr int64_t kRun = 2048;
  constexpr float kNone = -std::numeric_limits<float>::infinity();
  std::vector<Candidate> found;
  float maxima[kRun];
  for (int64_t first = 0; first < cells; first += kRun) {
    const int count = std::min(kRun, cells - first);
    In<float> best = scores + first;
    if (classes > 1) {
      std::fill_n(maxima, kRun, kNone);
      for (int64_t label = 0; label < classes; ++label) {
        const In<float> plane = scores + (label * cells + first);
        const auto raise = [&](int at, simd::F32 score) {
          const simd::F32 most = simd::load(maxima + at);
          simd::store(maxima + at, score > most ? score : most);
        };
        int at = 0;
        for (; at + simd::kLanes <= count; at += simd::kLanes) raise(at, simd::load(plane + at));
        if (at < count) raise(at, simd::load_first(plane + at, count - at, kNone));
      }
      best = maxima;
    }
    simd::for_each_passing(
        best, count, [threshold](simd::F32 score) { return score > threshold; },
        [&](int64_t at) { found.emplace_back(best[at], first + at); });
  }
  return found;
}

// The first class that gives one of those cells its score.
inline int64_t class_of(Candidate cell, In<float> scores, int64_t classes, int64_t cells) {
  int64_t label = 0;
  while (label + 1 < classes && scores[label * cells + cell.position()] != cell.score()) ++label;
  return label;
}

}  // namespace lodserve::detection
