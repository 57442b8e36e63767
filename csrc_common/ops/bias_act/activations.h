// The activations, for every device. `V` is a float or a double, or on a CPU a vector of them.
//
// A smooth one takes its transcendental functions from `Math`. It calls `exp` and `expm1` only for numbers up to 0,
// where nothing overflows, and `log1p` only for numbers from 0 to 1.
#pragma once

#include "arguments.h"
#include "signs.h"

namespace accelops::bias_act {

inline bool is_smooth(const Inputs& inputs) {
  return inputs.act != "linear" && inputs.act != "relu" && inputs.act != "lrelu";
}

template <class S>
Leaky<S> leaky_of(const Inputs& inputs) {
  return {inputs.act == "lrelu" ? inputs.alpha : inputs.act == "relu" ? 0 : 1, inputs.gain, inputs.clamp};
}

// The compiler drops those that a caller does not read.
template <class V>
struct Derivatives {
  V value, first, second;
};

struct Tanh {
  template <class Math, class V>
  static DEVICE Derivatives<V> at(V t) {
    const V exponent = -2 * magnitude(t);
    const V less_one = Math::expm1(exponent);
    const V share = 1 / (2 + less_one);
    const V value = with_sign_of(t, magnitude(less_one * share));
    const V first = 4 * Math::exp(exponent) * share * share;
    return {value, first, -2 * value * first};
  }
};

struct Sigmoid {
  template <class Math, class V>
  static DEVICE Derivatives<V> at(V t) {
    const V odds = Math::exp(-magnitude(t));
    const V larger = 1 / (1 + odds);
    const V smaller = odds * larger;
    const V value = t < 0 ? smaller : larger;
    return {value, smaller * larger, smaller * larger * (1 - 2 * value)};
  }
};

// At 0 it has the derivatives from the left.
template <class S>
struct Elu {
  S alpha;

  template <class Math, class V>
  DEVICE Derivatives<V> at(V t) const {
    const V exponent = -magnitude(t);
    const V slope = alpha * Math::exp(exponent);
    const V below = alpha * Math::expm1(exponent);
    return {t > 0 ? t : below, t > 0 ? V{} + 1 : slope, t > 0 ? V{} : slope};
  }
};

struct Softplus {
  template <class Math, class V>
  static DEVICE Derivatives<V> at(V t) {
    const Derivatives<V> sigmoid = Sigmoid::at<Math>(t);
    return {(t > 0 ? t : V{}) + Math::log1p(Math::exp(-magnitude(t))), sigmoid.value, sigmoid.first};
  }
};

struct Swish {
  template <class Math, class V>
  static DEVICE Derivatives<V> at(V t) {
    const Derivatives<V> sigmoid = Sigmoid::at<Math>(t);
    return {t * sigmoid.value, t * sigmoid.first + sigmoid.value, t * sigmoid.second + 2 * sigmoid.first};
  }
};

// A smooth activation with its gain and its clamp.
template <class S>
class Smooth {
 public:
  explicit Smooth(const Inputs& inputs)
      : kind_(inputs.act == "tanh"       ? Kind::kTanh
              : inputs.act == "sigmoid"  ? Kind::kSigmoid
              : inputs.act == "softplus" ? Kind::kSoftplus
              : inputs.act == "swish"    ? Kind::kSwish
                                         : Kind::kElu),
        elu_{S(inputs.act == "selu" ? kSeluAlpha : 1)},
        gain_(S(inputs.gain * (inputs.act == "selu" ? kSeluScale : 1))),
        clamp_(inputs.clamp) {}

  // Calls body(function) with one of the structs above, so that a loop inside it has no choice left to make.
  template <class Body>
  DEVICE void with_function(Body body) const {
    if (kind_ == Kind::kTanh) return body(Tanh{});
    if (kind_ == Kind::kSigmoid) return body(Sigmoid{});
    if (kind_ == Kind::kSoftplus) return body(Softplus{});
    if (kind_ == Kind::kSwish) return body(Swish{});
    body(elu_);
  }

  // The result, or its derivative of the first or the second order.
  template <class V>
  DEVICE V finished(const Derivatives<V>& bare, int order) const {
    const V y = bare.value * gain_;
    if (order == 0) return clamp_.of(y);
    return clamp_.reached_by(y) ? V{} : (order == 1 ? bare.first : bare.second) * gain_;
  }

 private:
  static constexpr double kSeluScale = 1.0507009873554804934193349852946;
  static constexpr double kSeluAlpha = 1.6732632423543772848170429916717;
  enum class Kind { kTanh, kSigmoid, kElu, kSoftplus, kSwish };

  Kind kind_;
  Elu<S> elu_;
  S gain_;
  Clamp<S> clamp_;
};

}  // namespace accelops::bias_act
