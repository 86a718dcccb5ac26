// From YUV to RGB, only for the pixels that are sampled. As in OpenCV, a pixel takes the nearest
// chroma, and its colours are rounded and clamped to 0..255.
#pragma once

#include "image/pixels.h"
#include "simd/pixels.h"

namespace lodserve::image {

using simd::U32;

class YuvMatrix {
 public:
  explicit YuvMatrix(int64_t color_space) {
    const bool is_709 = color_space % 2, is_full = color_space >= 2;
    const float red = is_709 ? 0.2126f : 0.299f, blue = is_709 ? 0.0722f : 0.114f;
    const float green = 1 - red - blue, chroma = is_full ? 2 : 2 * 255.f / 224;
    black_ = simd::splat(is_full ? 0 : 16);
    gain_ = simd::splat(is_full ? 1 : 255.f / 219);
    red_v_ = simd::splat(chroma * (1 - red));
    blue_u_ = simd::splat(chroma * (1 - blue));
    green_v_ = red_v_ * (-red / green);
    green_u_ = blue_u_ * (-blue / green);
  }

  // Each argument has its sample in the lowest byte of a lane.
  [[gnu::always_inline]] simd::Vectors<3> rgb(U32 y_bytes, U32 u_bytes, U32 v_bytes) const {
    using namespace simd;
    const auto value = [](U32 bytes) { return __builtin_convertvector(I32(bytes & 0xff), F32); };
    const F32 y = max(value(y_bytes) - black_, F32{}) * gain_;
    const F32 u = value(u_bytes) - 128, v = value(v_bytes) - 128;
    return {to_level(fma(v, red_v_, y)), to_level(fma(u, green_u_, fma(v, green_v_, y))),
            to_level(fma(u, blue_u_, y))};
  }

 private:
  simd::F32 black_, gain_, red_v_, green_u_, green_v_, blue_u_;
};

// The first Y, U and V of a row of the whole frame.
struct YuvRow {
  YuvRow(const Pixels& frame, int64_t row) : y(frame.data + (frame.top + row) * frame.pitch) {
    const int64_t luma_size = (frame.end - frame.data) / 3 * 2, half = (frame.top + row) / 2;
    if (frame.format == Format::kI420) {
      u = frame.data + luma_size + half * (frame.pitch / 2);
      v = u + luma_size / 4;
    } else if (frame.is_planar()) {
      u = v = frame.data + luma_size + half * frame.pitch;
      ++(frame.format == Format::kNv12 ? v : u);
    } else {
      u = y;
      ++(frame.format == Format::kYuyv ? u : y);
      v = u + 2;
    }
  }

  const std::byte *y, *u, *v;
};

// Converts the same pairs of neighbouring pixels in row after row.
class YuvPairs {
 public:
  // Pair i starts at the window's `column(i)`. `count` is a multiple of kLanes.
  template <class Column>
  YuvPairs(const Pixels& frame, int64_t count, const Column& column)
      : frame_(frame), count_(count), blocks_(count), odd_(count), luma_(count), chroma_(count) {
    for (int64_t i = 0; i < count; ++i) {
      const int32_t x = frame.left + column(i);
      blocks_[i] = x / 2;
      odd_[i] = -(x % 2);
    }
  }

  // Calls `use(i, left, right)` with the RGB of each vector of pairs in row `y`.
  template <class Use>
  void convert(int64_t y, int64_t next_y, const Use& use) {
    fetch(YuvRow(frame_, y), YuvRow(frame_, next_y));
    const YuvMatrix matrix(frame_.color_space);
    const uint32_t *luma = luma_.data(), *chroma = chroma_.data();
    for (int64_t i = 0, count = count_; i < count; i += simd::kLanes) {
      const U32 ys = simd::load_words(luma + i), uvs = simd::load_words(chroma + i);
      use(i, matrix.rgb(ys, uvs, uvs >> 8), matrix.rgb(ys >> 8, uvs >> 16, uvs >> 24));
    }
  }

 private:
  // A block is two pixels that share their chroma, and a pair lies within two blocks. This leaves
  // each pair's two Y in `luma_`, and its U, V, U, V in `chroma_`.
  void fetch(const YuvRow& row, const YuvRow& next) {
    using namespace simd;
    const int32_t* blocks = blocks_.data();
    const uint32_t* odd = odd_.data();
    uint32_t *luma = luma_.data(), *chroma = chroma_.data();
    const auto each_vector = [count = count_](const auto& body) {
      for (int64_t i = 0; i < count; i += kLanes) body(i);
    };
    const auto keep_luma = [&](int64_t i, U32 four) {
      store_words(luma + i, load_words(odd + i) ? four >> 8 : four);
    };
    const auto keep_chroma = [&](int64_t i, U32 two) {
      store_words(chroma + i, load_words(odd + i) ? two : (two & 0xffff) | two << 16);
    };

    if (!frame_.is_planar()) {
      const std::byte* from = readable(std::min(row.y, row.u), 0);
      const int y_shift = row.y < row.u ? 0 : 8;
      const auto even_bytes = [](U32 first, U32 second) {
        const auto two = [](U32 word) { return (word & 0xff) | (word >> 8 & 0xff00); };
        return two(first) | two(second) << 16;
      };
      return each_vector([&](int64_t i) {
        __builtin_prefetch(next.y + 4 * blocks[i]);
        const U32 first = gather_words<4>(from, blocks + i);
        const U32 second = gather_words<4>(from + 4, blocks + i);
        keep_luma(i, even_bytes(first >> y_shift, second >> y_shift));
        keep_chroma(i, even_bytes(first >> (8 - y_shift), second >> (8 - y_shift)));
      });
    }
    // Chroma follows the luma plane, so loads of luma stay inside the frame.
    each_vector([&](int64_t i) {
      __builtin_prefetch(next.y + 2 * blocks[i]);
      keep_luma(i, gather_words<2>(row.y, blocks + i));
    });
    if (std::exchange(held_chroma_, row.u) == row.u) return;
    if (frame_.format == Format::kI420) {
      const std::byte *u = readable(row.u, 0), *v = readable(row.v, 1);
      const auto spread = [](U32 word) { return (word & 0xff) | (word & 0xff00) << 8; };
      return each_vector([&](int64_t i) {
        keep_chroma(i, spread(gather_words<1>(u, blocks + i)) |
                           spread(gather_words<1>(v, blocks + i)) << 8);
      });
    }
    const std::byte* from = readable(std::min(row.u, row.v), 0);
    const bool v_first = row.v < row.u;
    each_vector([&](int64_t i) {
      const U32 two = gather_words<2>(from, blocks + i);
      keep_chroma(i, v_first ? (two & 0xff00ff) << 8 | (two >> 8 & 0xff00ff) : two);
    });
  }

  // Loads run past a row, into bytes that weigh 0. Near the frame's end they get a copy.
  const std::byte* readable(const std::byte* row, int spare) {
    const int64_t reach = frame_.pitch + 4;
    if (frame_.end - row >= reach) return row;
    spares_[spare].resize(reach);
    std::copy(row, frame_.end, spares_[spare].data());
    return spares_[spare].data();
  }

  const Pixels& frame_;
  const int64_t count_;
  std::vector<int32_t> blocks_;  // The block of each pair's left pixel.
  std::vector<uint32_t> odd_;    // All ones where that pixel is its block's second.
  std::vector<uint32_t> luma_, chroma_;
  const std::byte* held_chroma_ = nullptr;  // Two rows of a planar frame share their chroma.
  std::vector<std::byte> spares_[2];
};

}  // namespace lodserve::image
