// Where an image's pixels lie in memory, in each pixel format.
#pragma once

#include <vector>

#include "kernel.h"

namespace lodserve::image {

// In the order of PIXEL_FORMATS in pixel_formats.py.
enum class Format { kRgb, kBgr, kRgba, kBgra, kGray, kNv12, kNv21, kI420, kYuyv, kUyvy };

// An image, or a window of one. In YUV, `data` stays at the start of the frame, because the place
// of a window's chroma depends on the whole.
struct Pixels {
  const std::byte* data;
  const std::byte* end;  // Of the whole image.
  int64_t height, width, channels, pitch;
  Format format;
  int64_t color_space;    // An index into COLOR_SPACES of pixel_formats.py.
  int64_t left{}, top{};  // Of a window in YUV.

  bool is_yuv() const { return format >= Format::kNv12; }
  bool is_planar() const { return is_yuv() && format < Format::kYuyv; }
  bool is_bgr() const { return format == Format::kBgr || format == Format::kBgra; }

  Pixels window(int64_t x, int64_t y, int64_t right, int64_t bottom) const {
    Pixels part = *this;
    part.height = bottom - y;
    part.width = right - x;
    if (is_yuv()) {
      part.left += x;
      part.top += y;
    } else {
      part.data += y * pitch + x * channels;
    }
    return part;
  }
};

// `shapes` has (count, height, width, channels) for each tensor. `coding` has their format and
// their colour space.
inline std::vector<Pixels> list_images(Inputs tensors, In<int64_t> shapes, Ints coding) {
  std::vector<Pixels> images;
  for (const In<std::byte> tensor : tensors) {
    const int64_t height = shapes[1], width = shapes[2], channels = shapes[3];
    const auto* data = static_cast<const std::byte*>(tensor.address());
    Pixels image{data,     data, height, width, channels, width * channels, Format(coding[0]),
                 coding[1]};
    for (int64_t i = 0; i < shapes[0]; ++i) {
      image.data = image.end;
      image.end += (image.is_planar() ? height / 2 * 3 : height) * image.pitch;
      images.push_back(image);
    }
    shapes += 4;
  }
  return images;
}

}  // namespace lodserve::image
