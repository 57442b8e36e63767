// What a thread does with one access of each tensor. `V` is `Vectors` or `Scalars`.
//
// A step has `load`, and then `finish`, which stores the results. Each moves its own cursors on. A thread loads
// `kBatch` times before it finishes any. A step that `kSums` returns its results too, and finishes only inside the
// tensor.
#pragma once

#include "ops/bias_act/activations.h"
#include "sign_bits.h"

namespace accelops::bias_act {

// A thread's place in a tensor, which may be left out.
template <class V>
struct Cursor {
  V at;
  bool present;

  DEVICE void move(Index elements) { at = at + elements; }

  DEVICE typename V::Bits load(bool inside, Index stride) {
    const auto bits = at.load_if(inside);
    move(stride);
    return bits;
  }

  DEVICE void store(const typename V::Values& values, bool inside, Index stride) {
    if (inside) at.store(values);
    move(stride);
  }
};

// The same for signs, where every stride is whole groups.
template <int Width>
struct SignCursor {
  SignRow row;
  bool present;
  int place;  // in the group

  DEVICE void start_at(Index element) {
    place = int(element) & (kSignGroup - Width);
    move(element);
  }

  DEVICE void move(Index elements) { row.groups += elements >> 3; }
};

// The forward pass of linear, relu and lrelu. Every lane of a warp must finish, since neighbours share their signs.
template <class V>
struct Activate {
  using Access = V;
  using Values = typename V::Values;
  using Loaded = typename V::Bits;
  static constexpr int kBatch = 4;
  static constexpr bool kSums = false;

  Cursor<V> x, output;
  SignCursor<V::kWidth> signs;
  Leaky<typename V::Sum> leaky;

  DEVICE void start_at(Index element) {
    x.move(element);
    output.move(element);
    signs.start_at(element);
  }

  DEVICE Loaded load(bool inside, Index stride) { return x.load(inside, stride); }

  DEVICE void finish(const Loaded& loaded, const Values& bias, Index stride, bool inside) {
    Values y;
    SignBits bits{};
    UNROLLED(i, V::kWidth) {
      Signs<bool> own;
      y[i] = leaky.of(loaded[i] + bias[i], own);
      bits.add(i, own);
    }
    output.store(y, inside, stride);
    if (signs.present) signs.row.template store_if<V::kWidth>(signs.place, inside ? bits : SignBits{}, inside);
    signs.move(stride);
  }
};

// Their backward pass, and their forward pass with fixed signs. Signs that are left out have no bit set.
template <class V>
struct TimesSlopes {
  using Access = V;
  using Values = typename V::Values;
  struct Loaded {
    typename V::Bits change;
    SignBits group;
  };
  static constexpr int kBatch = 4;
  static constexpr bool kSums = true;

  Cursor<V> change, output;
  SignCursor<V::kWidth> signs;
  Leaky<typename V::Sum> leaky;

  DEVICE void start_at(Index element) {
    change.move(element);
    output.move(element);
    signs.start_at(element);
  }

  DEVICE Loaded load(bool inside, Index stride) {
    const Loaded loaded{change.load(inside, stride), signs.row.load_if(0, inside && signs.present)};
    signs.move(stride);
    return loaded;
  }

  DEVICE Values finish(const Loaded& loaded, const Values& bias, Index stride) {
    const SignBits bits{loaded.group.word >> signs.place};
    Values result;
    UNROLLED(i, V::kWidth) result[i] = leaky.times_derivative(loaded.change[i] + bias[i], bits[i]);
    output.store(result, output.present, stride);
    return result;
  }
};

struct Math {
  static DEVICE float exp(float x) { return ::expf(x); }
  static DEVICE float expm1(float x) { return ::expm1f(x); }
  static DEVICE float log1p(float x) { return ::log1pf(x); }
  static DEVICE double exp(double x) { return ::exp(x); }
  static DEVICE double expm1(double x) { return ::expm1(x); }
  static DEVICE double log1p(double x) { return ::log1p(x); }
};

// A smooth activation or a derivative of it, times the gradient if there is one.
template <class V>
struct ActivateSmoothly {
  using Access = V;
  using Values = typename V::Values;
  struct Loaded {
    typename V::Bits x, grad;
  };
  static constexpr int kBatch = V::kWidth == 4 ? 2 : 1;  // The arithmetic of eight elements hides other warps' loads.
  static constexpr bool kSums = true;

  Cursor<V> x, grad, output;
  Smooth<typename V::Sum> smooth;
  int order;

  DEVICE void start_at(Index element) {
    x.move(element);
    grad.move(element);
    output.move(element);
  }

  DEVICE Loaded load(bool inside, Index stride) {
    return {x.load(inside, stride), grad.load(inside && grad.present, stride)};
  }

  DEVICE Values finish(const Loaded& loaded, const Values& bias, Index stride) {
    Values t, result;
    UNROLLED(i, V::kWidth) t[i] = loaded.x[i] + bias[i];
    smooth.with_function([&](auto function) {
      if (order == 0) {
        UNROLLED(i, V::kWidth) result[i] = smooth.finished(function.template at<Math>(t[i]), 0);
      } else {
        UNROLLED(i, V::kWidth) result[i] = smooth.finished(function.template at<Math>(t[i]), order);
      }
    });
    if (grad.present)
      UNROLLED(i, V::kWidth) result[i] *= loaded.grad[i];
    output.store(result, output.present, stride);
    return result;
  }
};

}  // namespace accelops::bias_act
