// Hands GCC's coverage to libFuzzer, which understands only Clang's. So the fuzzers test the
// compiler that we ship with, and share one slow sanitized build with the tests.
// Each library has its own copy. Without libFuzzer in the process, nobody reads the counts.

#include <cstdint>
#include <iterator>

namespace {

constexpr uintptr_t kBlocks = 1 << 17;
uint8_t counts[kBlocks];
uintptr_t addresses_and_flags[2 * kBlocks];  // libFuzzer needs the table, but not its contents.

}  // namespace

extern "C" {

[[gnu::weak]] void __sanitizer_cov_8bit_counters_init(uint8_t*, uint8_t*);
[[gnu::weak]] void __sanitizer_cov_pcs_init(const uintptr_t*, const uintptr_t*);

// GCC calls this in every basic block. An offset, unlike an address, is the same in every run.
void __sanitizer_cov_trace_pc() {
  const uintptr_t offset = uintptr_t(counts) - uintptr_t(__builtin_return_address(0));
  ++counts[offset / 8 % kBlocks];
}

[[gnu::constructor]] static void announce() {
  if (!__sanitizer_cov_8bit_counters_init || !__sanitizer_cov_pcs_init) return;
  __sanitizer_cov_8bit_counters_init(std::begin(counts), std::end(counts));
  __sanitizer_cov_pcs_init(std::begin(addresses_and_flags), std::end(addresses_and_flags));
}
}
