#include <limits>

#include "kernel.h"

namespace lodserve {
namespace {

// One point fills a vector on every instruction set: x, y, score and a spare lane.
using Point = float __attribute__((vector_size(16)));

template <int From, int To>
void map_image(float* out, In<float> x, int64_t count, In<float> t, bool clip) {
  constexpr float kAny = std::numeric_limits<float>::infinity();
  const Point scale{t[0], t[1], 1, 1}, offset{t[2], t[3], 0, 0};
  const Point low = clip ? Point{0, 0, -kAny, 0} : Point{} - kAny;
  const Point high = clip ? Point{t[4], t[5], kAny, 0} : Point{} + kAny;
  for (int64_t i = 0; i < count; ++i, x += From) {
    Point point = (Point{x[0], x[1], From == 3 ? x[2] : 1, 0} - offset) / scale;
    point = point < low ? low : point;
    point = point > high ? high : point;
    std::memcpy(out + i * To, &point, To * sizeof(float));
  }
}

// Without `offsets`, all rows belong to one image.
void map_points(Context& context, float* out, In<float> x, In<float> transforms,
                In<int64_t> offsets, int64_t images, int64_t rows, int64_t points, int64_t width,
                int64_t out_width, bool clip) {
  if (rows == 0 || points == 0) return;
  const auto map = width == 3       ? map_image<3, 3>
                   : out_width == 3 ? map_image<2, 3>
                                    : map_image<2, 2>;
  parallel_for(context, images, rows / images * points * width, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      const int64_t first = (offsets ? offsets[image] : 0) * points;
      const int64_t last = (offsets ? offsets[image + 1] : rows) * points;
      map(out + first * out_width, x + first * width, last - first, transforms + 6 * image, clip);
    }
  });
}

}  // namespace

LODSERVE_KERNEL(map_points);

}  // namespace lodserve
