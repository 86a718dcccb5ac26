// Both decoders give boxes [N, M, 5] and scores [N, C, M].
#include "detection/dense_head.h"

namespace lodserve {
namespace {

using namespace simd;

void decode_rotated_yolov8(Context& context, float* boxes, float* scores, In<float> x,
                           int64_t images, int64_t classes, int64_t cells) {
  // Runs are long, so that each plane is read and written as a stream.
  constexpr int64_t kCells = 1024;
  if (images == 0) return;
  const int64_t runs = divide_up(cells, kCells);
  const auto decode = [&](int64_t image, int64_t first, int64_t count) {
    const In<float> head = x + (image * (classes + 5) * cells + first);
    const In<float> angles = head + (4 + classes) * cells;
    float* box = boxes + 5 * (image * cells + first);
    for (int64_t at = 0; at < count; at += kLanes) {
      const int lanes = lanes_for(count - at);
      float upright[kLanes][4];
      store_boxes(&upright[0][0], kLanes,
                  each<4>([&](int i) { return load_lanes(head + (i * cells + at), lanes); }));
      for (int lane = 0; lane < lanes; ++lane, box += 5) {
        std::memcpy(box, upright[lane], sizeof upright[lane]);
        box[4] = angles[at + lane];
      }
    }
    F32 best[kCells / kLanes];
    I32 labels[kCells / kLanes];
    std::fill_n(best, divide_up(count, kLanes), F32{});
    std::fill_n(labels, divide_up(count, kLanes), I32{});
    const auto for_each_vector = [&](const auto& body) {
      for (int32_t label = 0; label < classes; ++label) {
        for (int64_t i = 0; i < count / kLanes; ++i) body(label, i, kLanes);
        if (count % kLanes) body(label, count / kLanes, count % kLanes);
      }
    };
    for_each_vector([&](int32_t label, int64_t i, int lanes) {
      const F32 score = load_lanes(head + ((4 + label) * cells + i * kLanes), lanes);
      const I32 better = score > best[i];
      labels[i] = better ? I32{} + label : labels[i];
      best[i] = better ? score : best[i];
    });
    float* planes = scores + image * classes * cells + first;
    for_each_vector([&](int32_t label, int64_t i, int lanes) {
      store_lanes(planes + label * cells + i * kLanes, lanes, labels[i] == label ? best[i] : F32{});
    });
  };
  const int64_t cost = std::min(cells, kCells) * (classes + 5);
  parallel_for(context, images * runs, cost, [&](int64_t run, int64_t end) {
    for (; run < end; ++run) {
      const int64_t first = run % runs * kCells;
      decode(run / runs, first, std::min(kCells, cells - first));
    }
  });
}

void decode_rotated_rows(Context& context, float* boxes, float* scores, In<float> x, int64_t images,
                         int64_t classes, int64_t cells) {
  for_each_run(context, images, cells, 5 + classes, [&](int64_t image, int64_t first, int count) {
    float* planes = scores + image * classes * cells;
    for (int64_t label = 0; label < classes; ++label) {
      std::fill_n(planes + label * cells + first, count, 0.f);
    }
    for (int64_t cell = first; cell < first + count; ++cell) {
      const In<float> row = x + 7 * (image * cells + cell);
      float* box = boxes + 5 * (image * cells + cell);
      std::memcpy(box, row.address(), 4 * sizeof(float));
      box[4] = row[6];
      const float label = row[5];
      if (label >= 0 && label < float(classes) && label == float(int64_t(label))) {
        planes[int64_t(label) * cells + cell] = row[4];
      }
    }
  });
}

LODSERVE_KERNEL(decode_rotated_yolov8);
LODSERVE_KERNEL(decode_rotated_rows);

}  // namespace
}  // namespace lodserve
