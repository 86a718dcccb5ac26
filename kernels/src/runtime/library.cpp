#include "runtime/library.h"

#include <dlfcn.h>

#include <stdexcept>
#include <unordered_map>

namespace lodserve {
namespace {

// Guarded by the GIL.
std::unordered_map<std::string_view, const Kernel*> kernels;

}  // namespace

std::vector<std::string> supported_isas() {
  std::vector<std::string> isas;
#if defined(__aarch64__)
  isas.push_back("neon");
#elif defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back("avx512");
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) isas.push_back("avx2");
#endif
  isas.push_back("portable");
  return isas;
}

void open_library(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* table = library ? dlsym(library, "lodserve_kernel_table") : nullptr;
  if (!table) throw std::runtime_error(dlerror());
  kernels.clear();
  for (auto* kernel = *static_cast<const Kernel**>(table); kernel; kernel = kernel->next) {
    kernels[kernel->name] = kernel;
  }
}

const Kernel& find_kernel(std::string_view name) {
  const auto found = kernels.find(name);
  if (found == kernels.end()) throw std::invalid_argument("no kernel named " + std::string(name));
  return *found->second;
}

}  // namespace lodserve
