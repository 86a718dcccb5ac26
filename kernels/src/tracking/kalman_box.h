// A constant-velocity Kalman filter of a box's centre, width and height.
#pragma once

namespace lodserve {

// One box fills a vector on every instruction set.
using Four = float __attribute__((vector_size(16), aligned(4)));

// The four coordinates do not affect each other, so each lane is a filter of two numbers, and no
// matrix needs inverting.
class KalmanBox {
 public:
  KalmanBox() = default;

  explicit KalmanBox(Four corners) : position_(centred(corners)) {
    position_variance_ = variance(2 * kPositionNoise);
    velocity_variance_ = variance(10 * kVelocityNoise);
  }

  Four corners() const {
    const Four p = position_;
    return Four{p[0], p[1], p[0], p[1]} + Four{-p[2], -p[3], p[2], p[3]} * 0.5f;
  }

  // Equals `n` predictions of one frame each, with the noise of the box's present size.
  void predict(float n) {
    const Four drift = variance(kPositionNoise), acceleration = variance(kVelocityNoise);
    position_variance_ += 2 * n * covariance_ + n * n * velocity_variance_ + n * drift +
                          (n - 1) * n * (2 * n - 1) / 6 * acceleration;
    covariance_ += n * velocity_variance_ + (n - 1) * n / 2 * acceleration;
    velocity_variance_ += n * acceleration;
    const Four moved = position_ + n * velocity_;
    // A long gap must not shrink a box to nothing.
    const Four least = {moved[0], moved[1], position_[2] / 2, position_[3] / 2};
    position_ = moved < least ? least : moved;
  }

  void correct(Four corners) {
    const Four error = centred(corners) - position_;
    const Four total = position_variance_ + variance(kPositionNoise);
    const Four position_gain = position_variance_ / total, velocity_gain = covariance_ / total;
    position_ += position_gain * error;
    velocity_ += velocity_gain * error;
    velocity_variance_ -= velocity_gain * covariance_;
    covariance_ -= position_gain * covariance_;
    position_variance_ -= position_gain * position_variance_;
  }

  // An object that is hidden keeps moving, but its last change of size was probably the occlusion.
  void stop_growing() { velocity_[2] = velocity_[3] = 0; }

 private:
  // These are standard deviations for one frame, as shares of the box's size.
  static constexpr float kPositionNoise = 1.0f / 20, kVelocityNoise = 1.0f / 160;

  static Four centred(Four c) {
    return Four{(c[0] + c[2]) / 2, (c[1] + c[3]) / 2, c[2] - c[0], c[3] - c[1]};
  }

  Four variance(float noise) const {
    const Four deviation = Four{position_[2], position_[3], position_[2], position_[3]} * noise;
    return deviation * deviation;
  }

  Four position_{}, velocity_{}, position_variance_{}, covariance_{}, velocity_variance_{};
};

}  // namespace lodserve
