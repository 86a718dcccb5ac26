// From uint8 pixels to normalised float rows. Source rows are resized across as they are needed,
// into a ring that stays in the cache, and each output row is a blend of some of those.
#pragma once

#include <optional>

#include "image/filter.h"
#include "image/yuv.h"
#include "work.h"

namespace lodserve::image {

// Output channel c is `pixel * gain(c) + bias(c)`.
struct Style {
  Sampling sampling;
  bool swap_rb;
  In<float> levels;

  float gain(int channel) const { return levels[channel]; }
  float bias(int channel) const { return levels[3 + channel]; }
};

// YUV is resized as if it were RGB with an unused fourth byte.
inline int64_t pixel_size(const Pixels& pixels) { return pixels.is_yuv() ? 4 : pixels.channels; }

// What the threads that resize one image share.
struct Resize {
  Resize(const Pixels& source, const Style& look, const Axis& x, const Axis& y)
      : pixels(source),
        style(look),
        across(style.sampling, x, pixels.width, pixel_size(pixels)),
        down(style.sampling, y, pixels.height, 1) {
    if (pixels.is_yuv()) choose_pairs();
  }

  // Pillow clamps after each pass, and only bicubic weights can leave the range.
  bool is_one_pair() const { return across.taps == 2 && style.sampling != Sampling::kBicubic; }

  // Two taps are converted where they are used. Wider filters overlap, so the stretch of a row that
  // they cover is converted once, into a line of scratch.
  [[gnu::noinline]] void choose_pairs() {
    const int64_t first = across.starts[0] / 4;
    const int64_t end = std::min(pixels.width, across.starts[across.count - 1] / 4 + across.taps);
    const int64_t count = is_one_pair() ? across.count : divide_up(end - first, 2);
    std::vector<int64_t> columns(divide_up(count, simd::kLanes) * simd::kLanes);
    for (int64_t i = 0; i < std::ssize(columns); ++i) {
      const int64_t pair = std::min(i, count - 1);
      columns[i] = is_one_pair() ? across.starts[pair] / 4 : first + 2 * pair;
    }
    pairs.emplace(pixels, columns);
  }

  Pixels pixels;
  Style style;
  Filter across, down;
  std::optional<YuvPairs> pairs;
};

class Resampler {
 public:
  Resampler(WorkMeter& meter, const Resize& resize)
      : meter_(meter),
        resize_(resize),
        row_size_(resize.across.padded * (pixel_size(resize.pixels) == 1 ? 1 : 3)),
        slots_(std::bit_ceil<uint64_t>(
            std::min(resize.down.taps, std::max<int64_t>(4, kRingValues / row_size_)))),
        reach_(resize.across.starts[resize.across.count - 1] +
               (resize.across.taps - 2) * pixel_size(resize.pixels) + simd::LaneBytes::kCount),
        held_(slots_, -1),
        ring_((slots_ + 1) * row_size_) {
    terms_.reserve(slots_ + 1);
    meter_.count(kStepsToStart);
    if (!resize.pairs) return;
    yuv_.emplace(*resize.pairs);
    if (resize.is_one_pair()) return;
    line_.resize(std::max(reach_, resize.across.starts[0] + 8 * resize.pairs->count));
  }

  // Writes row `y`, with its channels `plane` values apart. Rows are cheapest in rising order.
  void write_row(int64_t y, float* out, int64_t plane) {
    const Filter& down = resize_.down;
    meter_.count(down.taps * row_size_);
    terms_.clear();
    const int64_t advance = down.starts[std::min(y + 1, down.count - 1)] - down.starts[y];
    for (int64_t tap = 0; tap < down.taps; ++tap) {
      if (tap > 0 && slot_of(tap) == 0) fold_terms();
      const float weight = down.weights[tap * down.padded + y];
      if (weight != 0) terms_.push_back({resized_row(down.starts[y] + tap, advance), weight});
    }
    if (resize_.style.sampling == Sampling::kBicubic) return blend<0, true>(out, plane);
    if (terms_.size() == 1) return blend<1, false>(out, plane);
    if (terms_.size() == 2) return blend<2, false>(out, plane);
    blend<0, false>(out, plane);
  }

 private:
  using F32 = simd::F32;

  struct Term {
    const float* row;
    float weight;
  };

  static constexpr int64_t kRingValues = 1 << 18;
  static constexpr int64_t kStepsToStart = 2048;

  static F32 clamped(F32 value) { return simd::min(simd::max(value, F32{}), simd::splat(255)); }

  int64_t slot_of(int64_t y) const { return y & (slots_ - 1); }

  // Meanwhile it prefetches row `y + advance`, which the next output row will need.
  const float* resized_row(int64_t y, int64_t advance) {
    const int64_t slot = slot_of(y);
    float* row = ring_.get() + slot * row_size_;
    if (std::exchange(held_[slot], y) == y) return row;

    meter_.count(resize_.across.taps * row_size_);
    const Pixels& pixels = resize_.pixels;
    const int64_t next_y = std::min(y + advance, pixels.height - 1);
    if (yuv_) {
      resize_yuv(row, y, next_y);
      return row;
    }
    // Loads run past a row, into bytes that weigh 0. Near the image's end they get a copy.
    const std::byte* from = pixels.data + y * pixels.pitch;
    const std::byte* next = pixels.data + next_y * pixels.pitch;
    if (pixels.end - from < reach_) {
      line_.resize(reach_);
      std::copy(from, pixels.end, line_.data());
      from = line_.data();
    }
    if (pixels.channels == 1) resize_across<1>(row, from, next);
    if (pixels.channels == 3) resize_across<3>(row, from, next);
    if (pixels.channels == 4) resize_across<4>(row, from, next);
    return row;
  }

  [[gnu::noinline]] void resize_yuv(float* row, int64_t y, int64_t next_y) {
    using namespace simd;
    using Rgb = const Vectors<3>&;
    if (resize_.is_one_pair()) {
      const int64_t padded = resize_.across.padded;
      const float* weights = resize_.across.weights.data();
      return yuv_->convert(y, next_y, [=](int64_t x, Rgb left, Rgb right) {
        const F32 first = load(weights + x), second = load(weights + padded + x);
        unrolled<3>(
            [&](int c) { store(row + c * padded + x, fma(right[c], second, left[c] * first)); });
      });
    }
    std::byte* to = line_.data() + resize_.across.starts[0];
    yuv_->convert(y, next_y, [=](int64_t pair, Rgb left, Rgb right) {
      // The sum is below 2^24, so it is exact.
      const auto packed = [](Rgb rgb) {
        const F32 sum = fma(rgb[2], splat(65536), fma(rgb[1], splat(256), rgb[0]));
        return F32(__builtin_convertvector(sum, I32));
      };
      unrolled<2>([&]<int kHalf>(std::integral_constant<int, kHalf>) {
        const F32 words = shuffle(packed(left), packed(right), [](int lane) {
          return lane % 2 * kLanes + (kHalf * kLanes + lane) / 2;
        });
        store_words(to + 4 * (2 * pair + kHalf * kLanes), U32(words));
      });
    });
    resize_across<4>(row, line_.data(), line_.data());
  }

  template <int kChannels>
  void resize_across(float* row, const std::byte* from, const std::byte* next) const {
    using namespace simd;
    constexpr int kPlanes = std::min(kChannels, 3);
    const int64_t padded = resize_.across.padded, taps = resize_.across.taps;
    const int32_t* starts = resize_.across.starts.data();
    const float* weights = resize_.across.weights.data();
    const auto add_pair = [&](Vectors<kPlanes>& sums, int64_t x,
                              int64_t tap) __attribute__((always_inline)) {
      for (int i = 0; tap == 0 && i < kLanes; i += 4) __builtin_prefetch(next + starts[x + i]);
      const LaneBytes pair(from + tap * kChannels, starts + x);
      const F32 left = load(weights + tap * padded + x);
      const F32 right = load(weights + (tap + 1) * padded + x);
      unrolled<kPlanes>([&](auto c) {
        const F32 first = pair.template get<c>();
        sums[c] = fma(pair.template get<kChannels + c>(), right,
                      tap == 0 ? first * left : fma(first, left, sums[c]));
      });
    };
    if (resize_.is_one_pair()) {
      for (int64_t x = 0; x < padded; x += kLanes) {
        Vectors<kPlanes> sums{};
        add_pair(sums, x, 0);
        unrolled<kPlanes>([&](int c) { store(row + c * padded + x, sums[c]); });
      }
      return;
    }
    for (int64_t x = 0; x < padded; x += kLanes) {
      Vectors<kPlanes> sums{};
      add_pair(sums, x, 0);
      for (int64_t tap = 2; tap < taps; tap += 2) add_pair(sums, x, tap);
      unrolled<kPlanes>([&](int c) { store(row + c * padded + x, clamped(sums[c])); });
    }
  }

  // Frees the ring when an output row needs more source rows than it holds.
  void fold_terms() {
    float* partial = ring_.get() + slots_ * row_size_;
    for (int64_t x = 0; x < row_size_; x += simd::kLanes) {
      F32 sum{};
      for (const Term& term : terms_) {
        sum = simd::fma(simd::load(term.row + x), simd::splat(term.weight), sum);
      }
      simd::store(partial + x, sum);
    }
    terms_.assign(1, {partial, 1});
  }

  // kTerms is the number of terms, or 0 for any.
  template <int kTerms, bool kClamps>
  void blend(float* out, int64_t plane) const {
    using namespace simd;
    // Locals, which a store cannot alias, stay in registers.
    const Style& style = resize_.style;
    const auto gain = each<3>([&](int c) { return splat(style.gain(c)); });
    const auto bias = each<3>([&](int c) { return splat(style.bias(c)); });
    const int64_t green = pixel_size(resize_.pixels) == 1 ? 0 : resize_.across.padded;
    const bool swaps = style.swap_rb != resize_.pixels.is_bgr();
    const int64_t source[] = {swaps ? 2 * green : 0, green, swaps ? 0 : 2 * green};
    const Term first = terms_.front(), last = terms_.back();
    const Term* terms = terms_.data();
    const int64_t count = kTerms ? kTerms : std::ssize(terms_), width = resize_.across.count;

    const auto values = [&](int64_t x) __attribute__((always_inline)) {
      auto sums = each<3>([&](int c) { return load(first.row + source[c] + x) * first.weight; });
      for (int64_t i = 1; i < count; ++i) {
        const Term term = kTerms == 2 ? last : terms[i];
        unrolled<3>([&](int c) {
          sums[c] = fma(load(term.row + source[c] + x), splat(term.weight), sums[c]);
        });
      }
      return each<3>(
          [&](int c) { return fma(kClamps ? clamped(sums[c]) : sums[c], gain[c], bias[c]); });
    };
    int64_t x = 0;
    for (; x + kLanes <= width; x += kLanes) {
      const auto whole = values(x);
      unrolled<3>([&](int c) { store(out + c * plane + x, whole[c]); });
    }
    if (x == width) return;
    const auto rest = values(x);
    unrolled<3>([&](int c) { store_first(out + c * plane + x, width - x, rest[c]); });
  }

  WorkMeter& meter_;
  const Resize& resize_;
  const int64_t row_size_, slots_;
  const int64_t reach_;        // How many bytes are loaded, from the start of a source row.
  std::vector<int64_t> held_;  // The source row in each slot of the ring.
  AlignedFloats ring_;
  std::vector<Term> terms_;
  std::vector<std::byte> line_;  // A source row that cannot be read where it lies.
  std::optional<YuvConverter> yuv_;
};

}  // namespace lodserve::image
