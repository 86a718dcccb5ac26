// The Hungarian method, by shortest augmenting paths.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "work.h"

namespace lodserve {

// `gains` is [rows, columns], with no more rows than columns, and all finite. Returns each column's
// row, or -1, such that every row has a column and the sum of their gains is greatest.
inline std::vector<int> assign(const float* gains, int rows, int columns, WorkMeter& meter) {
  std::vector<int> row_of(columns, -1), previous(columns);
  std::vector<double> row_price(rows), column_price(columns), slack(columns);
  std::vector<char> reached(columns);
  for (int start = 0; start < rows; ++start) {
    std::fill(slack.begin(), slack.end(), std::numeric_limits<double>::infinity());
    std::fill(reached.begin(), reached.end(), false);
    int column = -1;
    for (int row = start; row >= 0; row = row_of[column]) {
      meter.count(2 * columns);
      int nearest = -1;
      for (int c = 0; c < columns; ++c) {
        if (reached[c]) continue;
        const double cost = -gains[int64_t{row} * columns + c] - row_price[row] - column_price[c];
        if (cost < slack[c]) slack[c] = cost, previous[c] = column;
        // Most gains are 0, and a free column among those ties ends the search.
        const bool wins_tie = nearest >= 0 && slack[c] == slack[nearest] && row_of[c] < 0;
        if (nearest < 0 || slack[c] < slack[nearest] || wins_tie) nearest = c;
      }
      const double step = slack[nearest];
      row_price[start] += step;
      for (int c = 0; c < columns; ++c) {
        if (reached[c]) {
          row_price[row_of[c]] += step;
          column_price[c] -= step;
        } else {
          slack[c] -= step;
        }
      }
      reached[column = nearest] = true;
    }
    for (; column >= 0; column = previous[column]) {
      row_of[column] = previous[column] < 0 ? start : row_of[previous[column]];
    }
  }
  return row_of;
}

}  // namespace lodserve
