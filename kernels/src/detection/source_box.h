// Takes a box from a model's input back to the image that it came from.
#pragma once

#include "input.h"

namespace lodserve::detection {

// One box fills a vector on every instruction set.
using Corners = float __attribute__((vector_size(16)));

class ToSource {
 public:
  // `transform` is an image's row of prepare_image's Transform.
  ToSource(In<float> transform, bool clip)
      : scale_(twice(transform)),
        offset_(twice(transform + 2)),
        size_(twice(transform + 4)),
        clip_(clip) {}

  Corners operator()(Corners box) const {
    box = (box - offset_) / scale_;
    if (!clip_) return box;
    box = box < 0 ? Corners{} : box;
    return box > size_ ? size_ : box;
  }

 private:
  static Corners twice(In<float> pair) { return Corners{pair[0], pair[1], pair[0], pair[1]}; }

  Corners scale_, offset_, size_;
  bool clip_;
};

}  // namespace lodserve::detection
