// CUDA's complex numbers, which are vectors of two.
#pragma once

#include <cuda_runtime.h>

#include "rounding.h"

// A division first scales its divisor to about one, so that the square does not overflow.
#define ACCELOPS_COMPLEX(Complex, T, f)                                                                          \
  using Complex = T##2;                                                                                          \
  ACCELOPS_ANYWHERE Complex make_##Complex(T real, T imaginary) { return make_##T##2(real, imaginary); }         \
  ACCELOPS_ANYWHERE T cuCreal##f(Complex a) { return a.x; }                                                      \
  ACCELOPS_ANYWHERE T cuCimag##f(Complex a) { return a.y; }                                                      \
  ACCELOPS_ANYWHERE T cuCabs##f(Complex a) { return hypot##f(a.x, a.y); }                                        \
  ACCELOPS_ANYWHERE Complex cuConj##f(Complex a) { return make_##Complex(a.x, -a.y); }                           \
  ACCELOPS_ANYWHERE Complex cuCadd##f(Complex a, Complex b) { return make_##Complex(a.x + b.x, a.y + b.y); }     \
  ACCELOPS_ANYWHERE Complex cuCsub##f(Complex a, Complex b) { return make_##Complex(a.x - b.x, a.y - b.y); }     \
  ACCELOPS_ANYWHERE Complex cuCmul##f(Complex a, Complex b) {                                                    \
    return make_##Complex(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);                                         \
  }                                                                                                              \
  ACCELOPS_ANYWHERE Complex cuCfma##f(Complex a, Complex b, Complex c) { return cuCadd##f(cuCmul##f(a, b), c); } \
  ACCELOPS_ANYWHERE Complex cuCdiv##f(Complex a, Complex b) {                                                    \
    const T size = cuCabs##f(b);                                                                                 \
    const Complex turned = cuCmul##f(a, make_##Complex(b.x / size, -b.y / size));                                \
    return make_##Complex(turned.x / size, turned.y / size);                                                     \
  }
ACCELOPS_COMPLEX(cuFloatComplex, float, f)
ACCELOPS_COMPLEX(cuDoubleComplex, double, )
#undef ACCELOPS_COMPLEX

using cuComplex = cuFloatComplex;
ACCELOPS_ANYWHERE cuComplex make_cuComplex(float real, float imaginary) { return make_float2(real, imaginary); }
