#include "runtime/kernel_call.h"

#include "runtime/library.h"

namespace nb = nanobind;

namespace lodserve {

KernelCall::Buffer::Buffer(nb::handle object, int flags) {
  // These flags admit no strides, so an array that is not C-contiguous is refused.
  if (PyObject_GetBuffer(object.ptr(), this, flags) != 0) throw nb::python_error();
}

KernelCall::KernelCall(nb::str name, nb::tuple args) : kernel_(find_kernel(name.c_str())) {
  if (static_cast<int>(args.size()) != kernel_.arity) {
    throw nb::type_error("wrong number of kernel arguments");
  }
  args_.reserve(kernel_.arity);
  for (nb::handle value : args) args_.push_back(convert(kernel_.kinds[args_.size()], value));
}

Arg KernelCall::convert(ArgKind kind, nb::handle value) {
  switch (kind) {
    case ArgKind::kInput:
      return {value.is_none() ? nullptr : hold(value, PyBUF_SIMPLE), 0, 0};
    case ArgKind::kOutput:
      return {hold(value, PyBUF_WRITABLE), 0, 0};
    case ArgKind::kInt:
      return {nullptr, nb::cast<int64_t>(value), 0};
    case ArgKind::kFloat:
      return {nullptr, 0, nb::cast<double>(value)};
    case ArgKind::kInts: {
      auto& list = int_lists_.emplace_front();
      list.reserve(nb::len(value));
      for (nb::handle item : value) list.push_back(nb::cast<int64_t>(item));
      return {list.data(), std::ssize(list), 0};
    }
    case ArgKind::kInputs: {
      auto& list = input_lists_.emplace_front();
      for (nb::handle item : value) list.push_back(In<std::byte>::at(hold(item, PyBUF_SIMPLE)));
      return {list.data(), std::ssize(list), 0};
    }
  }
  __builtin_unreachable();
}

}  // namespace lodserve
