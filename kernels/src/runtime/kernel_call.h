#pragma once

#include <nanobind/nanobind.h>

#include <forward_list>
#include <vector>

#include "abi.h"
#include "input.h"

namespace lodserve {

// A kernel bound to Python arguments. Create and destroy it with the GIL; run it without.
class KernelCall {
 public:
  KernelCall(nanobind::str name, nanobind::tuple args);

  void operator()(Context& context) const { kernel_.call(context, args_.data()); }

 private:
  struct Buffer : Py_buffer {
    Buffer(nanobind::handle object, int flags);
    Buffer(const Buffer&) = delete;
    ~Buffer() { PyBuffer_Release(this); }
  };

  Arg convert(ArgKind kind, nanobind::handle value);
  void* hold(nanobind::handle array, int flags) { return buffers_.emplace_front(array, flags).buf; }

  const Kernel& kernel_;
  std::vector<Arg> args_;
  // Lists, since args_ points into their elements.
  std::forward_list<Buffer> buffers_;
  std::forward_list<std::vector<int64_t>> int_lists_;
  std::forward_list<std::vector<In<std::byte>>> input_lists_;
};

}  // namespace lodserve
