// From uint8 pixels to normalised float rows. Source rows are resized across as they are needed,
// into a ring that stays in the cache, and each output row is a blend of some of those.
// A row of the ring has a vector of each of three channels in turn, so one pointer walks it.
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
        row_size_(3 * resize.across.padded),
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

  static F32 mix(F32 left, F32 right, F32 weight) { return simd::fma(right - left, weight, left); }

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
      const float* weights = resize_.across.weights.data() + resize_.across.padded;
      return yuv_->convert(y, next_y, [=](int64_t x, Rgb left, Rgb right) {
        const F32 weight = load(weights + x);
        store_three(row + 3 * x, each<3>([&](int c) { return mix(left[c], right[c], weight); }));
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
  [[gnu::noinline]] void resize_across(float* row, const std::byte* from,
                                       const std::byte* next) const {
    using namespace simd;
    const int64_t padded = resize_.across.padded, taps = resize_.across.taps;
    const int32_t* starts = resize_.across.starts.data();
    const float* weights = resize_.across.weights.data();
    const float* const end = row + row_size_;
    // Gives `use(channel, left, right)` for each channel of two taps. Grey stands for all three.
    const auto with_pair = [&](const int32_t* places, int64_t tap,
                               const auto& use) __attribute__((always_inline)) {
      for (int i = 0; tap == 0 && i < kLanes; i += 4) __builtin_prefetch(next + places[i]);
      const LaneBytes pair(from + tap * kChannels, places);
      return each<3>([&](auto c) {
        constexpr int kAt = c % kChannels;
        return use(kAt, pair.template get<kAt>(), pair.template get<kChannels + kAt>());
      });
    };
    if (resize_.is_one_pair()) {
      constexpr int kStep = Filter::kStep;
      for (weights += padded; row != end; row += 3 * kStep, starts += kStep, weights += kStep) {
        const auto mixed = [&](int x) __attribute__((always_inline)) {
          return with_pair(starts + x, 0, [&](int, F32 left, F32 right) {
            return mix(left, right, load(weights + x));
          });
        };
        const Vectors<3> first = mixed(0), second = mixed(kLanes);
        store_three(row, first);
        store_three(row + 3 * kLanes, second);
      }
      return;
    }
    for (; row != end; row += 3 * kLanes, starts += kLanes, weights += kLanes) {
      Vectors<3> sums = with_pair(starts, 0, [&](int, F32 left, F32 right) {
        return fma(right, load(weights + padded), left * load(weights));
      });
      for (int64_t tap = 2; tap < taps; tap += 2) {
        const F32 first = load(weights + tap * padded), second = load(weights + (tap + 1) * padded);
        sums = with_pair(starts, tap, [&](int c, F32 left, F32 right) {
          return fma(right, second, fma(left, first, sums[c]));
        });
      }
      store_three(row, each<3>([&](int c) { return clamped(sums[c % kChannels]); }));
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
    // Locals, which a store cannot alias, stay in registers. They go by the source's channels.
    const Style& style = resize_.style;
    const bool swaps = style.swap_rb != resize_.pixels.is_bgr();
    const int target[] = {swaps ? 2 : 0, 1, swaps ? 0 : 2};
    const auto gain = each<3>([&](int c) { return splat(style.gain(target[c])); });
    const auto bias = each<3>([&](int c) { return splat(style.bias(target[c])); });
    float* to[] = {out + target[0] * plane, out + plane, out + target[2] * plane};
    const float *first = terms_.front().row, *last = terms_.back().row;
    const auto first_gain = each<3>([&](int c) { return gain[c] * terms_.front().weight; });
    const auto last_gain = each<3>([&](int c) { return gain[c] * terms_.back().weight; });
    const std::span<const Term> terms = terms_;

    int64_t at = 0;
    const auto next_values = [&]() __attribute__((always_inline)) {
      if constexpr (kTerms > 0) {
        const auto upper = load_three(first), lower = load_three(last);
        first += 3 * kLanes;
        last += 3 * kLanes;
        return each<3>([&](int c) {
          const F32 sum = fma(upper[c], first_gain[c], bias[c]);
          return kTerms == 1 ? sum : fma(lower[c], last_gain[c], sum);
        });
      }
      Vectors<3> sums{};
      for (const Term& term : terms) {
        const auto row = load_three(term.row + at);
        sums = each<3>([&](int c) { return fma(row[c], splat(term.weight), sums[c]); });
      }
      at += 3 * kLanes;
      return each<3>(
          [&](int c) { return fma(kClamps ? clamped(sums[c]) : sums[c], gain[c], bias[c]); });
    };
    int64_t rest = resize_.across.count;
    for (; rest >= Filter::kStep; rest -= Filter::kStep) {
      const auto left = next_values(), right = next_values();
      unrolled<3>([&](int c) {
        store(to[c], left[c]);
        store(to[c] + kLanes, right[c]);
        to[c] += Filter::kStep;
      });
    }
    for (int x = 0; x < rest; x += kLanes) {
      const auto values = next_values();
      unrolled<3>([&](int c) { store_lanes(to[c] + x, lanes_for(rest - x), values[c]); });
    }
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
