#include "ops/softmax/along_axis.h"

namespace lodserve {
namespace {

void log_softmax(Context& context, float* out, In<float> x, int64_t outer, int64_t size,
                 int64_t inner) {
  softmax_paths::along_axis<softmax_paths::Logarithms>(context, out, x, outer, size, inner);
}

LODSERVE_KERNEL(log_softmax);

}  // namespace
}  // namespace lodserve
