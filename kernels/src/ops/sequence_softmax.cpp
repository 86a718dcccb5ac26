#include "kernel.h"
#include "ops/softmax/long_rows.h"
#include "ops/softmax/row_groups.h"

namespace lodserve {
namespace {

using namespace softmax_paths;

// The first sequence that starts at `row` or later.
int64_t sequence_from(In<int64_t> offsets, int64_t count, int64_t row) {
  int64_t low = 0;
  for (int64_t high = count; low < high;) {
    const int64_t middle = (low + high) / 2;
    if (offsets[middle] < row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

void sequence_softmax(Context& context, float* out, In<float> x, In<int64_t> offsets,
                      int64_t count) {
  // Parts are cut by rows, since lengths may be skewed. Each takes the sequences that start in it.
  parallel_for(context, offsets[count], 1, [&](int64_t begin, int64_t end) {
    RowGroups<Probabilities> groups(out, x);
    for (int64_t i = sequence_from(offsets, count, begin); offsets[i] < end; ++i) {
      const int64_t start = offsets[i], size = offsets[i + 1] - start;
      if (size > groups.kMaxSize) {
        long_rows<Probabilities>(out + start, x + start, 1, size);
      } else if (size > 0) {
        groups.add(start, size);
      }
    }
    groups.finish();
  });
}

LODSERVE_KERNEL(sequence_softmax);

}  // namespace
}  // namespace lodserve
