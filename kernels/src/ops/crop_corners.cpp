// Cuts quadrilaterals out of images, with one bilinear sample for each output pixel.
#include <array>
#include <vector>

#include "kernel.h"
#include "simd/pixels.h"

namespace lodserve {
namespace {

using namespace simd;

struct Source {
  const std::byte* data;
  int32_t height, width, channels;
};

// A point of the source at (x / w, y / w), or a step from one such point to another.
struct Homogeneous {
  double x, y, w;

  Homogeneous operator+(Homogeneous other) const { return {x + other.x, y + other.y, w + other.w}; }
  Homogeneous operator*(double factor) const { return {x * factor, y * factor, w * factor}; }
};

// The point (u, v) of the unit square lies at `origin + across * u + down * v`.
struct Projection {
  Homogeneous origin, across, down;
};

Projection onto(In<float> corners) {
  std::array<double, 4> x, y;
  for (int i = 0; i < 4; ++i) x[i] = corners[2 * i] - 0.5, y[i] = corners[2 * i + 1] - 0.5;
  // Each corner weighs as much as the triangle of the other three.
  const auto weight = [&](int corner) {
    const int a = (corner + 1) % 4, b = (corner + 2) % 4, c = (corner + 3) % 4;
    return (x[b] - x[a]) * (y[c] - y[a]) - (y[b] - y[a]) * (x[c] - x[a]);
  };
  double right = weight(1) / weight(0), below = weight(3) / weight(0);
  // No perspective leads to corners that are not convex.
  if (!(right > 0 && below > 0 && weight(2) * weight(0) > 0)) right = below = 1;
  return {{x[0], y[0], 1},
          {right * x[1] - x[0], right * y[1] - y[0], right - 1},
          {below * x[3] - x[0], below * y[3] - y[0], below - 1}};
}

[[gnu::always_inline]] inline LaneBytes pairs_at(const std::byte* data, I32 offsets) {
  int32_t places[kLanes];
  std::memcpy(places, &offsets, sizeof places);
  return {data, places};
}

// For loads that would run past the image's end.
[[gnu::noinline]] LaneBytes pairs_near_end(const std::byte* data, int32_t size, I32 offsets) {
  constexpr int kCount = LaneBytes::kCount;
  std::byte copies[kLanes * kCount] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    std::copy_n(data + offsets[lane], std::min(kCount, size - offsets[lane]),
                copies + lane * kCount);
  }
  return pairs_at(copies, lane_indices() * kCount);
}

// Where each of the source's channels goes, and how it is normalised.
struct Channels {
  std::array<int64_t, 3> start;
  Vectors<3> gain, bias;
};

template <int kChannels>
void sample_line(float* out, const Channels channels, const Source source, Homogeneous first,
                 Homogeneous step, int64_t count) {
  const auto floats = [](I32 whole) { return __builtin_convertvector(whole, F32); };
  const int32_t pitch = source.width * kChannels, size = source.height * pitch;
  const F32 last_x = splat(source.width - 1), last_y = splat(source.height - 1);
  for (int64_t at = 0; at < count; at += kLanes) {
    const F32 steps = floats(lane_indices() + static_cast<int32_t>(at));
    const F32 scale = 1 / fma(steps, splat(step.w), splat(first.w));
    // A NaN becomes 0 here, so that every load stays inside the image.
    const F32 x = min(max(fma(steps, splat(step.x), splat(first.x)) * scale, F32{}), last_x);
    const F32 y = min(max(fma(steps, splat(step.y), splat(first.y)) * scale, F32{}), last_y);
    const I32 column = __builtin_convertvector(x, I32), row = __builtin_convertvector(y, I32);
    const F32 right = x - floats(column), lower = y - floats(row);
    const I32 above = row * pitch + column * kChannels, below = above + ((y < last_y) & pitch);
    const bool is_safe = bits(below > size - LaneBytes::kCount) == 0;
    const auto blended = [&](I32 offsets) __attribute__((always_inline)) {
      const LaneBytes pairs =
          is_safe ? pairs_at(source.data, offsets) : pairs_near_end(source.data, size, offsets);
      return each<3>([&](auto c) {
        constexpr int kByte = kChannels == 1 ? 0 : c;
        const F32 left = pairs.template get<kByte>();
        return fma(pairs.template get<kChannels + kByte>() - left, right, left);
      });
    };
    const Vectors<3> top = blended(above), bottom = blended(below);
    unrolled<3>([&](int c) {
      const F32 value = fma(bottom[c] - top[c], lower, top[c]);
      store_lanes(out + channels.start[c] + at, lanes_for(count - at),
                  fma(value, channels.gain[c], channels.bias[c]));
    });
  }
}

// Cut-out i is of image `owners[i]`, and has the columns from `offsets[i]` to `offsets[i + 1]`.
// With a `width`, it is padded or cut to that, and stored by rows. Without, it is stored by
// columns.
void crop_corners(Context& context, float* out, Inputs tensors, In<int64_t> shapes, bool swap_rb,
                  In<float> levels, In<float> corners, In<int64_t> owners, In<int64_t> offsets,
                  int64_t boxes, int64_t height, int64_t width, float pad_value) {
  if (boxes == 0) return;
  std::vector<Source> images;
  for (const In<std::byte> tensor : tensors) {
    for (int64_t i = 0; i < shapes[0]; ++i) {
      const auto* data = static_cast<const std::byte*>(tensor.address());
      images.push_back({data + i * shapes[1] * shapes[2] * shapes[3], int32_t(shapes[1]),
                        int32_t(shapes[2]), int32_t(shapes[3])});
    }
    shapes += 4;
  }
  const int64_t plane = height * std::max<int64_t>(1, width);
  Channels channels;
  for (int c = 0; c < 3; ++c) {
    const int to = swap_rb ? 2 - c : c;
    channels.start[c] = to * plane;
    channels.gain[c] = splat(levels[to]);
    channels.bias[c] = splat(levels[3 + to]);
  }
  const int64_t cost = 3 * height * (width ? width : divide_up(offsets[boxes], boxes));
  parallel_for(context, boxes, cost, [&](int64_t begin, int64_t end) {
    for (int64_t box = begin; box < end; ++box) {
      const int64_t columns = offsets[box + 1] - offsets[box];
      float* to = out + 3 * plane * (width ? box : offsets[box]);
      for (int c = 0; c < 3 && columns < width; ++c) {
        std::fill_n(to + c * plane, plane, pad_value * levels[c] + levels[3 + c]);
      }
      if (columns == 0) continue;
      const Source& source = images[owners[box]];
      const auto sample = source.channels == 1   ? sample_line<1>
                          : source.channels == 3 ? sample_line<3>
                                                 : sample_line<4>;
      const Projection whole = onto(corners + 8 * box);
      const Homogeneous across = whole.across * (1.0 / columns), down = whole.down * (1.0 / height);
      const int64_t shown = width ? std::min(width, columns) : columns;
      const Homogeneous first = whole.origin + across * ((columns - shown) / 2 + 0.5) + down * 0.5;
      for (int64_t line = 0; line < (width ? height : columns); ++line) {
        if (line % 256 == 255) context.stop_if_cancelled();
        if (width) {
          sample(to + line * width, channels, source, first + down * line, across, shown);
        } else {
          sample(to + line * 3 * height, channels, source, first + across * line, down, height);
        }
      }
    }
  });
}

LODSERVE_KERNEL(crop_corners);

}  // namespace
}  // namespace lodserve
