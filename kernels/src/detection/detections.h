// The outputs that NMS operators share: see _detections.py for the other side.
#pragma once

#include <cstring>
#include <span>

#include "detection/candidate.h"
#include "input.h"

namespace lodserve::detection {

// Where an image's candidates have their boxes, among `all` those of the batch.
struct ImageBoxes {
  uint32_t label(Candidate candidate) const { return candidate.position() / count; }
  int64_t index(Candidate candidate) const {
    return first + candidate.position() % count * box_stride + label(candidate) * class_stride;
  }
  In<float> corners(Candidate candidate) const { return all + 4 * index(candidate); }

  In<float> all;
  int64_t first;
  uint32_t count;                            // For each class.
  int64_t box_stride = 1, class_stride = 0;  // By default the classes share their boxes.
};

// Each image has rows of its own, so that images can be written at the same time: `capacity` of
// them, unless `starts` says where each image's begin.
struct Detections {
  static constexpr int kColumns = 6;

  int64_t start(int64_t image) const { return starts ? starts[image] : image * capacity; }

  void write(int64_t image, std::span<const Candidate> kept, const ImageBoxes& boxes) const {
    counts[image] = static_cast<int32_t>(kept.size());
    for (int64_t row = start(image); Candidate candidate : kept) {
      float* columns = rows + row * kColumns;
      columns[0] = static_cast<float>(boxes.label(candidate));
      columns[1] = candidate.score();
      std::memcpy(columns + 2, boxes.corners(candidate).address(), 4 * sizeof(float));
      indices[row++] = static_cast<int32_t>(boxes.index(candidate));
    }
  }

  // `corners` are the image's `boxes` boxes, in a batch whose images all have that many.
  void write(int64_t image, std::span<const Candidate> kept, In<float> corners,
             uint32_t boxes) const {
    write(image, kept, {corners + -4 * image * boxes, image * boxes, boxes});
  }

  // Closes the gaps between the images' rows, and fills in the offsets.
  void pack(int64_t images) const {
    offsets[0] = 0;
    for (int64_t image = 0; image < images; ++image) {
      const int64_t from = start(image), to = offsets[image], count = counts[image];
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
  In<int64_t> starts{};
};

}  // namespace lodserve::detection
