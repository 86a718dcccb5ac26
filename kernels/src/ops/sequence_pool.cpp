#include <cmath>
#include <limits>

#include "kernel.h"
#include "simd/reduce.h"

namespace lodserve {
namespace {

using namespace simd;

// In the order of the declaration's choices.
enum PoolType { kAverage, kSum, kSqrt, kFirst, kLast };

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
constexpr float kLowest = -std::numeric_limits<float>::infinity();

// Neighbouring columns of one sequence: kCount vectors, each of `lanes` values.
template <int kCount>
struct Strip {
  In<float> x;
  int64_t stride;
  int lanes = kLanes;

  bool is_full() const { return kCount > 1 || lanes == kLanes; }

  [[gnu::always_inline]] F32 load(int64_t row, int vector) const {
    const In<float> from = x + (row * stride + vector * kLanes);
    return is_full() ? simd::load(from) : load_first(from, lanes, 0);
  }

  void store(float* out, int vector, F32 values) const {
    out += vector * kLanes;
    is_full() ? simd::store(out, values) : store_first(out, lanes, values);
  }
};

constexpr int kPlainRows = 64;

template <int kCount>
[[gnu::always_inline]] inline Vectors<kCount> plain_sum(Strip<kCount> strip, int64_t begin,
                                                        int64_t end) {
  Vectors<kCount> sums{};
  for (int64_t row = begin; row < end; ++row) {
    unrolled<kCount>([&](int i) { sums[i] += strip.load(row, i); });
  }
  return sums;
}

// By halves, so that the error grows slowly. Kahan's sum would turn an infinity into NaN.
template <int kCount>
Vectors<kCount> sum_of(Strip<kCount> strip, int64_t begin, int64_t end) {
  if (end - begin <= kPlainRows) return plain_sum(strip, begin, end);
  const int64_t middle = (begin + end) / 2;
  const auto low = sum_of(strip, begin, middle), high = sum_of(strip, middle, end);
  return each<kCount>([&](int i) { return low[i] + high[i]; });
}

// Its lanes add up to the sum of the first `count` of `readable` values.
[[gnu::always_inline]] inline F32 lane_sums(In<float> x, uint64_t count, int64_t readable) {
  const int64_t whole = count / kLanes;
  const int rest = count % kLanes;
  const In<float> last = x + whole * kLanes;
  const F32 tail = (whole + 1) * kLanes > readable ? load_first(last, rest, 0)
                   : lane_indices() < rest         ? load(last)
                                                   : F32{};
  const Strip<1> strip{x, kLanes};
  return (whole <= kPlainRows ? plain_sum(strip, 0, whole) : sum_of(strip, 0, whole))[0] + tail;
}

float divisor_of(int64_t length, int64_t type) {
  return type == kSum ? 1 : type == kSqrt ? std::sqrt(float(length)) : length;
}

// For rows of one value. kLanes sequences share their reduction and their division.
void sum_column(Context& context, float* out, In<float> x, In<int64_t> offsets, int64_t sequences,
                float pad_value, int64_t type) {
  if (sequences == 0) return;
  const int64_t rows = offsets[sequences];
  parallel_for(context, sequences, rows / sequences + 1, [&](int64_t first, int64_t end) {
    for (; first < end; first += kLanes) {
      const int count = lanes_for(end - first);
      Vectors<kLanes> sums;
      float divisors[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const int64_t at = first + std::min(i, count), begin = offsets[at];
        const int64_t length = i < count ? offsets[at + 1] - begin : 0;
        sums[i] = lane_sums(x + begin, length, rows - begin);
        divisors[i] = length ? divisor_of(length, type) : 0;
      }
      const F32 divisor = load(divisors);
      store_lanes(out + first, count,
                  divisor > 0 ? reduce_each(sums, kAdd) / divisor : splat(pad_value));
    }
  });
}

template <int kCount>
void max_of(float* out, int32_t* out_rows, Strip<kCount> strip, int32_t begin, int32_t end) {
  auto best = each<kCount>([](int) { return splat(kLowest); });
  std::array<I32, kCount> rows;
  rows.fill(I32{} - 1);
  // Backwards with >=, the first maximum wins even if it is -inf, and NaN never does.
  for (int32_t row = end - 1; row >= begin; --row) {
    unrolled<kCount>([&](int i) {
      const F32 values = strip.load(row, i);
      const I32 wins = values >= best[i];
      best[i] = wins ? values : best[i];
      rows[i] = wins ? I32{} + row : rows[i];
    });
  }
  unrolled<kCount>([&](int i) {
    const I32 all_nan = rows[i] < 0;
    strip.store(out, i, all_nan ? splat(kNaN) : best[i]);
    const I32 found = all_nan ? I32{} + begin : rows[i];
    std::memcpy(out_rows + i * kLanes, &found,
                sizeof(int32_t) * (kCount > 1 ? kLanes : strip.lanes));
  });
}

int64_t position_of_max(In<float> x, int64_t count) {
  const auto values_at = [&](int64_t at) {
    return count - at >= kLanes ? load(x + at) : load_first(x + at, count - at, kNaN);
  };
  F32 best = splat(kLowest);
  for (int64_t at = 0; at < count; at += kLanes) {
    const F32 values = values_at(at);
    best = values > best ? values : best;
  }
  best = reduce_lanes(best, kMax);
  for (int64_t at = 0; at < count; at += kLanes) {
    if (const uint32_t equal = bits(values_at(at) == best)) return at + std::countr_zero(equal);
  }
  return 0;
}

// Some columns of the rows `begin` to `end`, and where their results go.
struct Group {
  In<float> x;
  int64_t width, columns, begin, end, out_at;

  template <class Body>
  void for_each_strip(const Body& body) const {
    constexpr int kBlock = kInterleave * kLanes;
    int64_t at = 0;
    for (; at + kBlock <= columns; at += kBlock)
      body(Strip<kInterleave>{x + at, width}, out_at + at);
    for (; at < columns; at += kLanes) {
      body(Strip<1>{x + at, width, int(std::min<int64_t>(kLanes, columns - at))}, out_at + at);
    }
  }
};

template <class Body>
void for_each_group(Context& context, In<float> x, In<int64_t> offsets, int64_t sequences,
                    int64_t width, const Body& body) {
  if (sequences == 0 || width == 0) return;
  constexpr int64_t kColumns = 1024;
  const int64_t groups = divide_up(width, kColumns);
  const int64_t cost = (offsets[sequences] / sequences + 1) * std::min(width, kColumns);
  parallel_for(context, sequences * groups, cost, [&](int64_t item, int64_t end) {
    for (int64_t i = item / groups, at = item % groups * kColumns; item < end; ++item) {
      const int64_t columns = std::min(kColumns, width - at);
      body(Group{x + at, width, columns, offsets[i], offsets[i + 1], i * width + at});
      if ((at += columns) == width) at = 0, ++i;
    }
  });
}

void sequence_pool(Context& context, float* out, In<float> x, In<int64_t> offsets,
                   int64_t sequences, int64_t width, float pad_value, int64_t type) {
  if (width == 1 && type != kFirst && type != kLast) {
    return sum_column(context, out, x, offsets, sequences, pad_value, type);
  }
  for_each_group(context, x, offsets, sequences, width, [&](const Group& group) {
    const int64_t length = group.end - group.begin;
    const float divisor = divisor_of(length, type);
    if (length == 0) {
      std::fill_n(out + group.out_at, group.columns, pad_value);
    } else if (type == kFirst || type == kLast) {
      const In<float> row = group.x + (type == kFirst ? group.begin : group.end - 1) * width;
      std::memcpy(out + group.out_at, row.address(), group.columns * sizeof(float));
    } else {
      group.for_each_strip([&]<int kCount>(Strip<kCount> strip, int64_t at) {
        const auto sums = sum_of(strip, group.begin, group.end);
        unrolled<kCount>([&](int i) { strip.store(out + at, i, sums[i] / divisor); });
      });
    }
  });
}

void sequence_max(Context& context, float* out, int32_t* out_rows, In<float> x, In<int64_t> offsets,
                  int64_t sequences, int64_t width, float pad_value) {
  for_each_group(context, x, offsets, sequences, width, [&](const Group& group) {
    if (group.begin == group.end) {
      std::fill_n(out + group.out_at, group.columns, pad_value);
      std::fill_n(out_rows + group.out_at, group.columns, -1);
    } else if (width == 1) {
      const int64_t row = group.begin + position_of_max(x + group.begin, group.end - group.begin);
      out[group.out_at] = x[row];
      out_rows[group.out_at] = static_cast<int32_t>(row);
    } else {
      group.for_each_strip([&](auto strip, int64_t at) {
        max_of(out + at, out_rows + at, strip, group.begin, group.end);
      });
    }
  });
}

LODSERVE_KERNEL(sequence_pool);
LODSERVE_KERNEL(sequence_max);

}  // namespace
}  // namespace lodserve
