// prepare_image and crop_boxes: where the resampler's rows come from, and where they go.
#include "image/resampler.h"

namespace lodserve {
namespace {

using namespace image;
using simd::kLanes;

// In the order of FITS in _pixels.py.
enum class Fit { kStretch, kLetterbox, kLetterboxTopLeft, kCenterCrop, kPad };

struct Size {
  int64_t height, width;
};

// Ties go to the even number, as in the Python code that models are trained with.
int64_t rounded_ratio(int64_t top, int64_t bottom) {
  return std::llrint(static_cast<double>(top) / bottom);
}

Size resized_size(Fit fit, Size source, Size out, int64_t short_side) {
  if (fit == Fit::kStretch) return out;
  if (fit == Fit::kPad && source.height <= out.height && source.width <= out.width) return source;
  const auto scaled = [&](int64_t to, int64_t from) {
    const auto side = [&](int64_t length) {
      return std::max<int64_t>(
          1, fit == Fit::kLetterbox ? rounded_ratio(length * to, from) : length * to / from);
    };
    return Size{side(source.height), side(source.width)};
  };
  if (short_side > 0) return scaled(short_side, std::min(source.height, source.width));
  const bool taller = source.height * out.width > source.width * out.height;
  return taller == (fit == Fit::kCenterCrop) ? scaled(out.width, source.width)
                                             : scaled(out.height, source.height);
}

int64_t offset_of(Fit fit, int64_t resized, int64_t out) {
  if (fit == Fit::kLetterboxTopLeft || fit == Fit::kPad) return 0;
  return resized > out ? -rounded_ratio(resized - out, 2) : (out - resized) / 2;
}

struct Extent {
  double rows, columns;
};

// The source's size in the image's pixels. A JPEG decoder rounds a reduced size up, so its last row
// and column lie partly outside the source.
Extent extent_of(Size source, const Pixels& pixels) {
  for (const int factor : {1, 2, 4, 8}) {
    if (divide_up(source.height, factor) == pixels.height &&
        divide_up(source.width, factor) == pixels.width) {
      return {1.0 * source.height / factor, 1.0 * source.width / factor};
    }
  }
  return {1.0 * pixels.height, 1.0 * pixels.width};
}

Axis visible_part(double extent, int64_t resized, int64_t offset, int64_t out) {
  return {extent / resized, std::max<int64_t>(0, -offset), std::min(resized, out)};
}

[[gnu::noinline]] void interleave(float* out, const float* planes, int64_t width) {
  int64_t x = 0;
  for (; x + kLanes <= width; x += kLanes) {
    simd::store_interleaved(
        out + 3 * x, simd::each<3>([&](int c) { return simd::load(planes + c * width + x); }));
  }
  for (; x < width; ++x) {
    for (int c = 0; c < 3; ++c) out[3 * x + c] = planes[c * width + x];
  }
}

// Overwrites the first of three planes with their luma (BT.601), at the first channel's levels.
void merge_to_luma(float* planes, int64_t width, const Style& style) {
  const float gain = style.gain(0), bias = style.bias(0);
  for (int64_t x = 0; x < width; ++x) {
    // Weighing the differences from green keeps a grey pixel exact.
    const float red = planes[x], green = planes[width + x], blue = planes[2 * width + x];
    planes[x] = (green + 0.299f * (red - green) + 0.114f * (blue - green)) * gain + bias;
  }
}

void write_values(float* out, const float* values, int64_t count) {
  std::copy_n(values, count, out);
}

void write_values(uint8_t* out, const float* values, int64_t count) {
  using namespace simd;
  using U16 = uint16_t __attribute__((vector_size(2 * kLanes)));
  using U8 = uint8_t __attribute__((vector_size(kLanes)));
  const auto rounded = [](F32 vector) {
    const I32 whole = __builtin_convertvector(min(max(vector, F32{}), splat(255)) + 0.5f, I32);
    return __builtin_convertvector(__builtin_convertvector(whole, U16), U8);
  };
  int64_t x = 0;
  for (; x + kLanes <= count; x += kLanes) {
    const U8 bytes = rounded(load(values + x));
    std::memcpy(out + x, &bytes, kLanes);
  }
  const U8 rest = rounded(load_first(values + x, count - x, 0));
  for (int lane = 0; x + lane < count; ++lane) out[x + lane] = rest[lane];
}

// Where the resized pixels lie in an output image, and the pixel value around them.
struct Canvas {
  Size size;
  bool channels_last;
  int64_t left, top;
  float pad_value;
};

// Writes row `y` of the canvas, with its three channels `plane` values apart.
void paint_row(float* row, int64_t plane, int64_t y, const Canvas& canvas, const Resize& resize,
               Resampler& resampler) {
  const bool inside = y >= canvas.top && y < canvas.top + resize.down.count;
  const bool is_padded = !inside || resize.across.count < canvas.size.width;
  for (int c = 0; is_padded && c < 3; ++c) {
    const float pad = canvas.pad_value * resize.style.gain(c) + resize.style.bias(c);
    float* channel = row + c * plane;
    std::fill(channel, channel + canvas.left, pad);
    std::fill(channel + canvas.left + (inside ? resize.across.count : 0),
              channel + canvas.size.width, pad);
  }
  if (inside) resampler.write_row(y - canvas.top, row + canvas.left, plane);
}

// Fills one output image. Every form but planar float colour passes through a line of scratch.
template <class T, int kChannels>
void paint(WorkBudget& budget, T* out, const Canvas& canvas, const Resize& resize,
           const Style& style) {
  constexpr bool kFloatColour = std::is_same_v<T, float> && kChannels == 3;
  const int64_t height = canvas.size.height, width = canvas.size.width;
  parallel_for(budget.context(), height, 3 * width, [&](int64_t begin, int64_t end) {
    WorkMeter meter(budget);
    Resampler resampler(meter, resize);
    const AlignedFloats scratch(6 * width);
    float* line = scratch.get();
    for (int64_t y = begin; y < end; ++y) {
      if constexpr (kFloatColour) {
        float* row = canvas.channels_last ? line : out + y * width;
        paint_row(row, canvas.channels_last ? width : height * width, y, canvas, resize, resampler);
        if (canvas.channels_last) interleave(out + 3 * y * width, line, width);
      } else {
        paint_row(line, width, y, canvas, resize, resampler);
        if (kChannels == 1) merge_to_luma(line, width, style);
        if (kChannels == 3 && canvas.channels_last) {
          interleave(line + 3 * width, line, width);
          write_values(out + 3 * y * width, line + 3 * width, 3 * width);
          continue;
        }
        for (int c = 0; c < kChannels; ++c) {
          write_values(out + (c * height + y) * width, line + c * width, width);
        }
      }
    }
    meter.settle();
  });
}

// How each image is fitted into the output.
struct Fitting {
  Size size;
  Fit fit;
  int64_t short_side;
  float pad_value;
  bool channels_last;
};

// Fills one output image, and returns its row of Transform.
template <class T, int kChannels>
std::array<float, 6> fit_image(WorkBudget& budget, T* out, const Pixels& pixels, Size source,
                               const Fitting& fitting, const Style& style) {
  budget.context().stop_if_cancelled();
  // Luma is taken of the plain pixel values, and gets its levels afterwards.
  static constexpr float kPlainLevels[] = {1, 1, 1, 0, 0, 0};
  const Style colours{style.sampling, style.swap_rb,
                      kChannels == 1 ? In<float>(kPlainLevels) : style.levels};
  const auto [height, width] = fitting.size;
  const Size resized = resized_size(fitting.fit, source, fitting.size, fitting.short_side);
  const int64_t left = offset_of(fitting.fit, resized.width, width);
  const int64_t top = offset_of(fitting.fit, resized.height, height);
  const auto [rows, columns] = extent_of(source, pixels);
  const Resize resize(pixels, colours, visible_part(columns, resized.width, left, width),
                      visible_part(rows, resized.height, top, height));
  const Canvas canvas{fitting.size, fitting.channels_last, std::max<int64_t>(0, left),
                      std::max<int64_t>(0, top), fitting.pad_value};
  paint<T, kChannels>(budget, out, canvas, resize, style);
  return {float(1.0 * resized.width / source.width),
          float(1.0 * resized.height / source.height),
          float(left),
          float(top),
          float(source.width),
          float(source.height)};
}

template <class T, int kChannels>
void prepare(Context& context, T* out, float* transform, Inputs tensors, In<int64_t> shapes,
             Ints coding, int64_t sampling, bool swap_rb, In<float> levels,
             In<int32_t> source_sizes, int64_t height, int64_t width, int64_t fit,
             int64_t short_side, float pad_value, bool channels_last, int64_t max_work) {
  const Style style{static_cast<Sampling>(sampling), swap_rb, levels};
  const Fitting fitting{{height, width}, Fit(fit), short_side, pad_value, channels_last};
  WorkBudget budget(context, max_work);
  for (const Pixels& pixels : list_images(tensors, shapes, coding)) {
    Size source{pixels.height, pixels.width};
    if (source_sizes) {
      source = {source_sizes[0], source_sizes[1]};
      source_sizes += 2;
    }
    const auto row = fit_image<T, kChannels>(budget, out, pixels, source, fitting, style);
    transform = std::copy(row.begin(), row.end(), transform);
    out += kChannels * height * width;
  }
}

// Turns `count` rows into `width` columns, in the order of `out`: scattered stores to memory that
// is not in the cache cost several times more. Reads whole squares of kLanes by kLanes.
void write_columns(WorkMeter& meter, float* out, const float* rows, int64_t stride, int64_t count,
                   int64_t width) {
  for (int64_t x = 0; x < width; x += kLanes) {
    meter.count(count * kLanes);
    for (int64_t y = 0; y < count; y += kLanes) {
      simd::prefetch<kLanes * kLanes>(out + (x + kLanes) * count + y * kLanes);
      const auto columns = simd::transpose(
          simd::each<kLanes>([&](int i) { return simd::load(rows + (y + i) * stride + x); }));
      float* to = out + x * count + y;
      if (y + kLanes <= count && x + kLanes <= width) {
        simd::unrolled<kLanes>([&](int i) { simd::store(to + i * count, columns[i]); });
      } else {
        const auto part = columns;  // Only this copy has to leave the registers.
        for (int i = 0; i < std::min<int64_t>(kLanes, width - x); ++i) {
          simd::store_first(to + i * count, std::min<int64_t>(kLanes, count - y), part[i]);
        }
      }
    }
  }
}

void write_cut_out(WorkMeter& meter, float* out, const Resize& resize) {
  const int64_t height = resize.down.count, width = resize.across.count;
  // An odd number of cache lines, so that the rows do not compete for the same few.
  const int64_t stride = (divide_up(width, 16) | 1) * 16;
  const AlignedFloats planes((3 * height + kLanes) * stride);
  Resampler resampler(meter, resize);
  for (int64_t y = 0; y < height; ++y) {
    resampler.write_row(y, planes.get() + y * stride, height * stride);
  }
  write_columns(meter, out, planes.get(), stride, 3 * height, width);
}

// Box i is `windows[i]` (left, top, right, bottom) of image `owners[i]`.
void crop_boxes(Context& context, float* out, Inputs tensors, In<int64_t> shapes, Ints coding,
                int64_t sampling, bool swap_rb, In<float> levels, In<int64_t> owners,
                In<int64_t> windows, In<int64_t> offsets, int64_t boxes, int64_t height,
                int64_t max_work) {
  if (offsets[boxes] == 0) return;
  const Style style{static_cast<Sampling>(sampling), swap_rb, levels};
  const std::vector<Pixels> images = list_images(tensors, shapes, coding);
  const int64_t box_cost = 3 * height * divide_up(offsets[boxes], boxes);
  WorkBudget budget(context, max_work);
  parallel_for(context, boxes, box_cost, [&](int64_t begin, int64_t end) {
    WorkMeter meter(budget);
    for (int64_t box = begin; box < end; ++box) {
      const int64_t width = offsets[box + 1] - offsets[box];
      if (width == 0) continue;
      const In<int64_t> edges = windows + 4 * box;
      const Pixels cut = images[owners[box]].window(edges[0], edges[1], edges[2], edges[3]);
      const Resize resize(cut, style, {1.0 * cut.width / width, 0, width},
                          {1.0 * cut.height / height, 0, height});
      write_cut_out(meter, out + offsets[box] * 3 * height, resize);
    }
    meter.settle();
  });
}

void crop_boxes_to_size(Context& context, float* out, Inputs tensors, In<int64_t> shapes,
                        Ints coding, int64_t sampling, bool swap_rb, In<float> levels,
                        In<int64_t> owners, In<int64_t> windows, int64_t boxes, int64_t height,
                        int64_t width, int64_t fit, float pad_value, bool channels_last,
                        int64_t max_work) {
  const Style style{static_cast<Sampling>(sampling), swap_rb, levels};
  const Fitting fitting{{height, width}, Fit(fit), 0, pad_value, channels_last};
  const std::vector<Pixels> images = list_images(tensors, shapes, coding);
  const int64_t area = height * width;
  WorkBudget budget(context, max_work);
  for (int64_t box = 0; box < boxes; ++box, out += 3 * area) {
    const In<int64_t> edges = windows + 4 * box;
    if (edges[0] < edges[2] && edges[1] < edges[3]) {
      const Pixels cut = images[owners[box]].window(edges[0], edges[1], edges[2], edges[3]);
      fit_image<float, 3>(budget, out, cut, {cut.height, cut.width}, fitting, style);
      continue;
    }
    context.stop_if_cancelled();
    for (int c = 0; c < 3; ++c) {
      const float pad = pad_value * style.gain(c) + style.bias(c);
      for (int64_t i = 0; i < area; ++i) out[channels_last ? 3 * i + c : c * area + i] = pad;
    }
  }
}

constexpr auto prepare_image = prepare<float, 3>;
constexpr auto prepare_image_uint8 = prepare<uint8_t, 3>;
constexpr auto prepare_luma = prepare<float, 1>;
constexpr auto prepare_luma_uint8 = prepare<uint8_t, 1>;

LODSERVE_KERNEL(prepare_image);
LODSERVE_KERNEL(prepare_image_uint8);
LODSERVE_KERNEL(prepare_luma);
LODSERVE_KERNEL(prepare_luma_uint8);
LODSERVE_KERNEL(crop_boxes);
LODSERVE_KERNEL(crop_boxes_to_size);

}  // namespace
}  // namespace lodserve
