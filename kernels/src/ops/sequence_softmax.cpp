#include "kernel.h"
#include "ops/softmax/long_rows.h"

namespace lodserve {
namespace {

using namespace softmax_paths;

void sequence_softmax(Context& context, float* out, In<float> x, In<int64_t> offsets,
                      int64_t count) {
  if (count == 0) return;
  parallel_for(context, count, offsets[count] / count, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      long_row(out + offsets[i], x + offsets[i], offsets[i + 1] - offsets[i]);
    }
  });
}

LODSERVE_KERNEL(sequence_softmax);

}  // namespace
}  // namespace lodserve
