// Rotated boxes, and two measures of their overlap.
#pragma once

#include <array>
#include <cmath>
#include <limits>

#include "simd/math.h"

namespace lodserve::detection {

struct RotatedBox {
  // `box` has the centre's x and y, the width and the height, `stride` apart.
  RotatedBox(In<float> box, int64_t stride, float angle)
      : x(box[0]),
        y(box[stride]),
        half_width(box[2 * stride] / 2),
        half_height(box[3 * stride] / 2),
        cos(std::cos(angle)),
        sin(std::sin(angle)) {}

  bool can_overlap() const {
    return half_width > 0 && half_height > 0 &&
           std::isfinite(x + y + half_width + half_height + cos);
  }

  std::array<float, 8> corners() const {
    const float ux = half_width * cos, uy = half_width * sin;
    const float vx = -half_height * sin, vy = half_height * cos;
    return {x + ux + vx, y + uy + vy, x + ux - vx, y + uy - vy,
            x - ux - vx, y - uy - vy, x - ux + vx, y - uy + vy};
  }

  float x, y, half_width, half_height, cos, sin;
};

// One box in each lane. A lane that was never set overlaps nothing.
struct RotatedLanes {
  void set(int lane, const RotatedBox& box) {
    x[lane] = box.x;
    y[lane] = box.y;
    half_width[lane] = box.half_width;
    half_height[lane] = box.half_height;
    cos[lane] = box.cos;
    sin[lane] = box.sin;
  }

  simd::F32 x = simd::splat(std::numeric_limits<float>::quiet_NaN()), y = x;
  simd::F32 half_width{}, half_height{}, cos{}, sin{};
};

// Pairs of one box with several others, in the frame where the one is upright around the origin.
class RotatedPairs {
  using F32 = simd::F32;

 public:
  [[gnu::always_inline]] RotatedPairs(const RotatedBox& one, const RotatedLanes& others)
      : a_(one.half_width), b_(one.half_height), quarter_(others.half_width * others.half_height) {
    const F32 dx = others.x - one.x, dy = others.y - one.y;
    const F32 cos = others.cos * one.cos + others.sin * one.sin;
    const F32 sin = others.sin * one.cos - others.cos * one.sin;
    center_ = {dx * one.cos + dy * one.sin, dy * one.cos - dx * one.sin};
    u_ = {others.half_width * cos, others.half_width * sin};
    v_ = {-others.half_height * sin, others.half_height * cos};
  }

  // The lanes whose IoU as polygons is above `threshold`.
  [[gnu::always_inline]] uint32_t polygon_iou_above(float threshold) const {
    using simd::magnitude;
    const uint32_t near =
        simd::bits((magnitude(center_.x) < a_ + magnitude(u_.x) + magnitude(v_.x)) &
                   (magnitude(center_.y) < b_ + magnitude(u_.y) + magnitude(v_.y)));
    if (near == 0) return 0;
    const Point corners[] = {corner(1, 1), corner(1, -1), corner(-1, -1), corner(-1, 1)};
    F32 shared{};
    for (int i = 0; i < 4; ++i) shared += area_under(corners[i], corners[(i + 1) % 4]);
    shared = magnitude(shared);
    // Rounding leaves boxes that only touch a trace of shared area.
    const float least = threshold > 1e-5f ? threshold : 1e-5f;
    return near & simd::bits(shared > least * (4 * (a_ * b_ + quarter_) - shared));
  }

  // The same for 1 - sqrt(1 - B), where B is the Bhattacharyya coefficient of the Gaussians.
  // A box's covariance is (u u' + v v') / 3. Sums of squares keep thin boxes from losing digits.
  [[gnu::always_inline]] uint32_t probabilistic_iou_above(float threshold) const {
    const auto square = [](auto value) { return value * value; };
    const auto across = [&](Point axis) { return square(center_.x * axis.y - center_.y * axis.x); };
    const F32 determinant = square(a_ * b_) + square(quarter_) +
                            square(a_) * (square(u_.y) + square(v_.y)) +
                            square(b_) * (square(u_.x) + square(v_.x));
    const F32 apart = square(a_ * center_.y) + square(b_ * center_.x) + across(u_) + across(v_);
    const F32 inverse = 1 / determinant;
    const F32 coefficient_squared =
        4 * a_ * b_ * quarter_ * inverse * simd::exp_nonpositive(-1.5f * apart * inverse);
    return simd::bits(coefficient_squared > square(threshold * (2 - threshold)));
  }

 private:
  struct Point {
    F32 x, y;
  };

  // NaN gives `low`.
  static F32 clamp(F32 value, float low, float high) {
    return simd::min(simd::max(value, simd::splat(low)), simd::splat(high));
  }

  Point corner(float along, float across) const {
    return {center_.x + along * u_.x + across * v_.x, center_.y + along * u_.y + across * v_.y};
  }

  // The integral of y dx along an edge whose points are each clamped to the upright box. By Green's
  // theorem, a polygon's edges add up to the area that it shares with that box.
  [[gnu::always_inline]] F32 area_under(Point from, Point to) const {
    const F32 start = clamp(from.x, -a_, a_), end = clamp(to.x, -a_, a_);
    const auto y_at = [&](F32 x) {
      return from.y + clamp((x - from.x) / (to.x - from.x), 0, 1) * (to.y - from.y);
    };
    const F32 first = y_at(start), last = y_at(end);
    const F32 low = simd::min(first, last), high = simd::max(first, last);
    const F32 below = clamp((-b_ - low) / (high - low), 0, 1);
    const F32 above = clamp((high - b_) / (high - low), 0, 1);
    const F32 inside = (clamp(low, -b_, b_) + clamp(high, -b_, b_)) * 0.5f;
    return (end - start) * (b_ * (above - below) + (1 - above - below) * inside);
  }

  float a_, b_;   // Half the sides of the upright box.
  F32 quarter_;   // A quarter of each other box's area.
  Point center_;  // Each other box spans center ± u ± v.
  Point u_, v_;
};

}  // namespace lodserve::detection
