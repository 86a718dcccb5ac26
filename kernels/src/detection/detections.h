// The outputs that NMS operators share: see _detections.py for the other side.
#pragma once

#include <cstring>
#include <span>

#include "detection/candidate.h"
#include "input.h"

namespace lodserve::detection {

// Each image has `capacity` rows of its own, so that images can be written at the same time.
struct Detections {
  static constexpr int kColumns = 6;

  // `corners` are the image's `boxes` boxes.
  void write(int64_t image, std::span<const Candidate> kept, In<float> corners,
             uint32_t boxes) const {
    counts[image] = static_cast<int32_t>(kept.size());
    for (int64_t row = image * capacity; Candidate candidate : kept) {
      const uint32_t label = candidate.position() / boxes;
      const int64_t box = candidate.position() % boxes;
      float* columns = rows + row * kColumns;
      columns[0] = static_cast<float>(label);
      columns[1] = candidate.score();
      std::memcpy(columns + 2, (corners + 4 * box).address(), 4 * sizeof(float));
      indices[row++] = static_cast<int32_t>(image * boxes + box);
    }
  }

  // Closes the gaps between the images' rows, and fills in the offsets.
  void pack(int64_t images) const {
    offsets[0] = 0;
    for (int64_t image = 0; image < images; ++image) {
      const int64_t from = image * capacity, to = offsets[image], count = counts[image];
      offsets[image + 1] = to + count;
      if (from == to) continue;
      std::copy_n(rows + from * kColumns, count * kColumns, rows + to * kColumns);
      std::copy_n(indices + from, count, indices + to);
    }
  }

  float* rows;
  int32_t* indices;
  int32_t* counts;
  int64_t* offsets;
  int64_t capacity;
};

}  // namespace lodserve::detection
