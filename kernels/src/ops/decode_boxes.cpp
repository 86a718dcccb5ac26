// Decoders of dense heads. All but yolo_box give boxes [N, M, 4] and scores [N, C, M].
#include "detection/dense_head.h"
#include "simd/math.h"

namespace lodserve {
namespace {

using namespace simd;

// The grid of one stride, and where its cells begin among those of all strides.
struct Level {
  size_t index;
  int64_t start, cells, width;
  float stride;
};

// `grids` holds a (stride, height, width) for each level.
template <class Body>
void for_each_level(Ints grids, const Body& body) {
  int64_t start = 0;
  for (size_t at = 0; at < grids.size(); at += 3) {
    const int64_t cells = grids[at + 1] * grids[at + 2];
    body(Level{at / 3, start, cells, grids[at + 2], float(grids[at])});
    start += cells;
  }
}

Quad load_planes(In<float> first, int64_t stride, int count) {
  return each<4>([&](int i) { return load_lanes(first + i * stride, count); });
}

// Rows of (box, objectness, classes). `decode(quad, cell)` gives the corners.
template <class Decode>
void decode_rows(Context& context, float* boxes, float* scores, In<float> x, Ints shape,
                 int64_t classes, const Level& level, const Decode& decode) {
  const int64_t total = shape[1], channels = shape[2];
  for_each_run(context, shape[0], level.cells, channels,
               [&](int64_t image, int64_t first, int count) {
                 const int64_t cell = level.start + first, row = image * total + cell;
                 float head[5][kRun];
                 transposed_copy(head[0], kRun, x + row * channels, channels, count, 5);
                 for (int at = 0; at < count; at += kLanes) {
                   const int lanes = lanes_for(count - at);
                   const Quad raw = load_planes(head[0] + at, kRun, lanes);
                   store_boxes(boxes + 4 * (row + at), lanes, decode(raw, first + at));
                 }
                 transposed_copy(scores + image * classes * total + cell, total,
                                 x + (row * channels + 5), channels, count, classes, head[4]);
               });
}

// Writes each cell's best score, and zeros for its other classes. An image's planes start
// `image_stride` after the last one's in `from`, which may be `scores` itself.
void keep_best_class(Context& context, float* scores, In<float> from, int64_t image_stride,
                     int64_t images, int64_t classes, int64_t cells) {
  if (images == 0 || cells == 0) return;
  // Long runs of each plane suit the prefetcher, and the best of a run still fits in L1.
  constexpr int64_t kCells = 1024;
  constexpr float kNone = -std::numeric_limits<float>::infinity();
  const int64_t runs = divide_up(cells, kCells);
  const auto keep = [&](int64_t image, int64_t first, int count) {
    F32 best[kCells / kLanes];
    I32 labels[kCells / kLanes];
    std::fill_n(best, divide_up(count, kLanes), splat(kNone));
    std::fill_n(labels, divide_up(count, kLanes), I32{});
    float* to = scores + image * classes * cells + first;
    for (int64_t label = 0; label < classes; ++label) {
      const In<float> plane = from + (image * image_stride + label * cells + first);
      const auto offer = [&](int i, F32 score) {
        const I32 better = score > best[i];
        best[i] = better ? score : best[i];
        labels[i] = better ? I32{} + int32_t(label) : labels[i];
      };
      const int whole = count / kLanes, rest = count % kLanes;
      for (int i = 0; i < whole; ++i) offer(i, load(plane + i * kLanes));
      if (rest) offer(whole, load_first(plane + whole * kLanes, rest, 0));
      std::fill_n(to + label * cells, count, 0.f);
    }
    for (int at = 0; at < count; ++at) {
      const float score = best[at / kLanes][at % kLanes];
      if (score > kNone) to[uint32_t(labels[at / kLanes][at % kLanes]) * cells + at] = score;
    }
  };
  parallel_for(context, images * runs, std::min(cells, kCells) * classes,
               [&](int64_t begin, int64_t end) {
                 for (int64_t run = begin; run < end; ++run) {
                   const int64_t first = run % runs * kCells;
                   keep(run / runs, first, int(std::min(kCells, cells - first)));
                 }
               });
}

void decode_yolov5(Context& context, float* boxes, float* scores, In<float> x, Ints shape,
                   int64_t classes, bool best_class) {
  const int64_t images = shape[0], cells = shape[1];
  decode_rows(context, boxes, scores, x, shape, classes, Level{0, 0, cells, 1, 1},
              [](const Quad& raw, int64_t) { return corners(raw[0], raw[1], raw[2], raw[3]); });
  if (best_class) keep_best_class(context, scores, scores, classes * cells, images, classes, cells);
}

void decode_yolox(Context& context, float* boxes, float* scores, In<float> x, Ints shape,
                  Ints grids) {
  for_each_level(grids, [&](const Level& level) {
    decode_rows(context, boxes, scores, x, shape, shape[2] - 5, level,
                [&](const Quad& raw, int64_t cell) {
                  const auto [column, row] = cell_positions(cell, level.width);
                  return corners((column + raw[0]) * level.stride, (row + raw[1]) * level.stride,
                                 exp(raw[2]) * level.stride, exp(raw[3]) * level.stride);
                });
  });
}

void decode_yolov8(Context& context, float* boxes, float* scores, In<float> x, Ints shape,
                   int64_t classes, bool best_class) {
  const int64_t images = shape[0], channels = shape[1], cells = shape[2];
  if (images == 0 || cells == 0) return;
  for_each_run(context, images, cells, 4, [&](int64_t image, int64_t first, int count) {
    for (int64_t cell = first; cell < first + count; cell += kLanes) {
      const int lanes = lanes_for(cells - cell);
      const Quad raw = load_planes(x + (image * channels * cells + cell), cells, lanes);
      store_boxes(boxes + 4 * (image * cells + cell), lanes,
                  corners(raw[0], raw[1], raw[2], raw[3]));
    }
  });
  if (best_class) {
    return keep_best_class(context, scores, x + 4 * cells, channels * cells, images, classes,
                           cells);
  }
  parallel_for(context, images * classes, cells, [&](int64_t plane, int64_t end) {
    while (plane < end) {
      const int64_t image = plane / classes, stop = std::min(end, (image + 1) * classes);
      const In<float> from = x + (plane + image * (channels - classes) + 4) * cells;
      std::memcpy(scores + plane * cells, from.address(), (stop - plane) * cells * sizeof(float));
      plane = stop;
    }
  });
}

// It stands alone, so that the power's constants stay in registers from class to class.
[[gnu::noinline, gnu::flatten]] void fastestdet_scores(float* to, In<float> probabilities,
                                                       const float* weights, int count,
                                                       int64_t classes, int64_t cells) {
  for (int64_t label = 0; label < classes; ++label, to += cells, probabilities += cells) {
    int64_t at = 0;
    for (; at + kInterleave * kLanes <= count; at += kInterleave * kLanes) {
      const Block scores = each([&](int i) {
        const int64_t cell = at + i * kLanes;
        return pow_two_fifths(load(probabilities + cell)) * load(weights + cell);
      });
      unrolled<kInterleave>([&](int i) { store(to + at + i * kLanes, scores[i]); });
    }
    for (; at < count; at += kLanes) {
      const int lanes = lanes_for(count - at);
      const F32 power = pow_two_fifths(load_lanes(probabilities + at, lanes));
      store_lanes(to + at, lanes, power * load(weights + at));
    }
  }
}

void decode_fastestdet(Context& context, float* boxes, float* scores, In<float> x, Ints shape,
                       float input_height, float input_width) {
  const int64_t channels = shape[1], classes = channels - 5, height = shape[2], width = shape[3];
  const int64_t cells = height * width;
  for_each_run(context, shape[0], cells, channels, [&](int64_t image, int64_t first, int count) {
    const In<float> head = x + (image * channels * cells + first);
    float weights[kRun];
    for (int at = 0; at < count; at += kLanes) {
      const int lanes = lanes_for(count - at);
      store(weights + at, pow(load_lanes(head + at, lanes), 0.6f));
      const Quad raw = load_planes(head + (cells + at), cells, lanes);
      const auto [column, row] = cell_positions(first + at, width);
      store_boxes(boxes + 4 * (image * cells + first + at), lanes,
                  corners((column + tanh(raw[0])) * (input_width / float(width)),
                          (row + tanh(raw[1])) * (input_height / float(height)),
                          sigmoid(raw[2]) * input_width, sigmoid(raw[3]) * input_height));
    }
    fastestdet_scores(scores + image * classes * cells + first, head + 5 * cells, weights, count,
                      classes, cells);
  });
}

// As in decode_distance_boxes.py.
constexpr int kMaxBins = 64;

// The mean bin of each side, weighted by the softmax of its logits: [4][bins][kLanes].
Quad expected_bins(const float* logits, int bins) {
  const auto logit = [&](int side, int bin) { return load(logits + (side * bins + bin) * kLanes); };
  Quad top = splat_block(-std::numeric_limits<float>::infinity()), total{}, moment{};
  for (int bin = 0; bin < bins; ++bin) {
    top = each<4>([&](int side) { return max(logit(side, bin), top[side]); });
  }
  for (int bin = 0; bin < bins; ++bin) {
    unrolled<4>([&](int side) {
      const F32 weight = exp_nonpositive(logit(side, bin) - top[side]);
      total[side] += weight;
      moment[side] = fma(weight, splat(float(bin)), moment[side]);
    });
  }
  return each<4>([&](int side) { return moment[side] / total[side]; });
}

void decode_distance_boxes(Context& context, float* boxes, float* scores, Inputs level_scores,
                           Inputs level_logits, Ints scores_shape, int bins, Ints grids,
                           float cell_offset) {
  const int64_t images = scores_shape[0], classes = scores_shape[1], total = scores_shape[2];
  const bool joined = level_scores.size() == 1;
  const int sides = 4 * bins;
  for_each_level(grids, [&](const Level& level) {
    const auto given = In<float>::at(level_scores[joined ? 0 : level.index].address());
    const auto logits = In<float>::at(level_logits[joined ? 0 : level.index].address());
    const auto decode = [&](int64_t image, int64_t first, int count) {
      const int64_t cell = level.start + first;
      const int64_t source = joined ? image * total + cell : image * level.cells + first;
      for (int at = 0; at < count; at += kLanes) {
        const int lanes = lanes_for(count - at);
        float columns[4 * kMaxBins * kLanes];
        if (lanes < kLanes) std::fill_n(columns, sides * kLanes, 0.f);
        transposed_copy(columns, kLanes, logits + (source + at) * sides, sides, lanes, sides);
        const Quad reach = expected_bins(columns, bins);
        const Vectors<2> position = cell_positions(first + at, level.width);
        store_boxes(boxes + 4 * (image * total + cell + at), lanes, each<4>([&](int side) {
                      const F32 center = position[side % 2] + cell_offset;
                      return (side < 2 ? center - reach[side] : center + reach[side]) *
                             level.stride;
                    }));
      }
      transposed_copy(scores + image * classes * total + cell, total, given + source * classes,
                      classes, count, classes);
    };
    for_each_run(context, images, level.cells, classes + sides, decode);
  });
}

void decode_landmark_boxes(Context& context, float* boxes, float* scores, float* keypoints,
                           Inputs level_scores, Inputs level_objectness, Inputs level_boxes,
                           Inputs level_points, Ints scores_shape, int64_t points, Ints grids) {
  const int64_t images = scores_shape[0], classes = scores_shape[1], total = scores_shape[2];
  const auto clamped = [](F32 v) { return v < 0 ? F32{} : v > 1 ? splat(1) : v; };
  for_each_level(grids, [&](const Level& level) {
    const auto decode = [&](int64_t image, int64_t first, int count) {
      const auto rows_of = [&](Inputs levels, int64_t width) {
        return In<float>::at(levels[level.index].address()) + (image * level.cells + first) * width;
      };
      const int64_t row = image * total + level.start + first;
      float* planes = scores + image * classes * total + level.start + first;
      transposed_copy(planes, total, rows_of(level_scores, classes), classes, count, classes);
      float head[4][kRun];
      transposed_copy(head[0], kRun, rows_of(level_boxes, 4), 4, count, 4);
      In<float> offset = rows_of(level_points, 2 * points);
      float* point = keypoints + 3 * points * row;
      for (int at = 0; at < count; at += kLanes) {
        const int lanes = lanes_for(count - at);
        const Quad raw = load_planes(head[0] + at, kRun, lanes);
        const auto [x, y] = cell_positions(first + at, level.width);
        store_boxes(boxes + 4 * (row + at), lanes,
                    corners((x + raw[0]) * level.stride, (y + raw[1]) * level.stride,
                            exp(raw[2]) * level.stride, exp(raw[3]) * level.stride));
        const F32 objectness = clamped(load_lanes(rows_of(level_objectness, 1) + at, lanes));
        for (int64_t label = 0; label < classes; ++label) {
          float* score = planes + label * total + at;
          store_lanes(score, lanes, pow(clamped(load_lanes(score, lanes)) * objectness, 0.5f));
        }
        for (int lane = 0; lane < lanes; ++lane) {
          for (int64_t i = 0; i < points; ++i, offset += 2, point += 3) {
            point[0] = (x[lane] + offset[0]) * level.stride;
            point[1] = (y[lane] + offset[1]) * level.stride;
            point[2] = 1;
          }
        }
      }
    };
    for_each_run(context, images, level.cells, classes + 5 + 2 * points, decode);
  });
}

// One row of scores for each of `lanes` cells, from a plane of logits for each class.
void store_class_rows(float* rows, In<float> logits, int64_t cells, int64_t classes, int lanes,
                      F32 confidence, I32 dropped) {
  for (int64_t label = 0; label < classes; label += kLanes) {
    const int count = lanes_for(classes - label);
    float tile[kLanes][kLanes];
    for (int i = 0; i < count; ++i) {
      const F32 score = confidence * sigmoid(load_lanes(logits + (label + i) * cells, lanes));
      store(tile[i], dropped ? F32{} : score);
    }
    transposed_copy(rows + label, classes, tile[0], kLanes, count, lanes);
  }
}

// The same for a few kept cells among dropped ones, whose logits need not be read.
void store_sparse_class_rows(float* rows, In<float> logits, int64_t cells, int64_t classes,
                             int lanes, F32 confidence, uint32_t kept) {
  std::fill_n(rows, lanes * classes, 0.f);
  for (; kept; kept &= kept - 1) {
    const int cell = __builtin_ctz(kept);
    float* row = rows + cell * classes;
    for (int64_t label = 0; label < classes; ++label) row[label] = logits[label * cells + cell];
    for (int64_t label = 0; label < classes; label += kLanes) {
      const int count = lanes_for(classes - label);
      store_lanes(row + label, count, confidence[cell] * sigmoid(load_lanes(row + label, count)));
    }
  }
}

void yolo_box(Context& context, float* boxes, float* scores, In<float> x, In<int32_t> image_sizes,
              Ints shape, Ints anchors, int64_t classes, float threshold, float downsample,
              bool clip, float scale, bool iou_aware, float iou_factor) {
  const int64_t height = shape[2], width = shape[3], cells = height * width;
  const int64_t per_image = std::ssize(anchors) / 2;
  const auto decode = [&](int64_t plane, int64_t first, int count) {
    const int64_t image = plane / per_image, anchor = plane % per_image;
    const In<float> start = x + image * shape[1] * cells;
    const In<float> head = start + (iou_aware * per_image + anchor * (5 + classes)) * cells;
    const float image_height = image_sizes[2 * image], image_width = image_sizes[2 * image + 1];
    const float step_x = image_width / float(width), step_y = image_height / float(height);

    for (int64_t cell = first; cell < first + count; cell += kLanes) {
      const int lanes = lanes_for(cells - cell);
      float* box_rows = boxes + (plane * cells + cell) * 4;
      float* score_rows = scores + (plane * cells + cell) * classes;

      F32 confidence = sigmoid(load_lanes(head + (4 * cells + cell), lanes));
      if (iou_aware) {
        const F32 iou = sigmoid(load_lanes(start + (anchor * cells + cell), lanes));
        confidence = pow(confidence, 1 - iou_factor) * pow(iou, iou_factor);
      }
      const I32 dropped = confidence < threshold;
      const uint32_t kept = bits(~dropped & (lane_indices() < lanes));
      if (kept == 0) {
        std::fill_n(box_rows, lanes * 4, 0.f);
        std::fill_n(score_rows, lanes * classes, 0.f);
        continue;
      }

      const Quad raw = load_planes(head + cell, cells, lanes);
      const auto [column, row] = cell_positions(cell, width);
      Quad box = corners((column + scale * sigmoid(raw[0]) - (scale - 1) / 2) * step_x,
                         (row + scale * sigmoid(raw[1]) - (scale - 1) / 2) * step_y,
                         exp(raw[2]) * (float(anchors[2 * anchor]) * step_x / downsample),
                         exp(raw[3]) * (float(anchors[2 * anchor + 1]) * step_y / downsample));
      if (clip) {
        const F32 right = splat(image_width - 1), bottom = splat(image_height - 1);
        box = {box[0] < 0 ? F32{} : box[0], box[1] < 0 ? F32{} : box[1],
               box[2] > right ? right : box[2], box[3] > bottom ? bottom : box[3]};
      }
      store_boxes(box_rows, lanes, each<4>([&](int i) { return dropped ? F32{} : box[i]; }));
      const In<float> logits = head + (5 * cells + cell);
      if (__builtin_popcount(kept) <= kLanes / 4) {
        store_sparse_class_rows(score_rows, logits, cells, classes, lanes, confidence, kept);
      } else {
        store_class_rows(score_rows, logits, cells, classes, lanes, confidence, dropped);
      }
    }
  };
  for_each_run(context, shape[0] * per_image, cells, 5 + classes, decode);
}

}  // namespace

LODSERVE_KERNEL(decode_yolov5);
LODSERVE_KERNEL(decode_yolov8);
LODSERVE_KERNEL(decode_yolox);
LODSERVE_KERNEL(decode_fastestdet);
LODSERVE_KERNEL(decode_distance_boxes);
LODSERVE_KERNEL(decode_landmark_boxes);
LODSERVE_KERNEL(yolo_box);

}  // namespace lodserve
