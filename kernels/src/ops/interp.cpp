// Resizing. Both layouts are planes of rows of pixels: in NCHW a pixel has one channel.
#include "image/aligned_floats.h"
#include "kernel.h"
#include "simd/row_gather.h"

namespace lodserve {
namespace {

using simd::F32, simd::kLanes, simd::RowGather;

struct Axis {
  // Where output `index` reads, in float32: another precision can pick another pixel.
  float position(int64_t index) const { return step * (static_cast<float>(index) + shift) - shift; }

  double clamp(double at) const { return std::clamp<double>(at, 0, in - 1); }

  int64_t nearest(int64_t index, double rounding) const {
    return clamp(position(index) + rounding);
  }

  struct Pair {
    int64_t low, high;
    float weight;  // Of `high`.
  };

  Pair neighbours(int64_t index) const {
    const double at = clamp(position(index));
    const int64_t low = at;
    return {low, low + (at > low), static_cast<float>(at - low)};
  }

  int64_t in, out;
  float step, shift;
};

struct Resize {
  // `sizes` are the planes, the input's height and width, the output's, and a pixel's bytes.
  Resize(Context& caller, Ints sizes, float step_y, float step_x, float shift)
      : context(caller),
        planes(sizes[0]),
        y{sizes[1], sizes[3], step_y, shift},
        x{sizes[2], sizes[4], step_x, shift},
        pixel_bytes(sizes[5]) {}

  // Deals with an empty output or an unchanged size, and tells whether it was one of them.
  bool trivial(void* out, const void* in) const {
    if (planes == 0 || pixel_bytes == 0) return true;
    if (y.in != y.out || x.in != x.out) return false;
    const int64_t row = x.in * pixel_bytes;
    parallel_for(context, planes * y.in, row / 4, [&](int64_t begin, int64_t end) {
      std::memcpy(static_cast<std::byte*>(out) + begin * row,
                  static_cast<const std::byte*>(in) + begin * row, (end - begin) * row);
    });
    return true;
  }

  // Calls `body(row, first, source)` for some output rows. `first` is the first input row of the
  // plane, and `source` is the row's entry in `sources`.
  template <class Source, class Body>
  [[gnu::always_inline]] void walk(int64_t begin, int64_t end, const std::vector<Source>& sources,
                                   const Body& body) const {
    for (int64_t row = begin, first = begin / y.out * y.in, at = begin % y.out; row < end; ++row) {
      body(row, first, sources[at]);
      if (++at == y.out) at = 0, first += y.in;
    }
  }

  // Calls `body(index)` for each entry of a table, which may have millions.
  template <class Body>
  void tabulate(int64_t count, const Body& body) const {
    constexpr int64_t kStretch = 1 << 16;
    for (int64_t index = 0; index < count;) {
      if (index > 0) context.stop_if_cancelled();
      for (const int64_t end = std::min(count, index + kStretch); index < end; ++index) body(index);
    }
  }

  // Gathers, for each word of an output row, that word of the input pixel `source(column)`.
  template <class Word = uint32_t, int kCount = kLanes, class Source>
  RowGather<Word, kCount> gather(const Source& source) const {
    const int64_t words = pixel_bytes / sizeof(Word);
    std::vector<int32_t> places(x.out * words);
    tabulate(x.out, [&](int64_t column) {
      const int64_t first = source(column) * words;
      for (int64_t word = 0; word < words; ++word) places[column * words + word] = first + word;
    });
    return {std::move(places), x.in * words};
  }

  Context& context;
  int64_t planes;
  Axis y, x;
  int64_t pixel_bytes;
};

// Fills kRows rows of `bytes` bytes with make(0), make(1), ..., of which the last may be cut short.
template <int kRows = 1, class Make>
[[gnu::always_inline]] inline void fill(void* to, int64_t bytes, const Make make) {
  constexpr int64_t kSize = sizeof make(0);
  std::byte* next = static_cast<std::byte*>(to);
  for (int64_t index = 0; index < bytes / kSize; ++index, next += kSize) {
    const auto value = make(index);
    for (int row = 0; row < kRows; ++row) std::memcpy(next + row * bytes, &value, kSize);
  }
  if (bytes % kSize != 0) {
    const auto value = make(bytes / kSize);
    for (int row = 0; row < kRows; ++row) std::memcpy(next + row * bytes, &value, bytes % kSize);
  }
}

inline F32 mix(F32 low, F32 high, F32 weight) {
  return simd::fma(high, weight, low * (1 - weight));
}

void mix_rows(float* out, In<float> low, In<float> high, float weight, int64_t count) {
  using simd::load, simd::load_first;
  const F32 weights = simd::splat(weight);
  int64_t at = 0;
#pragma GCC unroll 4
  for (; at + kLanes <= count; at += kLanes) {
    simd::store(out + at, mix(load(low + at), load(high + at), weights));
  }
  if (const int rest = count - at) {
    const F32 last = mix(load_first(low + at, rest, 0), load_first(high + at, rest, 0), weights);
    simd::store_first(out + at, rest, last);
  }
}

// Resizes one row.
class Stretch {
 public:
  explicit Stretch(const Resize& resize)
      : x_(resize.x), channels_(resize.pixel_bytes / sizeof(float)) {
    if (channels_ >= kManyChannels) return;
    weights_.resize(divide_up(x_.out * channels_, kLanes));
    // A vector of left neighbours, and then one of right ones. Spare lanes repeat the last pixel.
    std::vector<int32_t> places(2 * kLanes * weights_.size());
    const auto place = [&](uint64_t at, Axis::Pair pair, int64_t channel) {
      int32_t* low = &places[at + at / kLanes * kLanes];
      low[0] = pair.low * channels_ + channel;
      low[kLanes] = pair.high * channels_ + channel;
      weights_[at / kLanes][at % kLanes] = pair.weight;
    };
    resize.tabulate(x_.out, [&](int64_t column) {
      const Axis::Pair pair = x_.neighbours(column);
      for (int64_t c = 0; c < channels_; ++c) place(column * channels_ + c, pair, c);
    });
    for (size_t at = x_.out * channels_; at % kLanes != 0; ++at) {
      place(at, x_.neighbours(x_.out - 1), 0);
    }
    neighbours_ = {std::move(places), x_.in * channels_};
  }

  void operator()(float* out, In<float> row) const {
    if (channels_ < kManyChannels) {
      return neighbours_.with_picker([&, weights = weights_.data()](const auto pick) {
        fill(out, x_.out * channels_ * sizeof(float), [=](int64_t i) {
          return mix(F32(pick(row.address(), 2 * i)), F32(pick(row.address(), 2 * i + 1)),
                     weights[i]);
        });
      });
    }
    for (int64_t column = 0; column < x_.out; ++column, out += channels_) {
      const auto [low, high, weight] = x_.neighbours(column);
      mix_rows(out, row + low * channels_, row + high * channels_, weight, channels_);
    }
  }

 private:
  static constexpr int kManyChannels = 16;

  Axis x_;
  int64_t channels_;
  RowGather<> neighbours_{{}, 0};
  std::vector<F32> weights_;
};

void bilinear_interp(Context& context, float* out, In<float> in, Ints sizes, float step_y,
                     float step_x, bool half_pixel) {
  const Resize resize(context, sizes, step_y, step_x, half_pixel ? 0.5f : 0.0f);
  if (resize.trivial(out, in.address())) return;
  const Axis y = resize.y;
  const int64_t channels = resize.pixel_bytes / sizeof(float);
  const int64_t in_row = resize.x.in * channels, out_row = resize.x.out * channels;
  const Stretch stretch(resize);
  std::vector<Axis::Pair> pairs(y.out);
  resize.tabulate(y.out, [&](int64_t row) { pairs[row] = y.neighbours(row); });

  // Stretching costs more than mixing, so it is done on the side that has fewer rows.
  const auto mix_then_stretch = [&](int64_t begin, int64_t end) {
    std::vector<float> mixed(in_row);
    resize.walk(begin, end, pairs, [&](int64_t row, int64_t first, Axis::Pair pair) {
      const In<float> low = in + (first + pair.low) * in_row;
      if (pair.low == pair.high) return stretch(out + row * out_row, low);
      mix_rows(mixed.data(), low, low + in_row, pair.weight, in_row);
      stretch(out + row * out_row, mixed.data());
    });
  };
  const auto stretch_then_mix = [&](int64_t begin, int64_t end) {
    // The last even row and the last odd one, since a pair has at most one of each.
    const image::AlignedFloats kept(2 * out_row);
    int64_t kept_rows[2] = {-1, -1};
    const auto stretched = [&](int64_t row) {
      float* values = kept.get() + row % 2 * out_row;
      if (std::exchange(kept_rows[row % 2], row) != row) stretch(values, in + row * in_row);
      return values;
    };
    resize.walk(begin, end, pairs, [&](int64_t row, int64_t first, Axis::Pair pair) {
      mix_rows(out + row * out_row, stretched(first + pair.low), stretched(first + pair.high),
               pair.weight, out_row);
    });
  };
  // A part starts with no rows kept, so parts are made long, but not too long to cancel.
  const int64_t rows = resize.planes * y.out;
  const int64_t cost = std::max(std::min(out_row, int64_t{1} << 10), out_row / 32);
  if (y.out < y.in && in_row <= 8 * out_row) {
    parallel_for(context, rows, cost, mix_then_stretch);
  } else {
    parallel_for(context, rows, cost, stretch_then_mix);
  }
}

// Writes a row of `bytes` bytes for each offset into `plane`. `stretch(to, from, twice)` writes a
// row and perhaps the next, because a short row costs less to store twice than to copy.
template <class StretchRow>
[[gnu::noinline]] void repeat_rows(std::byte* to, int64_t bytes, In<std::byte> plane, Ints offsets,
                                   StretchRow stretch) {
  for (auto at = offsets.begin(); at != offsets.end();) {
    const int64_t offset = *at++;
    const auto repeats = [&] { return at != offsets.end() && *at == offset; };
    if (!repeats()) {
      stretch(to, plane + offset, std::false_type{});
      to += bytes;
      continue;
    }
    stretch(to, plane + offset, std::true_type{});
    for (++at, to += 2 * bytes; repeats(); ++at, to += bytes) std::memcpy(to, to - bytes, bytes);
  }
}

void nearest_interp(Context& context, std::byte* out, In<std::byte> in, Ints sizes, float step_y,
                    float step_x, bool round) {
  const Resize resize(context, sizes, step_y, step_x, 0);
  if (resize.trivial(out, in.address())) return;
  const Axis y = resize.y, x = resize.x;
  const double rounding = round ? 0.5 : 0;
  const int64_t pixel = resize.pixel_bytes, in_row = x.in * pixel, out_row = x.out * pixel;
  const auto source = [&](int64_t column) { return x.nearest(column, rounding); };
  std::vector<int64_t> sources(y.out);
  resize.tabulate(y.out, [&](int64_t row) { sources[row] = y.nearest(row, rounding) * in_row; });

  const auto each_row = [&](const auto& stretch) {
    parallel_for(context, resize.planes * y.out, out_row / 4, [&](int64_t row, int64_t end) {
      for (int64_t plane = row / y.out, first = row % y.out; row < end; ++plane, first = 0) {
        const int64_t count = std::min(y.out - first, end - row);
        repeat_rows(out + row * out_row, out_row, in + plane * y.in * in_row,
                    Ints(sources).subspan(first, count), stretch);
        row += count;
      }
    });
  };
  const auto by_vectors = [&](const auto& gather) {
    gather.with_picker([&](const auto pick) {
      each_row([=](std::byte* to, In<std::byte> row, auto twice) {
        fill<1 + twice>(to, out_row, [=](int64_t vector) { return pick(row.address(), vector); });
      });
    });
  };
  // A constant `size` turns each copy into a move or two.
  const auto by_pixels = [&](auto size) {
    std::vector<int32_t> offsets(x.out);
    resize.tabulate(x.out, [&](int64_t column) { offsets[column] = source(column) * size; });
    each_row([&](std::byte* to, In<std::byte> row, bool twice) {
      for (const int32_t offset : offsets) {
        std::memcpy(to, (row + offset).address(), size);
        to += size;
      }
      if (twice) std::memcpy(to, to - out_row, out_row);
    });
  };

  if (pixel >= 32) return by_pixels(pixel);
  if (pixel == 12 && x.in > 3 * x.out) return by_pixels(std::integral_constant<int, 12>{});
  if (pixel == 3 && x.in > 3 * x.out) return by_pixels(std::integral_constant<int, 3>{});
  if (pixel % 4 == 0) return by_vectors(resize.gather(source));
  by_vectors(resize.gather<uint8_t, 16>(source));
}

LODSERVE_KERNEL(bilinear_interp);
LODSERVE_KERNEL(nearest_interp);

}  // namespace
}  // namespace lodserve
