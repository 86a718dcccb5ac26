#include "ops/softmax/along_axis.h"

namespace lodserve {
namespace {

void softmax(Context& context, float* out, In<float> x, int64_t outer, int64_t size,
             int64_t inner) {
  softmax_paths::along_axis<softmax_paths::Probabilities>(context, out, x, outer, size, inner);
}

LODSERVE_KERNEL(softmax);

}  // namespace
}  // namespace lodserve
