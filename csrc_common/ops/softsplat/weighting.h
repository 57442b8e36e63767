// What softsplat's mode and eps mean, on every device.
//
// A source pixel has an importance m. A target has a total z = P(m), and its sums are divided by e(z).
//
// Backward, a source has a *dot* for each corner: that of its channels with the output's gradient there. Splatting the
// dots and dividing gives each target's mean dot. The gradient of a corner's weight is then (dot - e'(z) mean) / e(z).
#pragma once

#include "ops/softsplat/arguments.h"

namespace accelops::softsplat {

// `V` is S, or a vector of S.
template <class S>
struct Weighting {
  static constexpr S kEps = 1e-7;
  bool divides, exponential, adds, clips;

  explicit Weighting(const Inputs& arguments)
      : divides(arguments.mode != "sum"),
        exponential(arguments.mode == "soft"),
        adds(arguments.eps == "addeps"),
        clips(arguments.eps == "clipeps") {}

  template <class V>
  DEVICE V divisor(V total) const {
    if (adds) return total + kEps;
    return is_replaced(total) ? V{} + (clips ? kEps : 1) : total;
  }

  // The value times the divisor's slope by the total, which is one or zero.
  template <class V>
  DEVICE V times_slope(V total, V value) const {
    if (adds) return value;
    return is_replaced(total) ? V{} : value;
  }

 private:
  template <class V>
  DEVICE auto is_replaced(V total) const {
    return clips ? total < kEps : total == 0;
  }
};

}  // namespace accelops::softsplat
