// A bin's samples form a grid, so their mean is a weighted sum of cells, and each weight is a
// row's times a column's. The work then depends on the cells that a bin touches, however many
// samples it has. Channels share the weights, and fill the vectors.
#include <cmath>
#include <memory>
#include <vector>

#include "kernel.h"
#include "simd/transposed_copy.h"
#include "work.h"

namespace lodserve {
namespace {

using simd::F32, simd::kLanes;

constexpr int kGroup = 16;  // Channels that are pooled together.
constexpr int kGroupVectors = kGroup / kLanes;
using Group = simd::Vectors<kGroupVectors>;

struct Tap {
  int64_t cell;
  float weight;
};

// The taps along one axis, for each bin of several ROIs.
class AxisTaps {
 public:
  AxisTaps(int64_t cells, int64_t bins, int64_t sampling_ratio, float scale, bool aligned)
      : cells_(cells), bins_(bins), ratio_(sampling_ratio), scale_(scale), aligned_(aligned) {}

  // Returns the number of taps that the ROI has.
  int64_t add_roi(float low, float high) {
    const size_t before = taps_.size();
    const float shift = aligned_ ? 0.5f : 0.0f, start = low * scale_ - shift;
    float extent = high * scale_ - shift - start;
    if (!aligned_ && extent < 1) extent = 1;
    const double samples = ratio_ > 0 ? static_cast<double>(ratio_) : std::ceil(extent / bins_);
    const bool sampled = samples > 0 && std::isfinite(start) && std::isfinite(extent);
    const double size = double{extent} / bins_;
    for (int64_t bin = 0; bin < bins_; ++bin) {
      // An inverted bin has the same samples as its mirror image.
      if (sampled) add_bin(start + size * (bin + (size < 0)), std::abs(size) / samples, samples);
      ends_.push_back(taps_.size());
    }
    return taps_.size() - before;
  }

  std::span<const Tap> of(int64_t roi, int64_t bin) const {
    const size_t* ends = &ends_[roi * bins_ + bin];
    return {taps_.data() + ends[0], taps_.data() + ends[1]};
  }

  int64_t size() const { return taps_.size() + ends_.size(); }

  void clear() {
    taps_.clear();
    ends_.resize(1);
  }

 private:
  // The samples between two cells act as one at their mean, so they are counted and not visited.
  // Counts are doubles: they can exceed any integer.
  void add_bin(double start, double step, double samples) {
    const auto position = [&](double sample) { return start + (sample + 0.5) * step; };
    const auto count_below = [&](double edge, bool or_at) {
      if (step == 0) return start < edge || (or_at && start == edge) ? samples : 0;
      const double sample = (edge - start) / step - 0.5;
      return std::clamp(or_at ? std::floor(sample) + 1 : std::ceil(sample), 0.0, samples);
    };
    const double last = cells_ - 1, end = count_below(cells_, true);
    double cell = -2;
    for (double first = count_below(-1, false); first < end;) {
      cell = std::clamp(std::floor(position(first)), cell + 1, last);
      const double next = cell == last ? end : std::max(first, count_below(cell + 1, false));
      const double share = (next - first) / samples;
      const double mean = position((first + next - 1) / 2);
      const double beyond = cell < 0 || cell == last ? 0 : std::clamp(mean - cell, 0.0, 1.0);
      add_tap(std::max(cell, 0.0), share * (1 - beyond));
      add_tap(cell + 1, share * beyond);
      first = next;
    }
  }

  void add_tap(int64_t cell, float weight) {
    if (weight == 0) return;
    if (taps_.size() > ends_.back() && taps_.back().cell == cell) {
      taps_.back().weight += weight;
    } else {
      taps_.push_back({cell, weight});
    }
  }

  int64_t cells_, bins_, ratio_;
  float scale_;
  bool aligned_;
  std::vector<Tap> taps_;
  std::vector<size_t> ends_{0};
};

// Some consecutive ROIs of one image.
struct Batch {
  static constexpr int64_t kTapsBetweenChecks = 1 << 18;

  // Pools up to kGroup channels into `out`. `read(cell)` gives their values at a cell of the map.
  template <class Read>
  void pool(Context& context, float* out, int64_t channels, const Read& read) const {
    constexpr int64_t kTile = 64;
    const int64_t bins = pooled_height * pooled_width;
    Group tile[kTile];
    int64_t taps = 0;
    for (int64_t roi = 0; roi < rois; ++roi, out += roi_stride) {
      for (int64_t first = 0, y = 0, x = 0; first < bins; first += kTile) {
        const int64_t count = std::min(kTile, bins - first);
        for (int64_t bin = 0; bin < count; ++bin) {
          const std::span<const Tap> down = rows.of(roi, y), across = columns.of(roi, x);
          const int64_t reads = down.size() * across.size();
          tile[bin] = reads > kTapsBetweenChecks ? long_sum(context, down, across, read)
                                                 : weighted_sum(down, across, read);
          taps += 1 + reads;
          if (++x == pooled_width) x = 0, ++y;
        }
        simd::transposed_copy(out + first, bins, In<float>::at(tile), kGroup, count, channels);
        if (taps > kTapsBetweenChecks) {
          context.stop_if_cancelled();
          taps = 0;
        }
      }
    }
  }

  template <class Read>
  [[gnu::noinline]] Group long_sum(Context& context, std::span<const Tap> down,
                                   std::span<const Tap> across, const Read& read) const {
    int64_t taps = 0;
    return weighted_sum(down, across, [&](int64_t cell) {
      if (++taps % kTapsBetweenChecks == 0) context.stop_if_cancelled();
      return read(cell);
    });
  }

  template <class Read>
  Group weighted_sum(std::span<const Tap> down, std::span<const Tap> across,
                     const Read& read) const {
    const auto add = [](Group& sum, const Group& values, float weight) {
      simd::unrolled<kGroupVectors>(
          [&](int i) { sum[i] = simd::fma(values[i], simd::splat(weight), sum[i]); });
    };
    Group total{};
    for (const Tap& row : down) {
      Group sum{};
      for (const Tap& column : across) {
        add(sum, read(row.cell * width + column.cell), column.weight);
      }
      add(total, sum, row.weight);
    }
    return total;
  }

  // `reads` is how many cells the ROIs read in each channel.
  void pool_group(Context& context, float* out, In<float> maps, int64_t channels,
                  int64_t reads) const {
    const int64_t cells = height * width;
    // The copy is as large as a whole group, which a few channels of a huge map do not justify.
    if (reads > cells / 2 && channels >= (cells <= 1 << 18 ? kGroup / 4 : kGroup)) {
      // Enough reads to pay for a copy in which a cell's channels lie side by side.
      const auto copy = std::make_unique_for_overwrite<Group[]>(cells);
      if (channels < kGroup) std::fill_n(copy.get(), cells, Group{});
      simd::transposed_copy(reinterpret_cast<float*>(copy.get()), kGroup, maps, cells, channels,
                            cells);
      return pool(context, out, channels, [&](int64_t cell) -> const Group& { return copy[cell]; });
    }
    std::array<int64_t, kGroup> starts;
    for (int64_t i = 0; i < kGroup; ++i) starts[i] = std::min(i, channels - 1) * cells;
    pool(context, out, channels, [&](int64_t cell) {
      return simd::each<kGroupVectors>([&](int i) {
        return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
          return F32{maps[starts[i * kLanes + kLane] + cell]...};
        }(std::make_integer_sequence<int, kLanes>{});
      });
    });
  }

  int64_t height, width, pooled_height, pooled_width, roi_stride;
  AxisTaps rows, columns;
  int64_t rois = 0;
};

void roi_align(Context& context, float* out, In<float> x, In<float> corners, In<int64_t> offsets,
               Ints shape, int64_t pooled_height, int64_t pooled_width, float scale,
               int64_t sampling_ratio, bool aligned, int64_t max_work) {
  const int64_t images = shape[0], channels = shape[1], height = shape[2], width = shape[3];
  if (channels == 0 || offsets[images] == 0) return;
  const int64_t bins = pooled_height * pooled_width, cells = height * width;
  if (cells == 0) {
    std::fill_n(out, offsets[images] * channels * bins, 0.0f);
    return;
  }
  // Batches bound the memory that taps take.
  const int64_t most_taps = std::clamp<int64_t>(cells, 1 << 17, 1 << 20);
  constexpr int64_t kStepsPerTap = 32;
  WorkBudget budget(context, max_work);
  Batch batch{height,
              width,
              pooled_height,
              pooled_width,
              channels * bins,
              {height, pooled_height, sampling_ratio, scale, aligned},
              {width, pooled_width, sampling_ratio, scale, aligned}};
  for (int64_t image = 0, roi = 0; image < images; ++image) {
    while (roi < offsets[image + 1]) {
      context.stop_if_cancelled();
      float* first_out = out + roi * batch.roi_stride;
      batch.rows.clear();
      batch.columns.clear();
      int64_t reads = 0;
      for (batch.rois = 0;
           roi < offsets[image + 1] && batch.rows.size() + batch.columns.size() < most_taps;
           ++batch.rois, ++roi) {
        const In<float> box = corners + 4 * roi;
        reads += batch.rows.add_roi(box[1], box[3]) * batch.columns.add_roi(box[0], box[2]);
      }
      const int64_t cost = kGroup * (reads + batch.rois * bins);
      const int64_t groups = divide_up(channels, kGroup);
      budget.foresee(1.0 * groups * cost);  // As an integer, it might overflow.
      budget.spend(groups * cost + kStepsPerTap * (batch.rows.size() + batch.columns.size()));
      parallel_for(context, groups, cost, [&](int64_t begin, int64_t end) {
        for (int64_t channel = begin * kGroup; channel < end * kGroup; channel += kGroup) {
          batch.pool_group(context, first_out + channel * bins,
                           x + (image * channels + channel) * cells,
                           std::min<int64_t>(kGroup, channels - channel), reads);
        }
      });
    }
  }
}

LODSERVE_KERNEL(roi_align);

}  // namespace
}  // namespace lodserve
