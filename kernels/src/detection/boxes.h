// Boxes and their intersection over union. Every step is one IEEE operation, so that all
// instruction sets agree to the bit.
#pragma once

#include <cmath>
#include <limits>

#include "simd/vector.h"

namespace lodserve::detection {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

struct Box {
  // `pad` is 1 where coordinates count pixels and both edges belong to the box, else 0.
  Box(In<float> corners, float pad)
      : x1(corners[0]), y1(corners[1]), x2(corners[2]), y2(corners[3]) {
    area = inverted() ? 0 : (x2 - x1 + pad) * (y2 - y1 + pad);
    // This settles the IoU, whatever the instruction set's min and max make of a NaN corner.
    if (std::isunordered(x1, x2) || std::isunordered(y1, y2)) area = kNaN;
  }

  bool inverted() const { return x2 < x1 || y2 < y1; }

  float x1, y1, x2, y2, area;
};

// One box in each lane. The IoU with a lane that was never set is NaN.
struct BoxLanes {
  BoxLanes() = default;
  explicit BoxLanes(const Box& box)
      : x1(simd::splat(box.x1)),
        y1(simd::splat(box.y1)),
        x2(simd::splat(box.x2)),
        y2(simd::splat(box.y2)),
        area(simd::splat(box.area)) {}

  void set(int lane, const Box& box) {
    x1[lane] = box.x1;
    y1[lane] = box.y1;
    x2[lane] = box.x2;
    y2[lane] = box.y2;
    area[lane] = box.area;
  }

  simd::F32 iou(const Box& box, float pad) const {
    using simd::max, simd::min, simd::splat;
    const simd::I32 apart = (x1 > box.x2) | (x2 < box.x1) | (y1 > box.y2) | (y2 < box.y1);
    const simd::F32 width = min(x2, splat(box.x2)) - max(x1, splat(box.x1)) + pad;
    const simd::F32 height = min(y2, splat(box.y2)) - max(y1, splat(box.y1)) + pad;
    const simd::F32 shared = width * height;
    return apart ? simd::F32{} : shared / (area + box.area - shared);
  }

  simd::F32 x1 = simd::splat(kNaN), y1 = x1, x2 = x1, y2 = x1, area = x1;
};

}  // namespace lodserve::detection
