#include "kernel.h"
#include "ops/softmax/columns.h"
#include "ops/softmax/long_rows.h"

namespace lodserve {
namespace {

using namespace softmax_paths;

void softmax(Context& context, float* out, In<float> x, int64_t outer, int64_t size,
             int64_t inner) {
  if (outer == 0 || size == 0 || inner == 0) return;
  const int64_t plane = size * inner;
  parallel_for(context, outer, plane, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin * plane; at < end * plane; at += plane) {
      if (inner == 1) {
        long_row(out + at, x + at, size);
      } else if (inner < kLanes) {
        interleaved_slices(out + at, x + at, plane, static_cast<int>(inner));
      } else {
        for (int64_t column = 0; column < inner; column += kInterleave * kLanes) {
          Strip starts;
          for (int i = 0; i < kInterleave; ++i)
            starts[i] = std::min(column + i * kLanes, inner - kLanes);
          columns(out + at, x + at, starts, size, inner);
        }
      }
    }
  });
}

LODSERVE_KERNEL(softmax);

}  // namespace
}  // namespace lodserve
