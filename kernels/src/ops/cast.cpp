// Each block goes through the narrowest of five wide types that holds every value of its dtype.
// That takes a third of the loops that one for each pair of dtypes would.

// Otherwise GCC keeps the branches of `saturated`, in case a comparison traps, and uses no vectors.
#if !defined(__clang__)
#pragma GCC optimize("no-trapping-math")
#endif

#include <array>
#include <cmath>
#include <limits>

#include "kernel.h"
#include "simd/half.h"
#include "simd/narrow.h"

namespace lodserve {
namespace {

using simd::Half;

constexpr int64_t kBlock = 256;

// Any byte may arrive as a bool.
enum class Bool : uint8_t {};

template <class To, class From>
To saturated(From value) {
  using Limits = std::numeric_limits<To>;
  constexpr From kLeast = Limits::min(), kBeyond = From(Limits::max() / 2 + 1) * 2;
  constexpr From kMost = kBeyond - kBeyond * std::numeric_limits<From>::epsilon() / 2;
  if constexpr (Limits::is_signed) value = value == value ? value : 0;
  const From raised = value > kLeast ? value : kLeast;
  const To result = static_cast<To>(raised < kMost ? raised : kMost);
  if constexpr (To(kMost) == Limits::max()) return result;
  return value >= kBeyond ? Limits::max() : result;
}

// Rounds to odd, so that rounding again to float16 gives what one rounding would.
float with_sticky_bit(double value) {
  constexpr uint64_t kLost = (uint64_t{1} << 29) - 1;
  const uint64_t bits = std::bit_cast<uint64_t>(value);
  return static_cast<float>(std::bit_cast<double>((bits | ((bits & kLost) + kLost)) & ~kLost));
}

template <class To, class From>
To converted(From value) {
  if constexpr (std::is_same_v<From, Bool> || std::is_same_v<To, Bool>) {
    return static_cast<To>(value != From{});
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    return saturated<To>(value);
  } else {
    return static_cast<To>(value);
  }
}

// `saturated` for whole blocks of floats, where To has 8 or 16 bits: the compiler's own vectors
// take twice the instructions. Returns how many it converted.
template <class To>
int64_t saturate_blocks(To* out, In<float> x, int64_t count) {
  using namespace simd;
  using Limits = std::numeric_limits<To>;
  constexpr int kSize = kInterleave * kLanes;
  const F32 least = splat(Limits::min()), most = splat(Limits::max());
  int64_t at = 0;
  for (; at + kSize <= count; at += kSize) {
    std::array<I32, kInterleave> integers;
    unrolled<kInterleave>([&](int i) {
      const F32 values = load(x + at + i * kLanes);
      const F32 raised = Limits::is_signed ? max(values == values ? values : F32{}, least)
                                           : (values > least ? values : least);
      integers[i] = __builtin_convertvector(min(raised, most), I32);
    });
    store_narrowed(out + at, integers);
  }
  return at;
}

using Loop = void (*)(void* out, const void* x, int64_t count);

template <class To, class From>
void convert(void* __restrict out, const void* from, int64_t count) {
  const auto x = In<From>::at(from);
  if constexpr (std::is_same_v<From, Half>) {
    simd::from_halves(static_cast<To*>(out), x, count);
  } else if constexpr (!std::is_same_v<To, Half>) {
    int64_t i = 0;
    if constexpr (std::is_same_v<From, float> && std::is_integral_v<To> && sizeof(To) <= 2) {
      i = saturate_blocks(static_cast<To*>(out), x, count);
    }
    for (; i < count; ++i) static_cast<To*>(out)[i] = converted<To>(x[i]);
  } else if constexpr (std::is_same_v<From, float>) {
    simd::to_halves(static_cast<To*>(out), x, count);
  } else {
    float floats[kBlock];
    for (int64_t at = 0; at < count; at += kBlock) {
      const int64_t size = std::min(kBlock, count - at);
      if constexpr (std::is_same_v<From, double>) {
        for (int64_t i = 0; i < size; ++i) floats[i] = with_sticky_bit(x[at + i]);
      } else {
        convert<float, From>(floats, (x + at).address(), size);
      }
      convert<Half, float>(static_cast<To*>(out) + at, floats, size);
    }
  }
}

// Between integers only the low bits count, so signed and unsigned types share a loop.
template <class To, class From>
constexpr Loop loop_for() {
  if constexpr (std::is_same_v<To, From>) {
    return nullptr;
  } else if constexpr (std::is_integral_v<To> && std::is_integral_v<From>) {
    return convert<std::make_unsigned_t<To>, std::conditional_t<sizeof(From) == 8, int64_t, From>>;
  } else {
    return convert<To, From>;
  }
}

template <class... Types>
struct Dtypes {
  // A null loop has nothing to do.
  struct Source {
    int64_t size;
    Loop widen;
    std::array<Loop, sizeof...(Types)> narrow;
  };

  template <class T>
  static constexpr Source source() {
    using Wide = std::conditional_t<
        std::is_same_v<T, Half>, float,
        std::conditional_t<sizeof(T) < 4, int32_t,
                           std::conditional_t<std::is_same_v<T, uint32_t>, int64_t, T>>>;
    return {sizeof(T), loop_for<Wide, T>(), {loop_for<Types, Wide>()...}};
  }

  static constexpr Source kSources[] = {source<Types>()...};
};

// In the order of NUMERIC, in dtypes.py.
using Numeric = Dtypes<Bool, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t,
                       uint64_t, Half, float, double>;

// Keeps memory busy during the passes that do not touch it. The addresses need not be valid.
constexpr int64_t kAhead = 2 * kBlock;
[[gnu::always_inline]] inline void prefetch(In<std::byte> from, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch((from + at).address());
}

// Pixels to floats is the commonest cast by far, and worth a loop of its own.
constexpr int64_t kUint8 = 5, kFloat32 = 10;

// The dtypes differ.
void cast(Context& context, std::byte* out, In<std::byte> x, int64_t count, int64_t from,
          int64_t to) {
  const auto& source = Numeric::kSources[from];
  const bool direct = from == kUint8 && to == kFloat32;
  const Loop widen = direct ? nullptr : source.widen;
  const Loop narrow = direct ? convert<float, uint8_t> : source.narrow[to];
  const int64_t out_size = Numeric::kSources[to].size;
  parallel_for(context, count, 1, [&](int64_t at, int64_t end) {
    if (!widen || !narrow) {
      // A store that crosses a cache line costs as much as two, so the loop starts on one.
      const int64_t head = -reinterpret_cast<uintptr_t>(out + at * out_size) % 64 / out_size;
      for (const int64_t stop : {std::min(at + head, end), end}) {
        (widen ? widen : narrow)(out + at * out_size, (x + at * source.size).address(), stop - at);
        at = stop;
      }
      return;
    }
    alignas(64) std::byte wide[kBlock * sizeof(int64_t)];
    for (; at < end; at += kBlock) {
      const int64_t size = std::min(kBlock, end - at);
      prefetch(x + (at + kAhead) * source.size, kBlock * source.size);
      prefetch(In<std::byte>(out) + (at + kAhead) * out_size, kBlock * out_size);
      widen(wide, (x + at * source.size).address(), size);
      narrow(out + at * out_size, wide, size);
    }
  });
}

LODSERVE_KERNEL(cast);

}  // namespace
}  // namespace lodserve
