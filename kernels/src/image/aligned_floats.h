#pragma once

#include <cstdint>
#include <memory>

namespace lodserve::image {

// Uninitialised scratch that starts on a cache line.
class AlignedFloats {
 public:
  explicit AlignedFloats(int64_t count) : memory_(new float[count + kLine / sizeof(float)]) {}

  float* get() const {
    return memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % kLine / sizeof(float);
  }

 private:
  static constexpr size_t kLine = 64;
  std::unique_ptr<float[]> memory_;
};

}  // namespace lodserve::image
