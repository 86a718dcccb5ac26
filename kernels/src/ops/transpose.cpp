#include <array>

#include "runs.h"

namespace lodserve {
namespace {

constexpr int kMaxRank = 8;

// Strides are in bytes.
struct Axis {
  int64_t extent, x_stride, out_stride;
};

// Runs that are neighbours along a row in the output, and along a column in x.
struct Tile {
  std::byte* out;
  In<std::byte> x;
  int64_t rows, columns, out_stride, x_stride;
};

template <class T>
struct Square {
  static constexpr int kSide = 16 / sizeof(T);
  typedef T Vector __attribute__((vector_size(16)));

  template <int kFrom, int... kLane>
  static Vector zip(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (kFrom + kLane / 2 + kLane % 2 * kSide)...);
#else
    return __builtin_shuffle(a, b, Vector{(kFrom + kLane / 2 + kLane % 2 * kSide)...});
#endif
  }

  // Zipping the first half of the vectors with the second, log2(kSide) times, transposes them.
  static void transpose(std::byte* out, In<std::byte> x, int64_t out_stride, int64_t x_stride) {
    constexpr std::make_integer_sequence<int, kSide> kLanes;
    Vector vectors[kSide], zipped[kSide];
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) std::memcpy(&vectors[i], (x + i * x_stride).address(), 16);
#pragma GCC unroll 4
    for (int done = 1; done < kSide; done *= 2) {
#pragma GCC unroll 8
      for (int i = 0; i < kSide / 2; ++i) {
        zipped[2 * i] = zip<0>(vectors[i], vectors[i + kSide / 2], kLanes);
        zipped[2 * i + 1] = zip<kSide / 2>(vectors[i], vectors[i + kSide / 2], kLanes);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) vectors[i] = zipped[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) std::memcpy(out + i * out_stride, &vectors[i], 16);
  }
};

// The last square of a row or column overlaps the one before.
template <class T>
bool by_squares(Tile tile) {
  constexpr int64_t kSide = Square<T>::kSide, kSize = sizeof(T);
  if (tile.rows < kSide || tile.columns < kSide) return false;
  for (int64_t r = 0; r < tile.rows; r += kSide) {
    const int64_t row = std::min(r, tile.rows - kSide);
    for (int64_t c = 0; c < tile.columns; c += kSide) {
      const int64_t column = std::min(c, tile.columns - kSide);
      Square<T>::transpose(tile.out + row * tile.out_stride + column * kSize,
                           tile.x + (column * tile.x_stride + row * kSize), tile.out_stride,
                           tile.x_stride);
    }
  }
  return true;
}

// The compiler turns these two into interleaving loads and stores.
template <class T>
void split_channels(T* __restrict a, T* __restrict b, T* __restrict c, In<T> x, int64_t pixels) {
  for (int64_t i = 0; i < pixels; ++i) a[i] = x[3 * i], b[i] = x[3 * i + 1], c[i] = x[3 * i + 2];
}

template <class T>
void join_channels(T* __restrict out, In<T> a, In<T> b, In<T> c, int64_t pixels) {
  for (int64_t i = 0; i < pixels; ++i)
    out[3 * i] = a[i], out[3 * i + 1] = b[i], out[3 * i + 2] = c[i];
}

// Colour images, between HWC and CHW, are too narrow for squares.
template <class T>
bool by_channels(Tile tile) {
  const auto out = [&](int row) { return reinterpret_cast<T*>(tile.out + row * tile.out_stride); };
  const auto x = [&](int column) { return In<T>::at((tile.x + column * tile.x_stride).address()); };
  if (tile.rows == 3 && tile.x_stride == 3 * sizeof(T)) {
    split_channels(out(0), out(1), out(2), x(0), tile.columns);
  } else if (tile.columns == 3 && tile.out_stride == 3 * sizeof(T)) {
    join_channels(out(0), x(0), x(1), x(2), tile.rows);
  } else {
    return false;
  }
  return true;
}

void transpose_tile(Tile tile, int64_t run_bytes, int64_t item_bytes) {
  // A run of several items may be unaligned for a type of its size.
  if (item_bytes == run_bytes) {
    if (run_bytes == 1 && by_channels<uint8_t>(tile)) return;
    if (run_bytes == 4 && by_channels<uint32_t>(tile)) return;
  }
  if (run_bytes == 1 && by_squares<uint8_t>(tile)) return;
  if (run_bytes == 2 && by_squares<uint16_t>(tile)) return;
  if (run_bytes == 4 && by_squares<uint32_t>(tile)) return;
  if (run_bytes == 8 && by_squares<uint64_t>(tile)) return;
  for (int64_t row = 0; row < tile.rows; ++row) {
    copy_runs(tile.out + row * tile.out_stride, tile.x + row * run_bytes, tile.columns,
              tile.x_stride, run_bytes);
  }
}

// `x_strides` are in the output's order.
void transpose(Context& context, std::byte* out, In<std::byte> x, Ints shape, Ints x_strides,
               int64_t item_bytes) {
  if (std::ranges::count(shape, 0) > 0) return;

  // Innermost first. Axes that stay neighbours are merged, into the run if they are contiguous.
  std::array<Axis, kMaxRank> axes;
  int64_t rank = 0, run_bytes = item_bytes, bytes = item_bytes;
  for (int64_t axis = std::ssize(shape) - 1; axis >= 0; bytes *= shape[axis--]) {
    if (shape[axis] == 1) continue;
    if (rank == 0 && x_strides[axis] == run_bytes) {
      run_bytes *= shape[axis];
    } else if (rank > 0 && x_strides[axis] == axes[rank - 1].x_stride * axes[rank - 1].extent) {
      axes[rank - 1].extent *= shape[axis];
    } else {
      axes[rank++] = {shape[axis], x_strides[axis], bytes};
    }
  }
  if (rank == 0) return copy_run(out, x, bytes);

  // A tile spans the innermost axis of the output and that of x, and fits the first-level cache.
  std::swap(axes[1], *std::ranges::find(axes, run_bytes, &Axis::x_stride));
  const Axis columns = axes[0], rows = axes[1];
  const int64_t side = run_bytes <= 8 ? 64 : 16;
  const int64_t width = std::min(columns.extent, 2 * side * side / std::min(side, rows.extent));
  const int64_t height = std::min(rows.extent, 2 * side * side / width);
  const int64_t across = divide_up(columns.extent, width), down = divide_up(rows.extent, height);
  const int64_t planes = bytes / (run_bytes * rows.extent * columns.extent);

  const int64_t cost = divide_up(height * width * run_bytes, 4);
  parallel_for(context, planes * down * across, cost, [&](int64_t index, int64_t end) {
    for (; index < end; ++index) {
      const int64_t column = index % across * width, row = index / across % down * height;
      Tile tile{out + row * rows.out_stride + column * run_bytes,
                x + (column * columns.x_stride + row * run_bytes),
                std::min(height, rows.extent - row),
                std::min(width, columns.extent - column),
                rows.out_stride,
                columns.x_stride};
      for (int64_t axis = 2, rest = index / across / down; axis < rank;
           rest /= axes[axis++].extent) {
        tile.out += rest % axes[axis].extent * axes[axis].out_stride;
        tile.x += rest % axes[axis].extent * axes[axis].x_stride;
      }
      transpose_tile(tile, run_bytes, item_bytes);
    }
  });
}

LODSERVE_KERNEL(transpose);

}  // namespace
}  // namespace lodserve
