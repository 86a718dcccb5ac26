// Softmax along the vectors: for long rows, and for a long axis with a narrow one inside it.
#pragma once

#include <algorithm>
#include <cmath>

#include "ops/softmax/forms.h"
#include "simd/exp.h"
#include "simd/reduce.h"

namespace lodserve::softmax_paths {

using namespace simd;

// Planes of `count` contiguous values, of which value i belongs to slice i % inner; inner < kLanes.
// Vectors lie a whole number of periods apart, so that each lane stays with one slice.
template <class Form, class Int>
[[gnu::flatten]] void interleaved_slices(float* out, In<float> x, int64_t planes, int64_t count,
                                         Int inner) {
  const int step = kLanes / inner * inner, stride = kInterleave * step;
  const int64_t whole = std::max<int64_t>(0, count - (kLanes - step)) / stride * stride;
  const auto per_slice = [&](F32 vector, auto op) {
    return inner == 1 ? reduce_lanes(vector, op) : reduce_groups(vector, inner, op);
  };
  const auto load_block = [&](In<float> from) {
    return each([&](int i) { return load(from + i * step); });
  };
  const auto store_block = [&](float* to, const Block& values) {
    unrolled<kInterleave>([&](int i) { store(to + i * step, values[i]); });
  };
  const auto rest = [&](int64_t at) {
    return static_cast<int>(std::min<int64_t>(step, count - at));
  };

  // The first pass over a plane and the last, each as a step and an end.
  F32 highest = splat(-INFINITY), scale{};
  const auto scan = [&](In<float> from) {
    highest = max(highest, combine(load_block(from), kMax));
  };
  const auto end_scan = [&](In<float> plane) {
    for (int64_t at = whole; at < count; at += step) {
      highest = max(highest, load_first(plane + at, rest(at), -INFINITY));
    }
    return per_slice(std::exchange(highest, splat(-INFINITY)), kMax);
  };
  const auto normalize = [&](float* terms) {
    store_block(terms, normalized<Form>(load_block(terms), each([&](int) { return scale; })));
  };
  const auto end_normalize = [&](float* plane) {
    for (int64_t at = whole; at < count; at += step) {
      const F32 terms = load_first(plane + at, rest(at), 0);
      store_first(plane + at, rest(at), Form::normalized(terms, scale));
    }
  };

  // The pass between them waits on its arithmetic, and they wait on memory. So it takes along the
  // next plane's scan and the previous one's normalisation.
  const auto exponentiate = [&](auto has_previous, auto has_next) {
    const F32 top = end_scan(x);
    LongSum sum;
    for (int64_t at = 0; at < whole;) {
      F32 part{};
      for (const int64_t end = std::min(whole, at + LongSum::kPlainTerms * stride); at < end;
           at += stride) {
        prefetch(x + count + at + kPrefetchDistance);
        prefetch(In<float>(out) + at + kPrefetchDistance);
        const Block values = load_block(x + at);
        if (has_next) scan(x + count + at);
        if (has_previous) normalize(out - count + at);
        const Block shifted = each([&](int i) { return values[i] - top; });
        const Block powers = exp_nonpositive(shifted);
        store_block(out + at, Form::term(shifted, powers));
        part += combine(powers, kAdd);
      }
      sum.add(part);
    }
    for (int64_t at = whole; at < count; at += step) {
      const F32 shifted = load_first(x + at, rest(at), -INFINITY) - top;
      const F32 power = exp_nonpositive(shifted);
      store_first(out + at, rest(at), Form::term(shifted, power));
      sum.add(power);
    }
    if (has_previous) end_normalize(out - count);
    // Spare lanes overlap the next vector, which has yet to be scaled.
    scale = Form::scale(lane_indices() < step ? per_slice(sum.total(), kAdd) : splat(1));
    x += count;
    out += count;
  };

  constexpr std::true_type kYes;
  constexpr std::false_type kNo;
  for (int64_t at = 0; at < whole; at += stride) scan(x + at);
  if (planes == 1) {
    exponentiate(kNo, kNo);
  } else {
    exponentiate(kNo, kYes);
    for (int64_t plane = 2; plane < planes; ++plane) exponentiate(kYes, kYes);
    exponentiate(kYes, kNo);
  }
  for (int64_t at = 0; at < whole; at += stride) normalize(out - count + at);
  end_normalize(out - count);
}

template <class Form>
void long_rows(float* out, In<float> x, int64_t rows, int64_t size) {
  interleaved_slices<Form>(out, x, rows, size, std::integral_constant<int, 1>{});
}

}  // namespace lodserve::softmax_paths
