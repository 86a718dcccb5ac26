#include "detection/source_box.h"
#include "kernel.h"

namespace lodserve {
namespace {

using detection::Corners;

// Without `offsets`, all rows belong to one image.
void map_boxes(Context& context, float* out, In<float> x, In<float> transforms, In<int64_t> offsets,
               int64_t images, int64_t rows, int64_t columns, bool clip) {
  if (rows == 0) return;
  parallel_for(context, images, rows / images * columns, [&](int64_t begin, int64_t end) {
    for (int64_t image = begin; image < end; ++image) {
      const detection::ToSource to_source(transforms + 6 * image, clip);
      const int64_t last = offsets ? offsets[image + 1] : rows;
      for (int64_t row = offsets ? offsets[image] : 0; row < last; ++row) {
        const int64_t start = row * columns, at = start + columns - 4;
        if (columns == 6) std::memcpy(out + start, (x + start).address(), 2 * sizeof(float));
        Corners box;
        std::memcpy(&box, (x + at).address(), sizeof box);
        box = to_source(box);
        std::memcpy(out + at, &box, sizeof box);
      }
    }
  });
}

}  // namespace

LODSERVE_KERNEL(map_boxes);

}  // namespace lodserve
