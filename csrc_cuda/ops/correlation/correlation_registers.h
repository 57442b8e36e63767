// Keeping the compilers within the registers that correlation's sums leave over.
#pragma once

#include "launch.h"

namespace accelops::correlation {

constexpr int kQuad = 4;  // the elements in one access, whatever their dtype

template <class S>
using Quad = Array<S, kQuad>;

// The blocks that should share a multiprocessor. Before Ampere its shared memory holds the tiles of only one.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr int kResident = 1;
#else
constexpr int kResident = 2;
#endif

// As `afresh`, but on NVIDIA too. What follows from the value is then worked out here, and is not kept from before the
// enclosing loop.
DEVICE int fresh(int value) {
#ifdef __NVCC__
  asm volatile("" : "+r"(value));
#endif
  return afresh(value);
}

DEVICE unsigned fresh_thread() { return fresh(threadIdx.x); }

// The same value, computed here. AMD's compiler would keep its operands until it is used.
DEVICE float settled(float value) { return __int_as_float(afresh(__float_as_int(value))); }

// sums[i] += a[i] * b[i]. CDNA does two at once, and left to choose the pairs its compiler copies most of them.
template <class S>
DEVICE void add_quad(Quad<S>& sums, const Quad<S>& a, const S* b) {
#ifdef __HIP_DEVICE_COMPILE__
#pragma clang fp contract(on)
  using Pair = S __attribute__((ext_vector_type(2)));
  UNROLLED(half, 2) {
    const int i = 2 * half;
    const Pair pair = Pair{a[i], a[i + 1]} * Pair{b[i], b[i + 1]} + Pair{sums[i], sums[i + 1]};
    sums[i] = pair.x;
    sums[i + 1] = pair.y;
  }
#else
  UNROLLED(i, kQuad) add_product(sums[i], a[i], b[i]);
#endif
}

}  // namespace accelops::correlation
