// What the runtime and a kernel library know of each other.
#pragma once

#include <cstdint>

namespace lodserve {

// The thread that runs a kernel, and its means of sharing the work.
class Context {
 public:
  using Part = void (*)(const void* state, int64_t index);

  // Calls `part` once for each index below `count`, in any order and on any threads.
  virtual void run_parts(int64_t count, Part part, const void* state) = 0;

  // Throws once nobody wants the result. It reads the clock: keep it out of inner loops.
  virtual void stop_if_cancelled() const = 0;

 protected:
  ~Context() = default;
};

enum class ArgKind : char { kInput, kOutput, kInt, kFloat, kInts, kInputs };

struct Arg {
  void* data;
  int64_t integer;  // The value of a kInt, or the length of a kInts or kInputs.
  double real;
};

struct Kernel {
  const char* name;
  const ArgKind* kinds;
  int arity;
  void (*call)(Context&, const Arg*);
  const Kernel* next;
};

}  // namespace lodserve

// The head of a library's list of kernels, and the only symbol that the runtime looks up.
extern "C" __attribute__((visibility("default"))) const lodserve::Kernel* lodserve_kernel_table;
