// What a kernel file includes. A kernel is a bare function that trusts its arguments, which the
// operator's declaration has checked:
//
//   void scale(Context& context, float* out, In<float> x, int64_t count, float factor) { ... }
//   LODSERVE_KERNEL(scale);
//
//   parameter        from Python
//   T*               an output buffer, aligned for T
//   In<T>            a C-contiguous array at any address, or None
//   int64_t, bool    an int
//   float, double    a float
//   Ints             a short sequence of ints, such as a shape
//   Inputs           a sequence of arrays
#pragma once

#include <algorithm>
#include <span>
#include <type_traits>
#include <utility>

#include "abi.h"
#include "input.h"

namespace lodserve {

using Ints = std::span<const int64_t>;
using Inputs = std::span<const In<std::byte>>;

constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Calls `body(begin, end)` on ranges that cover `items`. `item_cost` is roughly the number of
// elements that an item touches. The ranges never depend on the number of threads, so results
// do not either.
template <class Body>
void parallel_for(Context& context, int64_t items, int64_t item_cost, const Body& body) {
  constexpr int64_t kPartCost = 1 << 16;
  const int64_t step = std::max<int64_t>(1, kPartCost / std::max<int64_t>(1, item_cost));
  if (items <= step) {
    if (items > 0) body(int64_t{0}, items);
    return;
  }
  const auto part = [&](int64_t index) { body(index * step, std::min(items, (index + 1) * step)); };
  context.run_parts(
      divide_up(items, step),
      [](const void* state, int64_t index) { (*static_cast<decltype(&part)>(state))(index); },
      &part);
}

namespace detail {

template <class T>
constexpr ArgKind kind_of() {
  if (std::is_pointer_v<T>) return ArgKind::kOutput;
  if (std::is_integral_v<T>) return ArgKind::kInt;
  if (std::is_floating_point_v<T>) return ArgKind::kFloat;
  if (std::is_same_v<T, Ints>) return ArgKind::kInts;
  if (std::is_same_v<T, Inputs>) return ArgKind::kInputs;
  return ArgKind::kInput;
}

template <class T>
T unpack(const Arg& arg) {
  constexpr ArgKind kind = kind_of<T>();
  if constexpr (kind == ArgKind::kOutput) {
    return static_cast<T>(arg.data);
  } else if constexpr (kind == ArgKind::kInt) {
    return static_cast<T>(arg.integer);
  } else if constexpr (kind == ArgKind::kFloat) {
    return static_cast<T>(arg.real);
  } else if constexpr (kind == ArgKind::kInput) {
    return T::at(arg.data);
  } else {
    return T(static_cast<typename T::pointer>(arg.data), static_cast<size_t>(arg.integer));
  }
}

template <auto Function>
struct Registered;

template <class... Params, void (*Function)(Context&, Params...)>
struct Registered<Function> : Kernel {
  static constexpr ArgKind kKinds[] = {kind_of<Params>()...};

  explicit Registered(const char* kernel_name)
      : Kernel{kernel_name, kKinds, sizeof...(Params), call_unpacked, lodserve_kernel_table} {
    lodserve_kernel_table = this;
  }

  static void call_unpacked(Context& context, const Arg* args) {
    [&]<size_t... Index>(std::index_sequence<Index...>) {
      Function(context, unpack<Params>(args[Index])...);
    }(std::index_sequence_for<Params...>{});
  }
};

}  // namespace detail
}  // namespace lodserve

#define LODSERVE_KERNEL(function) \
  static const ::lodserve::detail::Registered<function> function##_registered(#function)
