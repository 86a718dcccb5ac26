// Puts the lines of each page in reading order.
#include <cmath>
#include <vector>

#include "kernel.h"

namespace lodserve {
namespace {

// Where a line starts, along the page's direction and across it. See _BYTES_PER_LINE in Python.
struct Place {
  double along, across, height;
  int64_t row;
};

void sort_for_reading(std::vector<Place>& places, In<float> corners) {
  double dx = 0, dy = 0;
  for (const Place& place : places) {
    const In<float> at = corners + 8 * place.row;
    dx += (1.0 * at[2] - at[0]) + (1.0 * at[4] - at[6]);
    dy += (1.0 * at[3] - at[1]) + (1.0 * at[5] - at[7]);
  }
  const double length = std::hypot(dx, dy);
  dx = length > 0 ? dx / length : 1;
  dy = length > 0 ? dy / length : 0;
  for (Place& place : places) {
    const In<float> at = corners + 8 * place.row;
    const double x = 0.5 * at[0] + 0.5 * at[6], y = 0.5 * at[1] + 0.5 * at[7];
    const double height = std::hypot(1.0 * at[6] - at[0], 1.0 * at[7] - at[1]);
    place = {x * dx + y * dy, y * dx - x * dy, height, place.row};
  }
  const auto by = [](double Place::* key) {
    return [key](const Place& a, const Place& b) {
      return std::pair(a.*key, a.row) < std::pair(b.*key, b.row);
    };
  };
  std::sort(places.begin(), places.end(), by(&Place::across));
  for (auto first = places.begin(); first != places.end();) {
    const auto end = std::find_if(first + 1, places.end(), [&](const Place& place) {
      return place.across - first->across > std::min(first->height, place.height) / 2;
    });
    std::sort(first, end, by(&Place::along));
    first = end;
  }
}

// `rows` gets the numbers of the rows that are `wanted`, in reading order.
void reading_order(Context& context, int64_t* rows, int64_t* kept, In<float> corners,
                   In<uint8_t> wanted, In<int64_t> offsets, int64_t pages) {
  std::vector<Place> places;
  kept[0] = 0;
  for (int64_t page = 0; page < pages; ++page, places.clear()) {
    context.stop_if_cancelled();
    for (int64_t row = offsets[page]; row < offsets[page + 1]; ++row) {
      if (wanted[row]) places.push_back({0, 0, 0, row});
    }
    sort_for_reading(places, corners);
    for (const Place& place : places) *rows++ = place.row;
    kept[page + 1] = kept[page] + places.size();
  }
}

LODSERVE_KERNEL(reading_order);

}  // namespace
}  // namespace lodserve
