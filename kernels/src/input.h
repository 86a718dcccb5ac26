#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace lodserve {

// A read-only pointer that needs no alignment: inputs are viewed where they lie in a message.
// It is null for an optional input that was left out.
template <class T>
class In {
 public:
  In() = default;
  In(const T* data) : bytes_(reinterpret_cast<const std::byte*>(data)) {}

  static In at(const void* address) {
    In input;
    input.bytes_ = static_cast<const std::byte*>(address);
    return input;
  }

  T operator[](int64_t index) const {
    T value;
    std::memcpy(&value, (*this + index).bytes_, sizeof value);
    return value;
  }

  In operator+(int64_t count) const { return at(bytes_ + count * int64_t{sizeof(T)}); }
  In& operator+=(int64_t count) { return *this = *this + count; }
  explicit operator bool() const { return bytes_ != nullptr; }
  const void* address() const { return bytes_; }

 private:
  const std::byte* bytes_ = nullptr;
};

}  // namespace lodserve
