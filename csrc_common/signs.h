// A leaky ReLU with a gain and a clamp, and the two bits for each element that its derivatives need. `ops/_signs.py`
// defines both. Each device's `sign_bits.h` moves those bits to and from memory.
//
// `V` is a float or a double, or on a CPU a vector of them.
#pragma once

#include <cmath>
#include <limits>
#include <optional>

#include "index.h"

namespace accelops {

constexpr int kSignGroup = 8;  // elements share two bytes: one of `negative` bits, and then one of `clamped` bits

// A bool, or a vector with all bits set in the lanes where it holds.
template <class V>
using Mask = decltype(V{} < V{});

template <class M>
struct Signs {
  M negative, clamped;
};

template <class V>
DEVICE V magnitude(V value) {
  if constexpr (std::is_floating_point_v<V>) {
    return std::fabs(value);
  } else {
    return V(Mask<V>(value) & ~Mask<V>(-V{}));
  }
}

// `size` must not be negative.
template <class V>
DEVICE V with_sign_of(V other, V size) {
  if constexpr (std::is_floating_point_v<V>) {
    return std::copysign(size, other);
  } else {
    return V(Mask<V>(size) | (Mask<V>(other) & Mask<V>(-V{})));
  }
}

template <class S>
class Clamp {
 public:
  // Without a clamp the limit is NaN, which not even an infinity reaches.
  explicit Clamp(std::optional<double> limit)
      : limit_(limit ? std::fabs(S(*limit)) : std::numeric_limits<S>::quiet_NaN()) {}

  template <class V>
  DEVICE Mask<V> reached_by(V y) const {
    return magnitude(y) >= limit_;
  }

  // A NaN stays.
  template <class V>
  DEVICE V of(V y) const {
    if constexpr (std::is_floating_point_v<V>) {
      return reached_by(y) ? with_sign_of(y, limit_) : y;
    } else {  // These become a minimum and a maximum.
      const V high = limit_ - V{}, low = -high;
      const V capped = high < y ? high : y;
      return low > capped ? low : capped;
    }
  }

 private:
  S limit_;
};

template <class S>
class Leaky {
 public:
  Leaky(double slope, double gain, std::optional<double> clamp)
      : left_(S(slope * gain)),
        right_(S(gain)),
        floor_(slope ? -std::numeric_limits<S>::infinity() : 0),
        clamp_(clamp) {}

  // A NaN stays, and sets neither bit.
  template <class V>
  DEVICE V of(V t, Signs<Mask<V>>& signs) const {
    signs.negative = t <= S(0);
    V y;
    if constexpr (std::is_floating_point_v<V>) {  // A GPU multiplies twice as fast as it selects.
      const V below = std::fmax(t, floor_) * left_, above = t * right_;
      y = signs.negative ? below : above;
    } else {
      const V floor = floor_ - V{};
      y = (floor > t ? floor : t) * slope_at<V>(signs.negative);
    }
    signs.clamped = clamp_.reached_by(y);
    return clamp_.of(y);
  }

  // Where the derivative is 0 so is the result, whatever `change` is.
  template <class V, class M>
  DEVICE V times_derivative(V change, Signs<M> signs) const {
    if constexpr (std::is_floating_point_v<V>) {
      const V below = change * left_, above = change * right_;
      const V scaled = signs.negative ? below : above;
      return signs.clamped | (floor_ == 0 ? signs.negative : 0) ? 0 : scaled;
    } else {
      const Mask<V> flat = signs.clamped | (signs.negative & (V{} == floor_));
      return flat ? V{} : change * slope_at<V>(signs.negative);
    }
  }

 private:
  template <class V>
  DEVICE V slope_at(Mask<V> negative) const {
    return negative ? left_ - V{} : right_ - V{};
  }

  S left_, right_;  // The slopes, with the gain.
  S floor_;         // This is 0 for a slope of 0, which must flatten even an infinity.
  Clamp<S> clamp_;
};

}  // namespace accelops
