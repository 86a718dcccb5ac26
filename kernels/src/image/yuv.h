// From YUV to RGB, only for the pixels that are sampled. As in OpenCV, a pixel takes the nearest
// chroma, and its colours are rounded and clamped to 0..255.
#pragma once

#include "image/aligned_floats.h"
#include "image/pixels.h"
#include "simd/byte_gather.h"

namespace lodserve::image {

struct YuvMatrix {
  explicit YuvMatrix(int64_t color_space) {
    const bool is_709 = color_space % 2, is_full = color_space >= 2;
    const float red = is_709 ? 0.2126f : 0.299f, blue = is_709 ? 0.0722f : 0.114f;
    const float green = 1 - red - blue, chroma = is_full ? 2 : 2 * 255.f / 224;
    black = is_full ? 0 : 16;
    gain = is_full ? 1 : 255.f / 219;
    red_v = chroma * (1 - red);
    blue_u = chroma * (1 - blue);
    green_v = -red_v * red / green;
    green_u = -blue_u * blue / green;
  }

  float black, gain, red_v, green_u, green_v, blue_u;
};

// Where a frame's samples lie. Pixel x has its Y at `y + x * y_step` of a luma row, and its U at
// `u + x / 2 * chroma_step` of a chroma row.
struct YuvLayout {
  explicit YuvLayout(const Pixels& frame)
      : y_step(frame.channels), chroma_step(2 * y_step), chroma_pitch(frame.pitch) {
    if (frame.is_planar()) chroma_start = (frame.end - frame.data) / 3 * 2;
    if (frame.format == Format::kNv12) v = 1;
    if (frame.format == Format::kNv21) u = 1;
    if (frame.format == Format::kYuyv) u = 1, v = 3;
    if (frame.format == Format::kUyvy) y = 1, v = 2;
    chroma_extent = chroma_pitch;
    if (frame.format == Format::kI420) {
      v = chroma_start / 4;
      chroma_step = 1;
      chroma_pitch /= 2;
      chroma_extent = v + chroma_pitch;
    }
  }

  int64_t y = 0, u = 0, v = 0, chroma_start = 0;
  int64_t y_step, chroma_step, chroma_pitch, chroma_extent;
};

// The pairs of neighbouring pixels that are sampled in each row.
struct YuvPairs {
  // Pair i starts at the window's `columns[i]`. Their number is a multiple of kLanes.
  YuvPairs(const Pixels& source, const std::vector<int64_t>& columns)
      : frame(source),
        layout(frame),
        count(columns.size()),
        luma(count, frame.pitch,
             [&](int64_t i) {
               const auto y = [&](int64_t x) { return layout.y + in_frame(x) * layout.y_step; };
               return std::array{y(columns[i]), y(columns[i] + 1)};
             }),
        chroma(count, layout.chroma_extent, [&](int64_t i) {
          const int64_t left = in_frame(columns[i]) / 2 * layout.chroma_step;
          const int64_t right = in_frame(columns[i] + 1) / 2 * layout.chroma_step;
          return std::array{layout.u + left, layout.v + left, layout.u + right, layout.v + right};
        }) {}

  int64_t in_frame(int64_t x) const { return frame.left + std::min(x, frame.width - 1); }

  const std::byte* luma_row(int64_t y) const { return frame.data + (frame.top + y) * frame.pitch; }

  const std::byte* chroma_row(int64_t y) const {
    const int64_t row = (frame.top + y) >> frame.is_planar();
    return frame.data + layout.chroma_start + row * layout.chroma_pitch;
  }

  Pixels frame;
  YuvLayout layout;
  int64_t count;
  simd::ByteGather luma, chroma;
};

// One thread's conversion of those pairs.
class YuvConverter {
 public:
  explicit YuvConverter(const YuvPairs& pairs)
      : pairs_(pairs),
        matrix_(pairs.frame.color_space),
        words_(pairs.count),
        offsets_(6 * pairs.count) {}

  // Calls `use(i, left, right)` with the RGB of each vector of pairs in row `y`.
  template <class Use>
  void convert(int64_t y, int64_t next_y, const Use& use) {
    using namespace simd;
    // Two rows of a planar frame share their chroma.
    if (const std::byte* row = pairs_.chroma_row(y); std::exchange(held_chroma_, row) != row) {
      pairs_.chroma.gather(words(), row, pairs_.chroma_row(next_y));
      weigh_chroma();
    }
    pairs_.luma.gather(words(), pairs_.luma_row(y), pairs_.luma_row(next_y));
    const F32 black = splat(matrix_.black), gain = splat(matrix_.gain);
    const uint32_t* luma = words();
    const float* offsets = offsets_.get();
    for (int64_t i = 0, count = pairs_.count; i < count; i += kLanes) {
      const auto rgb = [&](U32 bytes, const float* own) __attribute__((always_inline)) {
        const F32 level = max(value_of(bytes), black);
        return each<3>([&](int c) { return to_level(fma(level, gain, load(own + c * kLanes))); });
      };
      const U32 pair = load_words(luma + i);
      use(i, rgb(pair & 0xff, offsets + 6 * i), rgb(pair >> 8, offsets + 6 * i + 3 * kLanes));
    }
  }

 private:
  static simd::F32 value_of(simd::U32 bytes) {
    return __builtin_convertvector(simd::I32(bytes), simd::F32);
  }

  uint32_t* words() const { return reinterpret_cast<uint32_t*>(words_.get()); }

  void weigh_chroma() {
    using namespace simd;
    const YuvMatrix m = matrix_;
    const auto bias = [&](float weights) { return splat(-m.black * m.gain - 128 * weights); };
    const F32 red = bias(m.red_v), green = bias(m.green_u + m.green_v), blue = bias(m.blue_u);
    const auto weigh = [&](float* to, F32 u, F32 v) __attribute__((always_inline)) {
      store(to, fma(v, splat(m.red_v), red));
      store(to + kLanes, fma(u, splat(m.green_u), fma(v, splat(m.green_v), green)));
      store(to + 2 * kLanes, fma(u, splat(m.blue_u), blue));
    };
    const uint32_t* chroma = words();
    float* offsets = offsets_.get();
    for (int64_t i = 0, count = pairs_.count; i < count; i += kLanes) {
      const U32 pair = load_words(chroma + i);
      weigh(offsets + 6 * i, value_of(pair & 0xff), value_of(pair >> 8 & 0xff));
      weigh(offsets + 6 * i + 3 * kLanes, value_of(pair >> 16 & 0xff), value_of(pair >> 24));
    }
  }

  const YuvPairs& pairs_;
  const YuvMatrix matrix_;
  AlignedFloats words_;
  AlignedFloats offsets_;  // What chroma adds to R, G and B, for a vector of lefts and then rights.
  const std::byte* held_chroma_ = nullptr;
};

}  // namespace lodserve::image
