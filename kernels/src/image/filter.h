// Which source pixels make each resized one along an axis, and with what weights.
#pragma once

#include <cmath>
#include <vector>

#include "kernel.h"
#include "simd/vector.h"

namespace lodserve::image {

// In the order of SAMPLINGS in _pixels.py.
enum class Sampling { kBilinear, kAntialias, kBicubic };

// `count` resized pixels from `first` on, each `step` source pixels long.
struct Axis {
  double step;
  int64_t first, count;
};

class Filter {
 public:
  // The loops take two vectors at a time, which NEON loads and stores in pairs.
  static constexpr int kStep = 2 * simd::kLanes;

  // The source has `size` pixels, which lie `pitch` apart in the unit of `starts`.
  Filter(Sampling sampling, const Axis& axis, int64_t size, int64_t pitch)
      : count(axis.count), padded(divide_up(count, kStep) * kStep), starts(padded) {
    const double spread = sampling == Sampling::kBilinear ? 1 : std::max(1.0, axis.step);
    if (sampling == Sampling::kBicubic) {
      fill(axis, size, pitch, spread, 2, [](double x) {
        return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2;
      });
    } else {
      fill(axis, size, pitch, spread, 1, [](double x) { return 1 - x; });
    }
  }

  int64_t count;
  int64_t padded;  // To whole steps.
  int64_t taps;    // Even. Those beyond the source weigh 0.
  std::vector<int32_t> starts;
  std::vector<float> weights;  // [taps, padded]

 private:
  // Scaling what is left of the curve at an edge to a sum of 1 is Pillow's rule. With two taps it
  // is also OpenCV's, which repeats the edge.
  template <class Curve>
  void fill(const Axis& axis, int64_t size, int64_t pitch, double spread, int radius, Curve curve) {
    const double reach = radius * spread, narrow = 1 / spread;
    taps = divide_up(std::min(size, static_cast<int64_t>(std::ceil(2 * reach))), 2) * 2;
    weights.resize(taps * padded);
    for (int64_t i = 0; i < count; ++i) {
      const double centre = (axis.first + i + 0.5) * axis.step;
      const int64_t begin = std::max<int64_t>(0, centre - reach + 0.5);
      const int64_t used = std::min(taps, std::min<int64_t>(size, centre + reach + 0.5) - begin);
      const auto weight = [&](int64_t tap) {
        return curve(std::abs(begin + tap + 0.5 - centre) * narrow);
      };
      double sum = 0;
      for (int64_t tap = 0; tap < used; ++tap) sum += weight(tap);
      const double share = 1 / sum;
      for (int64_t tap = 0; tap < used; ++tap) weights[tap * padded + i] = weight(tap) * share;
      starts[i] = begin * pitch;
    }
  }
};

}  // namespace lodserve::image
