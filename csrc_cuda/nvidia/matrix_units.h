// NVIDIA's tensor cores, as a warp's product of two 16 by 16 matrices. `csrc_hip` has a header of the same name.
//
// The product is sums[m][n] += a[m][k] * b[n][k]. Of either operand, a lane holds one quarter of each of `kStrips`
// rows. The instruction spreads a lane's four k over the row instead, which changes nothing as long as both operands
// agree.
#pragma once

#include "launch.h"

#ifdef EMULATED_WARP
#include <matrix_instructions.h>
#endif

namespace accelops::matrix {

constexpr int kLanes = 32, kStrips = 2;

using Operand = Array<uint2, kStrips>;
using Sums = Array<float, 4 * kStrips>;

// For device code only: whether the architecture that is being compiled multiplies T.
#ifdef __CUDA_ARCH__
template <class T>
constexpr bool kMultiplies = __CUDA_ARCH__ >= (std::is_same_v<T, Float16> ? 750 : 800);
#else
template <class T>
constexpr bool kMultiplies = false;
#endif

struct Dtypes {
  bool float16, bfloat16;
};

// The same for the host. It asks about the code and not the device, since a new device may run an old library's PTX.
template <class Function>
Dtypes multiplied(Function* kernel, int /*device*/) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  return {attributes.ptxVersion >= 75, attributes.ptxVersion >= 80};
}

// Which row a lane holds in its first strip, and which quarter of it. Its second strip is eight rows on.
DEVICE unsigned row(unsigned thread) { return thread % kLanes / 4; }
DEVICE unsigned quarter(unsigned thread) { return thread % 4; }

// The m and the n of a lane's first sum, and how far on from there its others lie. The two parts have no bit in common.
DEVICE unsigned sum_row(unsigned thread) { return row(thread); }
DEVICE unsigned sum_column(unsigned thread) { return 2 * quarter(thread); }
DEVICE constexpr unsigned rows_to_sum(int i) { return i / 2 % 2 * 8; }
DEVICE constexpr unsigned columns_to_sum(int i) { return i / 4 * 8 + i % 2; }

// One strip of `b` gives four of a lane's sums.
template <class T>
DEVICE void multiply_strip(float& d0, float& d1, float& d2, float& d3, const Operand& a, uint2 b) {
#if defined(EMULATED_WARP)
  const auto d = emulator::mma_m16n8k16(std::is_same_v<T, BFloat16>, {a[0].x, a[1].x, a[0].y, a[1].y}, {b.x, b.y},
                                        {d0, d1, d2, d3});
  d0 = d.x;
  d1 = d.y;
  d2 = d.z;
  d3 = d.w;
#elif __CUDA_ARCH__ >= 800
#define ACCELOPS_MMA(type)                                            \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"             \
               " {%8, %9}, {%0, %1, %2, %3};"                         \
               : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3)               \
               : "r"(a[0].x), "r"(a[1].x), "r"(a[0].y), "r"(a[1].y), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<T, Float16>) {
    ACCELOPS_MMA("f16");
  } else {
    ACCELOPS_MMA("bf16");
  }
#undef ACCELOPS_MMA
#elif __CUDA_ARCH__ >= 750
  // Turing takes the same registers, half of them at a time.
  static_assert(std::is_same_v<T, Float16>);
  UNROLLED(half, 2) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(d0), "+f"(d1), "+f"(d2), "+f"(d3)
                 : "r"(half ? a[0].y : a[0].x), "r"(half ? a[1].y : a[1].x), "r"(half ? b.y : b.x));
  }
#endif
}

// Every lane of the warp must take part.
template <class T>
DEVICE void multiply(Sums& sums, const Operand& a, const Operand& b) {
  multiply_strip<T>(sums[0], sums[1], sums[2], sums[3], a, b[0]);
  multiply_strip<T>(sums[4], sums[5], sums[6], sums[7], a, b[1]);
}

}  // namespace accelops::matrix
