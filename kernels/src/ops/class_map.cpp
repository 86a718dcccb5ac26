#include <vector>

#include "image/cell_axis.h"
#include "kernel.h"
#include "simd/finite.h"
#include "work.h"

namespace lodserve {
namespace {

using namespace simd;

constexpr int64_t kStepsPerImage = 256;

// One image's scores, in either layout.
struct Scores {
  In<float> data;
  int64_t channels, width, channel_stride, cell_stride;
  float threshold;

  In<float> row(int64_t channel, int64_t y) const {
    return data + (channel * channel_stride + y * width * cell_stride);
  }

  // The class of each lane. `score(channel)` gives finite values.
  template <class Score>
  I32 classify(const Score& score) const {
    F32 best = score(0);
    if (channels == 1) return (best > threshold) & 1;
    I32 classes{};
    for (int32_t channel = 1; channel < channels; ++channel) {
      const F32 scores = score(channel);
      classes = scores > best ? channel - I32{} : classes;
      best = max(scores, best);
    }
    return classes;
  }
};

template <class Place>
F32 gather(In<float> from, const Place& place) {
  F32 values{};
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = from[place(lane)];
  return finite(values);
}

// The two cells around each column of pixels. The last column repeats to fill a vector.
struct Columns {
  int64_t count;
  std::vector<int64_t> low, high;
  std::vector<float> weight;

  explicit Columns(const CellAxis& axis)
      : count(axis.pixels), low(count + kLanes), high(low.size()), weight(low.size()) {
    for (int64_t x = 0; x < count + kLanes; ++x) {
      const CellAxis::Taps taps = axis.taps(std::min(x, count - 1));
      low[x] = taps.low, high[x] = taps.high, weight[x] = taps.weight;
    }
  }
};

// A class that wins in the cells around a pixel also wins at the pixel, so scores are interpolated
// only along the borders between classes. A band is the rows of pixels between two rows of cells.
template <class Class>
class BandPainter {
 public:
  static constexpr int64_t kMostRows = 64;

  BandPainter(const Scores& scores, const Columns& columns, WorkMeter& meter)
      : scores_(scores),
        columns_(columns),
        meter_(meter),
        upper_(scores.width + kLanes),
        lower_(scores.width + kLanes),
        blends_(2 * scores.channels * kLanes) {}

  void paint(Class* out, int64_t upper_row, int64_t lower_row, std::span<const float> weights) {
    if (upper_row != upper_row_) {
      upper_row == lower_row_ ? upper_.swap(lower_) : classify_cells(upper_.data(), upper_row);
      classify_cells(lower_.data(), lower_row);
      upper_row_ = upper_row, lower_row_ = lower_row;
    }
    const int64_t width = columns_.count, rows = std::ssize(weights);
    for (int64_t x = 0; x < width;) {
      const int64_t end = end_of_one_class(x);
      if (end == width || end - x >= kLanes) {
        const auto winner = Class(upper_[columns_.low[x]]);
        for (int64_t y = 0; y < rows; ++y) std::fill_n(out + y * width + x, end - x, winner);
        x = end;
      } else {
        interpolate(out, x, weights);
        x += kLanes;
      }
    }
    meter_.count(rows * width);
  }

 private:
  void classify_cells(int32_t* classes, int64_t y) {
    const int64_t stride = scores_.cell_stride;
    for (int64_t at = 0; at < scores_.width; at += kLanes) {
      const int count = lanes_for(scores_.width - at);
      const I32 winners = scores_.classify([&](int64_t channel) {
        const In<float> cells = scores_.row(channel, y) + at * stride;
        if (stride == 1) return finite(load_lanes(cells, count));
        return gather(cells, [&](int lane) { return std::min(lane, count - 1) * stride; });
      });
      std::memcpy(classes + at, &winners, sizeof winners);
    }
    meter_.count(scores_.width * scores_.channels);
  }

  // The first column from `x` on that has a cell of another class around it.
  int64_t end_of_one_class(int64_t x) const {
    int64_t cell = columns_.low[x];
    const int32_t winner = upper_[cell];
    while (cell < scores_.width && upper_[cell] == winner && lower_[cell] == winner) ++cell;
    const int64_t* high = columns_.high.data();
    return high[x] >= cell ? x : std::lower_bound(high + x, high + columns_.count, cell) - high;
  }

  // Paints one vector of columns.
  void interpolate(Class* out, int64_t x, std::span<const float> weights) {
    typedef Class Classes __attribute__((vector_size(sizeof(Class) * kLanes)));
    const int64_t *low = &columns_.low[x], *high = &columns_.high[x], stride = scores_.cell_stride;
    const F32 right = load(&columns_.weight[x]), left = 1 - right;
    float* const blends = blends_.data();
    for (int64_t at = 0; at < 2 * scores_.channels; ++at) {
      const In<float> row = scores_.row(at / 2, at % 2 ? lower_row_ : upper_row_);
      store(blends + at * kLanes,
            gather(row, [&](int lane) { return low[lane] * stride; }) * left +
                gather(row, [&](int lane) { return high[lane] * stride; }) * right);
    }
    const int count = lanes_for(columns_.count - x);
    for (out += x; const float weight : weights) {
      const I32 winners = scores_.classify([&](int64_t channel) {
        const float* pair = blends + 2 * channel * kLanes;
        return load(pair) * (1 - weight) + load(pair + kLanes) * weight;
      });
      const Classes classes = __builtin_convertvector(winners, Classes);
      count == kLanes ? std::memcpy(out, &classes, sizeof classes)
                      : std::memcpy(out, &classes, count * sizeof(Class));
      out += columns_.count;
    }
    meter_.count(count * scores_.channels * (4 + std::ssize(weights)));
  }

  const Scores scores_;
  const Columns& columns_;
  WorkMeter& meter_;
  std::vector<int32_t> upper_, lower_;  // The classes of the band's two rows of cells.
  std::vector<float> blends_;           // Each channel's two rows of scores, at some columns.
  int64_t upper_row_ = -1, lower_row_ = -1;
};

// `shape` is [N, C, h, w] in either layout.
template <class Class>
void class_map(Context& context, Class* out, In<float> x, Ints shape, bool channels_last,
               In<float> transforms, Ints input_size, float threshold, int64_t work_limit) {
  constexpr int64_t kMostRows = BandPainter<Class>::kMostRows;
  const int64_t channels = shape[1], height = shape[2], width = shape[3];
  WorkBudget budget(context, work_limit);
  WorkMeter batch_meter(budget);
  for (int64_t image = 0; image < shape[0]; ++image) {
    const Scores scores{
        x + image * channels * height * width, channels, width, channels_last ? 1 : height * width,
        channels_last ? channels : 1,          threshold};
    const Columns columns(CellAxis::of(transforms + 6 * image, 0, width, input_size[1]));
    const CellAxis down = CellAxis::of(transforms + 6 * image, 1, height, input_size[0]);
    parallel_for(context, down.pixels, columns.count / 2, [&](int64_t y, int64_t end) {
      WorkMeter meter(budget);
      BandPainter<Class> painter(scores, columns, meter);
      while (y < end) {
        const CellAxis::Taps band = down.taps(y);
        float weights[kMostRows];
        int64_t rows = 0;
        for (; rows < std::min(kMostRows, end - y); ++rows) {
          const CellAxis::Taps taps = down.taps(y + rows);
          if (taps.low != band.low) break;
          weights[rows] = taps.weight;
        }
        painter.paint(out + y * columns.count, band.low, band.high, {weights, size_t(rows)});
        y += rows;
      }
      meter.settle();
    });
    out += down.pixels * columns.count;
    batch_meter.count(kStepsPerImage + down.pixels * columns.count);
  }
  batch_meter.settle();
}

constexpr auto class_map_uint8 = class_map<uint8_t>;
constexpr auto class_map_int32 = class_map<int32_t>;

LODSERVE_KERNEL(class_map_uint8);
LODSERVE_KERNEL(class_map_int32);

}  // namespace
}  // namespace lodserve
