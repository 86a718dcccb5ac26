// Softmax of rows of a few vectors. Rows with equally many vectors run as a group: they share
// their reductions, hide each other's latency, and take the same branches.
#pragma once

#include <algorithm>
#include <cmath>

#include "ops/softmax/forms.h"
#include "simd/exp.h"
#include "simd/reduce.h"

namespace lodserve::softmax_paths {

using namespace simd;

template <class Form>
class RowGroups {
 public:
  static constexpr int kMaxVectors = LongSum::kPlainTerms;
  static constexpr int kMaxSize = kMaxVectors * kLanes;

  RowGroups(float* out, In<float> x) : out_(out), x_(x) {}

  // `size` is from 1 to kMaxSize. The row may wait until `finish`.
  void add(int64_t start, int64_t size) {
    const int leading = static_cast<uint64_t>(size - 1) / kLanes;
    rows_[leading][counts_[leading]++] = {start, size};
    if (counts_[leading] == kRows) flush(leading);
  }

  void finish() {
    for (int leading = 0; leading < kMaxVectors; ++leading) {
      if (counts_[leading] > 0) flush(leading);
    }
  }

 private:
  static constexpr int kRows = 16;

  struct Row {
    int64_t start, size;
  };

  void flush(int leading) {
    Row* rows = rows_[leading];
    int count = std::exchange(counts_[leading], 0);
    for (; count % kInterleave != 0; ++count) rows[count] = rows[0];
    (leading > 0 ? run<true> : run<false>)(out_, x_, rows, count, leading * kLanes);
  }

  // to[row] = finish(the reduction of vectors[row])
  template <class Op, class Finish>
  static void reduce_rows(float* to, F32* vectors, int count, Op op, Finish finish) {
    for (int row = count; row % kLanes != 0; ++row) vectors[row] = splat(1);
    for (int row = 0; row < count; row += kLanes) {
      store(to + row,
            finish(reduce_each(each<kLanes>([&](int i) { return vectors[row + i]; }), op)));
    }
  }

  // A row is `lead` values in whole vectors, and a last vector. If there is room, that one ends
  // with the row and overlaps its neighbour, which is cheaper than a partial load or store.
  template <bool kOverlaps>
  [[gnu::flatten]] static void run(float* out, In<float> x, const Row* rows, int count, int lead) {
    const auto load_last = [&](Row row) {
      if (kOverlaps) return load(x + (row.start + row.size - kLanes));
      return load_first(x + row.start, row.size, -INFINITY);
    };
    const auto for_each_set = [&](const auto& body) {
      for (int first = 0; first < count; first += kInterleave) {
        std::array<Row, kInterleave> set;
        unrolled<kInterleave>([&](int i) { set[i] = rows[first + i]; });
        body(first, set);
      }
    };
    if (!kOverlaps) lead = 0;
    F32 partial[kRows];
    float tops[kRows], scales[kRows];
    Block terms[kRows / kInterleave * kMaxVectors];

    for_each_set([&](int first, const auto& set) {
      Block top = each([&](int i) { return load_last(set[i]); });
      for (int at = 0; at < lead; at += kLanes) {
        top = each([&](int i) { return max(top[i], load(x + set[i].start + at)); });
      }
      unrolled<kInterleave>([&](int i) { partial[first + i] = top[i]; });
    });
    reduce_rows(tops, partial, count, kMax, [](F32 top) { return top; });

    // This pass has time to spare for memory: it fetches the output, and the rows that follow.
    In<float> next_x = x + rows[count - 1].start + lead, next_out = out + rows[0].start;
    Block* term = terms;
    const auto exponentiate = [&](const auto& shift) {
      prefetch(std::exchange(next_x, next_x + kInterleave * kLanes));
      prefetch(std::exchange(next_out, next_out + kInterleave * kLanes));
      const Block shifted = each(shift), powers = exp_nonpositive(shifted);
      unrolled<kInterleave>([&](int i) { (*term)[i] = Form::term(shifted[i], powers[i]); });
      ++term;
      return powers;
    };
    for_each_set([&](int first, const auto& set) {
      const Block top = each([&](int i) { return splat(tops[first + i]); });
      const Block last = exponentiate([&](int i) { return load_last(set[i]) - top[i]; });
      Block sum = each([&](int i) {
        const int repeated = kOverlaps ? lead + kLanes - set[i].size : 0;
        return lane_indices() >= repeated ? last[i] : F32{};
      });
      for (int at = 0; at < lead; at += kLanes) {
        const Block next =
            exponentiate([&](int i) { return load(x + set[i].start + at) - top[i]; });
        unrolled<kInterleave>([&](int i) { sum[i] += next[i]; });
      }
      unrolled<kInterleave>([&](int i) { partial[first + i] = sum[i]; });
    });
    reduce_rows(scales, partial, count, kAdd, [](F32 sum) { return Form::scale(sum); });

    term = terms;
    for_each_set([&](int first, const auto& set) {
      const Block scale = each([&](int i) { return splat(scales[first + i]); });
      const auto next = [&] {
        const Block scaled = each([&](int i) { return Form::normalized((*term)[i], scale[i]); });
        ++term;
        return scaled;
      };
      const Block last = next();
      unrolled<kInterleave>([&](int i) {
        if (kOverlaps) return store(out + set[i].start + set[i].size - kLanes, last[i]);
        store_first(out + set[i].start, set[i].size, last[i]);
      });
      for (int at = 0; at < lead; at += kLanes) {
        const Block scaled = next();
        unrolled<kInterleave>([&](int i) { store(out + set[i].start + at, scaled[i]); });
      }
    });
  }

  float* out_;
  In<float> x_;
  // Indexed by the number of vectors before a row's last.
  Row rows_[kMaxVectors][kRows];
  int counts_[kMaxVectors] = {};
};

}  // namespace lodserve::softmax_paths
