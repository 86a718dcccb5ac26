// From a map of probabilities to a tilted rectangle around each patch of text.
#include <array>
#include <bit>
#include <cmath>
#include <vector>

#include "kernel.h"
#include "simd/scan.h"
#include "work.h"

namespace lodserve {
namespace {

using namespace simd;

struct Map {
  In<float> values;
  int64_t height, width;
};

// The pixels from `first` to `last` of row `y`. The size is _BYTES_PER_RUN in text_boxes.py.
struct Run {
  int32_t y, first, last;
  int32_t parent;  // An earlier run of its component, or the run itself if it is the first.
  int32_t next;    // The next run of its component, or 0.
};

// Bit x of `words` is set where the row's value x is above the threshold.
void mark_row(std::vector<uint64_t>& words, In<float> row, int64_t width, float threshold) {
  int64_t x = 0;
  for (; x + 64 <= width; x += 64) {
    uint64_t word = 0;
    for (int at = 0; at < 64; at += kInterleave * kLanes) {
      scan::Masks above;
      unrolled<kInterleave>([&](int i) { above[i] = load(row + x + at + i * kLanes) > threshold; });
      word |= scan::all_bits(above) << at;
    }
    words[x / 64] = word;
  }
  uint64_t rest = 0;
  for (int at = 0; x + at < width; ++at) rest |= uint64_t{row[x + at] > threshold} << at;
  words[x / 64] = rest;
}

void list_runs(std::vector<Run>& runs, const Map& map, float threshold, bool dilate,
               WorkMeter& meter) {
  // The last word has a spare bit, in which a run that reaches the edge ends.
  const int64_t size = map.width / 64 + 1;
  std::vector<uint64_t> row(size), above(size);
  for (int32_t y = 0; y < map.height; ++y, row.swap(above)) {
    meter.count(map.width);
    mark_row(row, map.values + y * map.width, map.width, threshold);
    uint64_t spill = 0, inside = 0;
    int32_t first = 0;
    for (int64_t i = 0; i < size; ++i) {
      uint64_t word = row[i];
      if (dilate) {
        word |= above[i];
        word |= word << 1 | std::exchange(spill, word >> 63);
        if (i == size - 1) word &= (uint64_t{1} << map.width % 64) - 1;
      }
      for (uint64_t edges = word ^ (word << 1 | inside); edges != 0; edges &= edges - 1) {
        const int32_t x = 64 * i + std::countr_zero(edges);
        if ((inside ^= 1)) {
          first = x;
        } else {
          runs.push_back({y, first, x - 1, static_cast<int32_t>(runs.size()), 0});
        }
      }
    }
  }
}

// Chains the runs that touch, if only at a corner, in the order of the rows.
void connect(std::vector<Run>& runs, WorkMeter& meter) {
  const auto root = [&](int32_t at) {
    while (runs[at].parent != at) at = runs[at].parent = runs[runs[at].parent].parent;
    return at;
  };
  const int32_t count = runs.size();
  for (int32_t at = 0, above = 0; at < count; ++at) {
    meter.count(16);
    const Run run = runs[at];
    while (runs[above].y < run.y - 1 ||
           (runs[above].y < run.y && runs[above].last < run.first - 1)) {
      ++above;
    }
    for (int32_t other = above; runs[other].y < run.y && runs[other].first <= run.last + 1;
         ++other) {
      const int32_t a = root(at), b = root(other);
      runs[std::max(a, b)].parent = std::min(a, b);
    }
  }
  for (int32_t at = count - 1; at > 0; --at) {
    if (const int32_t first = root(at); first != at) {
      runs[at].next = std::exchange(runs[first].next, at);
    }
  }
}

struct Point {
  double x, y;

  Point operator-(Point other) const { return {x - other.x, y - other.y}; }
  double dot(Point other) const { return x * other.x + y * other.y; }
  double cross(Point other) const { return x * other.y - y * other.x; }
  double length() const { return std::sqrt(dot(*this)); }
};

using Corners = std::array<Point, 4>;

// The convex hull of a component's pixels, as a right side and a left side that grow downwards.
class Hull {
 public:
  const std::vector<Point>& of(const std::vector<Run>& runs, int32_t at) {
    right_.clear();
    left_.clear();
    do {
      const Run& run = runs[at];
      for (const int32_t x : {run.first, run.last}) {
        extend(right_, {1.0 * x, 1.0 * run.y}, 1);
        extend(left_, {1.0 * x, 1.0 * run.y}, -1);
      }
      at = run.next;
    } while (at != 0);
    right_.insert(right_.end(), left_.rbegin() + 1, left_.rend() - 1);
    return right_;
  }

 private:
  static void extend(std::vector<Point>& side, Point point, int sign) {
    for (; side.size() > 1; side.pop_back()) {
      const Point before = side[side.size() - 2];
      if (sign * (side.back() - before).cross(point - before) > 0) break;
    }
    side.push_back(point);
  }

  std::vector<Point> right_, left_;
};

// The points p with `axis.dot(p)` from `left` to `right`, and `axis.cross(p)` from `top` to
// `bottom`. The axis is a side of the hull. It is left as whole numbers, so that all five are
// exact.
struct Rectangle {
  Point axis;
  double left, right, top, bottom;

  double width() const { return (right - left) / axis.length(); }
  double height() const { return (bottom - top) / axis.length(); }
  double area() const { return (right - left) * (bottom - top) / axis.dot(axis); }

  // Clockwise, after each side has moved out by `margin`.
  Corners corners(double margin) const {
    const double more = margin * axis.length(), square = axis.dot(axis);
    const auto at = [&](double u, double v) {
      return Point{(u * axis.x - v * axis.y) / square, (u * axis.y + v * axis.x) / square};
    };
    return {at(left - more, top - more), at(right + more, top - more),
            at(right + more, bottom + more), at(left - more, bottom + more)};
  }
};

// The smallest rectangle has a side in common with the hull. Its axis points to the right.
Rectangle smallest_rectangle(std::span<const Point> hull, WorkMeter& meter) {
  Rectangle best{{1, 0}, 0, INFINITY, 0, INFINITY};
  for (Point before = hull.back(); const Point point : hull) {
    meter.count(4 * hull.size());
    Point axis = point - std::exchange(before, point);
    if (axis.dot(axis) == 0) axis.x = 1;
    while (axis.x <= 0 || axis.x < std::abs(axis.y)) axis = {-axis.y, axis.x};
    Rectangle around{axis, INFINITY, -INFINITY, INFINITY, -INFINITY};
    for (const Point other : hull) {
      const double u = axis.dot(other), v = axis.cross(other);
      around = {axis, std::min(around.left, u), std::max(around.right, u), std::min(around.top, v),
                std::max(around.bottom, v)};
    }
    if (around.area() < best.area()) best = around;
  }
  return best;
}

float mean_inside(const Map& map, const Rectangle& box, WorkMeter& meter) {
  const Corners corners = box.corners(0);
  const double top = std::min(corners[0].y, corners[1].y);
  const double bottom = std::max(corners[2].y, corners[3].y);
  const auto [dx, dy] = box.axis;
  double sum = 0, count = 0;
  for (int64_t y = std::max(0.0, std::ceil(top)); y <= bottom && y < map.height; ++y) {
    double from = std::max(0.0, (box.left - y * dy) / dx);
    double to = std::min(map.width - 1.0, (box.right - y * dy) / dx);
    if (dy != 0) {
      const double a = (y * dx - box.top) / dy, b = (y * dx - box.bottom) / dy;
      from = std::max(from, std::min(a, b));
      to = std::min(to, std::max(a, b));
    }
    const int64_t begin = std::ceil(from), end = std::floor(to) + 1;
    const int64_t size = std::max<int64_t>(0, end - begin);
    F32 sums{};
    for (int64_t x = begin; x < end; x += kLanes) {
      sums += load_lanes(map.values + y * map.width + x, lanes_for(end - x));
    }
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    count += size;
    meter.count(size + 32);
  }
  return sum / count;
}

// PaddleOCR expands on a grid of whole pixels, and a recogniser's answer can hang on one of them.
Corners expanded(const Rectangle& core, double expansion, WorkMeter& meter) {
  Corners whole = core.corners(0);
  for (Point& corner : whole) corner = {std::trunc(corner.x), std::trunc(corner.y)};
  const double margin = expansion * core.area() / (2 * (core.width() + core.height()));
  const Rectangle box = smallest_rectangle(whole, meter);
  return box.corners(box.axis.y == 0 ? std::round(margin) : margin);
}

// `transform` is a row of prepare_image's. A NaN in it gives 0.
Point source_pixel(Point point, In<float> transform) {
  const auto along = [&](double value, int axis) {
    const double pixel = std::rint((value - transform[2 + axis]) / transform[axis]);
    const double last = transform[4 + axis] - 1.0;
    return pixel > 0 && last > 0 ? std::min(pixel, last) : 0;
  };
  return {along(point.x, 0), along(point.y, 1)};
}

struct Box {
  float score;
  int32_t first_run;
  std::array<float, 8> corners;

  bool operator<(const Box& other) const {
    return score != other.score ? score > other.score : first_run < other.first_run;
  }
};

void text_boxes(Context& context, float* out, float* scores, int64_t* offsets, In<float> x,
                In<float> transforms, int64_t images, int64_t height, int64_t width,
                int64_t most_runs, int64_t most_boxes, float threshold, bool dilate,
                float min_score, double min_side, double expansion, double tall_ratio,
                int64_t max_work) {
  std::fill_n(offsets, images + 1, 0);
  if (most_boxes == 0) return;
  WorkBudget budget(context, max_work);
  WorkMeter meter(budget);
  std::vector<Run> runs;
  runs.reserve(most_runs);
  std::vector<Box> best;  // A heap, with the worst box on top.
  Hull hull;
  const float identity[] = {1, 1, 0, 0, static_cast<float>(width), static_cast<float>(height)};
  for (int64_t image = 0; image < images; ++image, runs.clear(), best.clear()) {
    const Map map{x + image * height * width, height, width};
    const In<float> transform = transforms ? transforms + 6 * image : In<float>(identity);
    meter.count(256);
    list_runs(runs, map, threshold, dilate, meter);
    connect(runs, meter);
    for (int32_t first = 0; first < std::ssize(runs); ++first) {
      if (runs[first].parent != first) continue;
      const Rectangle core = smallest_rectangle(hull.of(runs, first), meter);
      if (std::min(core.width(), core.height()) < min_side) continue;
      Box box{mean_inside(map, core, meter), first, {}};
      if (!(box.score >= min_score)) continue;

      Corners corners = expanded(core, expansion, meter);
      for (Point& corner : corners) corner = source_pixel(corner, transform);
      const double across = (corners[1] - corners[0]).length();
      const double down = (corners[3] - corners[0]).length();
      if (std::min(across, down) < min_side + 1) continue;
      const int start = tall_ratio > 0 && down >= tall_ratio * across;
      for (int i = 0; i < 4; ++i) {
        box.corners[2 * i] = corners[(start + i) % 4].x;
        box.corners[2 * i + 1] = corners[(start + i) % 4].y;
      }
      best.push_back(box);
      std::push_heap(best.begin(), best.end());
      if (std::ssize(best) > most_boxes) {
        std::pop_heap(best.begin(), best.end());
        best.pop_back();
      }
    }
    std::sort_heap(best.begin(), best.end());
    for (const Box& box : best) {
      out = std::copy(box.corners.begin(), box.corners.end(), out);
      *scores++ = box.score;
    }
    offsets[image + 1] = offsets[image] + best.size();
  }
  meter.settle();
}

LODSERVE_KERNEL(text_boxes);

}  // namespace
}  // namespace lodserve
