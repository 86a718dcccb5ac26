#include "kernel.h"

namespace lodserve {
namespace {

struct Collapse {
  int64_t blank;
  bool merge_repeated;

  // Returns how many tokens are left. `out` needs room for all of them.
  template <class Token>
  int64_t operator()(Context& context, Token* out, In<Token> tokens, int64_t count) const {
    constexpr int64_t kStretch = 1 << 16;
    int64_t kept = 0, previous = blank;
    for (int64_t at = 0; at < count;) {
      if (at > 0) context.stop_if_cancelled();
      // Without a branch: which tokens stay is not predictable.
      for (const int64_t end = std::min(count, at + kStretch); at < end; ++at) {
        const Token token = out[kept] = tokens[at];
        kept += (token != blank) & (token != previous);
        if (merge_repeated) previous = token;
      }
    }
    return kept;
  }
};

template <class Token>
void align_ragged(Context& context, Token* out, int64_t* out_offsets, In<Token> tokens,
                  In<int64_t> offsets, int64_t sequences, int64_t blank, bool merge_repeated) {
  const Collapse collapse{blank, merge_repeated};
  int64_t kept = out_offsets[0] = 0;
  for (int64_t i = 0; i < sequences; ++i) {
    if (i % 1024 == 1023) context.stop_if_cancelled();
    kept += collapse(context, out + kept, tokens + offsets[i], offsets[i + 1] - offsets[i]);
    out_offsets[i + 1] = kept;
  }
}

template <class Token>
void align_padded(Context& context, Token* out, Token* out_lengths, In<Token> tokens,
                  In<int64_t> lengths, int64_t sequences, int64_t width, int64_t blank,
                  bool merge_repeated, int64_t padding) {
  const Collapse collapse{blank, merge_repeated};
  parallel_for(context, sequences, width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      Token* row = out + i * width;
      const int64_t kept = collapse(context, row, tokens + i * width, lengths[i]);
      std::fill(row + kept, row + width, static_cast<Token>(padding));
      out_lengths[i] = static_cast<Token>(kept);
    }
  });
}

constexpr auto ctc_align_int32 = align_ragged<int32_t>;
constexpr auto ctc_align_int64 = align_ragged<int64_t>;
constexpr auto ctc_align_padded_int32 = align_padded<int32_t>;
constexpr auto ctc_align_padded_int64 = align_padded<int64_t>;

LODSERVE_KERNEL(ctc_align_int32);
LODSERVE_KERNEL(ctc_align_int64);
LODSERVE_KERNEL(ctc_align_padded_int32);
LODSERVE_KERNEL(ctc_align_padded_int64);

}  // namespace
}  // namespace lodserve
