// A latency histogram. It is compiled because every call, however small, adds to five of them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace lodserve {

struct Histogram {
  explicit Histogram(std::vector<double> upper_bounds)
      : bounds(std::move(upper_bounds)), counts(bounds.size() + 1) {}

  void observe(double value) {
    ++counts[std::ranges::lower_bound(bounds, value) - bounds.begin()];
    sum += value;
  }

  const std::vector<double> bounds;
  std::vector<int64_t> counts;  // The last bucket has no upper bound.
  double sum = 0;
};

}  // namespace lodserve
