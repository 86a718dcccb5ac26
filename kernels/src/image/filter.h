// Which source pixels make each resized one along an axis, and with what weights.
#pragma once

#include <cmath>
#include <vector>

#include "kernel.h"
#include "simd/math.h"
#include "simd/reduce.h"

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
      fill(axis, size, pitch, spread, 2, [](simd::F32 x) {
        return x < 1 ? (1.5f * x - 2.5f) * x * x + 1 : (1 - 0.5f * x) * (x - 2) * (x - 1);
      });
    } else {
      fill(axis, size, pitch, spread, 1, [](simd::F32 x) { return 1 - x; });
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
    using namespace simd;
    const double reach = radius * spread;
    const float narrow = 1 / spread;
    taps = divide_up(std::min(size, static_cast<int64_t>(std::ceil(2 * reach))), 2) * 2;
    weights.resize(taps * padded);
    for (int64_t first = 0; first < count; first += kLanes) {
      // A position needs a double, but a float holds a tap's distance from it.
      F32 distance{};
      I32 used{};
      for (int lane = 0; lane < lanes_for(count - first); ++lane) {
        const double centre = (axis.first + first + lane + 0.5) * axis.step;
        const int64_t begin = std::max<int64_t>(0, centre - reach + 0.5);
        used[lane] = std::min<int64_t>(size, centre + reach + 0.5) - begin;
        distance[lane] = begin + 0.5 - centre;
        starts[first + lane] = begin * pitch;
      }
      float* const column = weights.data() + first;
      LongSum sum;
      for (int32_t tap = 0; tap < taps; ++tap) {
        const F32 weight = tap < used ? curve(magnitude(distance + float(tap)) * narrow) : F32{};
        store(column + tap * padded, weight);
        sum.add(weight);
      }
      const F32 total = used > 0 ? sum.total() : splat(1);
      for (int64_t at = 0; at < taps * padded; at += padded)
        store(column + at, load(column + at) / total);
    }
  }
};

}  // namespace lodserve::image
