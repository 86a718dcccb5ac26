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
  using namespace simd;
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
      // Several planes at a time share the load and the store of the maxima.
      for (int64_t label = 0; label < classes; label += kInterleave) {
        In<float> planes[kInterleave];
        unrolled<kInterleave>([&](int i) {
          planes[i] = scores + (std::min(label + i, classes - 1) * cells + first);
        });
        const auto raise = [&](int64_t at, const auto& read) {
          F32 most = load(maxima + at);
          unrolled<kInterleave>([&](int i) {
            const F32 score = read(planes[i] + at);
            most = score > most ? score : most;
          });
          return most;
        };
        const auto whole = [](In<float> from) { return load(from); };
        int64_t at = 0;
        for (; at + kInterleave * kLanes <= count; at += kInterleave * kLanes) {
          const Block most = each([&](int i) { return raise(at + i * kLanes, whole); });
          unrolled<kInterleave>([&](int i) { store(maxima + at + i * kLanes, most[i]); });
        }
        for (; at < count; at += kLanes) {
          const auto part = [&](In<float> from) { return load_lanes(from, lanes_for(count - at)); };
          store(maxima + at, raise(at, part));
        }
      }
      best = maxima;
    }
    for_each_passing(
        best, count, [threshold](F32 score) { return score > threshold; },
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
