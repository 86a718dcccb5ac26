#include "kernel.h"

namespace lodserve {
namespace {

template <int64_t Size>
void copy_strided(std::byte* to, In<std::byte> from, int64_t count, int64_t stride) {
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * Size, (from + i * stride * Size).address(), Size);
  }
}

// `x` is [total / stride, width, stride], so a row's values lie `stride` apart. `wrong` gets the
// position and the value of the first index that is out of range, or -1. Such a row is zeros.
void gather_rows(Context& context, std::byte* out, int64_t* wrong, In<std::byte> x,
                 In<int32_t> indices, int64_t rows, int64_t total, int64_t stride, int64_t width,
                 int64_t start, int64_t stop, int64_t item_size) {
  wrong[0] = wrong[1] = -1;
  for (int64_t row = 0; row < rows && wrong[0] < 0; ++row) {
    const int64_t index = indices[row];
    if (index < 0 || index >= total) wrong[0] = row, wrong[1] = index;
  }
  const int64_t count = stop - start;
  if (count == 0) return;
  const auto copy = item_size == 1   ? copy_strided<1>
                    : item_size == 2 ? copy_strided<2>
                    : item_size == 4 ? copy_strided<4>
                                     : copy_strided<8>;
  parallel_for(context, rows, count, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      std::byte* to = out + row * count * item_size;
      const int64_t index = indices[row];
      if (index < 0 || index >= total) {
        std::memset(to, 0, count * item_size);
        continue;
      }
      const int64_t first = (index / stride * width + start) * stride + index % stride;
      if (stride == 1) {
        std::memcpy(to, (x + first * item_size).address(), count * item_size);
      } else {
        copy(to, x + first * item_size, count, stride);
      }
    }
  });
}

}  // namespace

LODSERVE_KERNEL(gather_rows);

}  // namespace lodserve
