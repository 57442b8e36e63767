// The loops over one tile. Each takes whole runs of signs, and may write where it reads.
#pragma once

#include "formats.h"
#include "lookahead.h"
#include "ops/bias_act/activations.h"
#include "sign_bits.h"
#include "streaming.h"
#include "transcendental.h"

namespace accelops::bias_act {

// `count` elements of this dtype to read, and as many to write.
struct Span {
  const void* input;
  void* output;
  Index count;
  Index dtype;
  bool past_cache;
};

template <class Format, class T>
struct Typed : Span {
  using Stored = typename Format::Stored;
  static constexpr Index kAhead = 4096;  // bytes, since the processor's own prefetching stops at each page

  ACCELOPS_INLINE Vec<T> read(Index i) const {
    const char* source = static_cast<const char*>(input) + i * sizeof(Stored);
    prefetch(reinterpret_cast<uintptr_t>(source) + kAhead);
    return Format::widen(load_as<Vec<Stored, kLanes<T>>>(source));
  }

  ACCELOPS_INLINE void write(Index i, Vec<T> value) const {
    Stored* destination = static_cast<Stored*>(output) + i;
    if (past_cache) return stream(destination, Format::narrow(value));
    store(destination, Format::narrow(value));
  }
};

// Calls body(typed span, i) for the first element of each run.
template <class T, class Body>
ACCELOPS_INLINE void each_run(Span span, Body body) {
  with_format<T>(span.dtype, [&](auto format) ACCELOPS_LAMBDA {
    const Typed<decltype(format), T> typed{span};
    for (Index i = 0; i < typed.count; i += kSignRun<T>) body(typed, i);
  });
}

constexpr Index sign_bytes(Index elements) { return size_t(elements) * 2 / kSignGroup; }

template <class T, bool KeepsSigns>
ACCELOPS_NOINLINE void activate(const Leaky<T> leaky, Span span, const T* bias, uint8_t* signs) {
  each_run<T>(span, [&](const auto& typed, Index run) ACCELOPS_LAMBDA {
    uint8_t unread[sign_bytes(kSignRun<T>)];
    write_signs<T>(KeepsSigns ? signs + sign_bytes(run) : unread, [&](int i) ACCELOPS_LAMBDA {
      SignMasks<T> masks;
      typed.write(run + i, leaky.of(typed.read(run + i) + load(bias + run + i), masks));
      return masks;
    });
  });
}

// Forward, `channels` has the bias. Backward, it has the sums for the bias's gradient.
template <class T, bool Backward>
ACCELOPS_NOINLINE void times_slopes(const Leaky<T> leaky, Span span, T* channels, const uint8_t* signs) {
  each_run<T>(span, [&](const auto& typed, Index run) ACCELOPS_LAMBDA {
    read_signs<T>(signs + sign_bytes(run), [&](int i, SignMasks<T> masks) ACCELOPS_LAMBDA {
      const Vec<T> given = typed.read(run + i), held = load(channels + run + i);
      const Vec<T> result = leaky.times_derivative(Backward ? given : given + held, masks);
      typed.write(run + i, result);
      if constexpr (Backward) store(channels + run + i, held + result);
    });
  });
}

// The span's dtype must be T.
template <class T, int Order>
ACCELOPS_NOINLINE void activate_smoothly(const Smooth<T> smooth, Span span, const T* bias) {
  const Typed<Plain<T>, T> typed{span};
  smooth.with_function([&](auto function) ACCELOPS_LAMBDA {
    for (Index i = 0; i < typed.count; i += kLanes<T>) {
      typed.write(i, smooth.finished(function.template at<Math<T>>(typed.read(i) + load(bias + i)), Order));
    }
  });
}

template <class T>
ACCELOPS_NOINLINE void multiply_and_sum(Span span, const T* slopes, T* sums) {
  each_run<T>(span, [&](const auto& typed, Index run) ACCELOPS_LAMBDA {
    unroll<kSignRun<T> / kLanes<T>>([&](int k) ACCELOPS_LAMBDA {
      const Index i = run + k * kLanes<T>;
      const Vec<T> result = typed.read(i) * load(slopes + i);
      typed.write(i, result);
      store(sums + i, load(sums + i) + result);
    });
  });
}

}  // namespace accelops::bias_act
