// Where a source image's pixels lie among the cells of a model's output, along one axis.
#pragma once

#include <algorithm>
#include <cmath>

#include "input.h"

namespace lodserve {

struct CellAxis {
  // The two cells around a pixel, and the weight of the second.
  struct Taps {
    int64_t low, high;
    float weight;
  };

  int64_t pixels;
  double step, start;   // The source's edge is at `start`, and each pixel is `step` cells long.
  int64_t first, last;  // The cells that show the image rather than padding.

  // `axis` is 0 for x and 1 for y. The `cells` span `input_size` pixels of the model's input.
  static CellAxis of(In<float> transform, int axis, int64_t cells, int64_t input_size) {
    // A float32 scale can push the image's edge slightly into a cell of padding.
    constexpr double kSlack = 1e-3;
    const double pixels = transform[4 + axis], ratio = double(cells) / input_size;
    const double step = transform[axis] * ratio, start = transform[2 + axis] * ratio;
    const double first = std::clamp(std::floor(start + kSlack), 0.0, cells - 1.0);
    const double last = std::clamp(std::floor(start + pixels * step - kSlack), first, cells - 1.0);
    return {int64_t(pixels), step, start, int64_t(first), int64_t(last)};
  }

  Taps taps(int64_t pixel) const {
    const double at = std::clamp<double>((pixel + 0.5) * step + start - 0.5, first, last);
    const auto low = int64_t(at);
    return {low, std::min(low + 1, last), float(at - low)};
  }
};

}  // namespace lodserve
