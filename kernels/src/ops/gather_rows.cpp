#include "bad_argument.h"
#include "kernel.h"

namespace lodserve {
namespace {

constexpr int64_t kTileRows = 128;

// Fills `rows` rows of `count` values, which start at `firsts` and lie `stride` apart. It takes a
// few columns at a time, since a whole row touches more pages than the TLB holds.
template <class T>
void copy_strided(std::byte* out, In<std::byte> x, const int64_t* firsts, int64_t rows,
                  int64_t count, int64_t stride) {
  const auto copy_columns = [&]<int kColumns>(int64_t column) {
    const In<T> from = In<T>::at(x.address()) + column * stride;
    for (int64_t row = 0; row < rows; ++row) {
      T values[kColumns];
      for (int i = 0; i < kColumns; ++i) values[i] = from[firsts[row] + i * stride];
      std::memcpy(out + (row * count + column) * sizeof(T), values, sizeof values);
    }
  };
  if (count < 4) {
    for (int64_t column = 0; column < count; ++column) copy_columns.template operator()<1>(column);
    return;
  }
  // The last four columns may overlap the four before them.
  for (int64_t column = 0; column < count; column += 4) {
    copy_columns.template operator()<4>(std::min(column, count - 4));
  }
}

[[noreturn]] void refuse(int64_t row, int64_t index, int64_t total) {
  throw BadArgument{"Index[" + std::to_string(row) + "] = " + std::to_string(index) +
                    ", but must be from 0 to " + std::to_string(total - 1)};
}

// `x` is [total / stride, width, stride], so a row's values lie `stride` apart.
void gather_rows(Context& context, std::byte* out, In<std::byte> x, In<int32_t> indices,
                 int64_t rows, int64_t total, int64_t stride, int64_t width, int64_t start,
                 int64_t stop, int64_t item_size) {
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t index = indices[row];
    if (index < 0 || index >= total) refuse(row, index, total);
  }
  const int64_t count = stop - start, row_bytes = count * item_size;
  if (count == 0) return;
  const auto first_of = [&](int64_t row) {
    // Another thread of the caller may have changed the index since it was checked.
    const int64_t index = std::clamp<int64_t>(indices[row], 0, total - 1);
    return (index / stride * width + start) * stride + index % stride;
  };
  const auto copy = item_size == 1   ? copy_strided<uint8_t>
                    : item_size == 2 ? copy_strided<uint16_t>
                    : item_size == 4 ? copy_strided<uint32_t>
                                     : copy_strided<uint64_t>;
  parallel_for(context, rows, count, [&](int64_t begin, int64_t end) {
    if (stride == 1) {
      for (int64_t row = begin; row < end; ++row) {
        std::memcpy(out + row * row_bytes, (x + first_of(row) * item_size).address(), row_bytes);
      }
      return;
    }
    for (int64_t firsts[kTileRows]; begin < end; begin += kTileRows) {
      const int64_t tile = std::min(kTileRows, end - begin);
      for (int64_t row = 0; row < tile; ++row) firsts[row] = first_of(begin + row);
      copy(out + begin * row_bytes, x, firsts, tile, count, stride);
    }
  });
}

}  // namespace

LODSERVE_KERNEL(gather_rows);

}  // namespace lodserve
