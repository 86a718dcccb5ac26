#include <array>

#include "runs.h"

namespace lodserve {
namespace {

constexpr int kMaxRank = 8;

void crop(Context& context, std::byte* out, In<std::byte> x, Ints x_shape, Ints offsets, Ints shape,
          int64_t item_bytes) {
  if (std::ranges::count(shape, 0) > 0) return;

  // Innermost first. Dimensions join the run for as long as it stays contiguous in x.
  std::array<int64_t, kMaxRank> extents{1}, strides{};
  int64_t rank = 0, run_bytes = item_bytes, runs = 1, stride = item_bytes;
  for (int64_t axis = std::ssize(shape) - 1; axis >= 0; stride *= x_shape[axis--]) {
    x += offsets[axis] * stride;
    if (run_bytes == stride) {
      run_bytes *= shape[axis];
    } else if (shape[axis] > 1) {
      extents[rank] = shape[axis];
      strides[rank++] = stride;
      runs *= shape[axis];
    }
  }

  parallel_for(context, runs, divide_up(run_bytes, 4), [&](int64_t run, int64_t end) {
    while (run < end) {
      In<std::byte> from = x;
      for (int64_t axis = 0, rest = run; axis < rank; rest /= extents[axis++]) {
        from += rest % extents[axis] * strides[axis];
      }
      const int64_t count = std::min(end - run, extents[0] - run % extents[0]);
      copy_runs(out + run * run_bytes, from, count, strides[0], run_bytes);
      run += count;
    }
  });
}

LODSERVE_KERNEL(crop);

}  // namespace
}  // namespace lodserve
