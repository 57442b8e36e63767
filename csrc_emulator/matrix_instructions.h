// The matrix units' instructions, D = A B + C, for float16 and bfloat16 operands and float32 sums.
//
// Each lane lays its registers into whole matrices, by the vendor's rule for who holds what. The warp then meets, and
// each lane takes its part of the result. As on hardware, none of this passes through memory that the counts see.
// The sums round to nearest, where a device's may be truncated.
#pragma once

#include "cuda_runtime.h"

namespace emulator {

template <int N>
struct MatrixProduct {
  typedef float Row __attribute__((vector_size(N * sizeof(float))));

  float a[16][16];
  Row b[16], c[16], d[16];
  unsigned completed;

  EMULATOR_UNWATCHED static MatrixProduct& of_this_warp() {
    static thread_local MatrixProduct products[kMostThreads / EMULATED_WARP];
    return products[(threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) / EMULATED_WARP];
  }

  // The first lane to wake multiplies. It may then lay in its next operands, but `d` lasts until all have met again.
  EMULATOR_UNWATCHED void complete() {
    const unsigned before = completed;
    exchange({Exchange::kBallot, ~uint64_t(0) >> (64 - EMULATED_WARP), 1, 0}, {__FILE__, __LINE__});
    if (completed != before) return;
    ++completed;
    for (int i = 0; i < 16; ++i) {
      Row sums = c[i];
      for (int k = 0; k < 16; ++k) sums += a[i][k] * b[k];
      d[i] = sums;
    }
  }
};

// A register holds two elements, the earlier in its low half.
EMULATOR_UNWATCHED inline float matrix_element(bool bfloat16, unsigned word, int which) {
  const unsigned bits = word >> 16 * which & 0xffff, size = bits & 0x7fff, sign = (bits & 0x8000) << 16;
  if (bfloat16) return __builtin_bit_cast(float, bits << 16);
  if (size < 0x400) return float(size) * (sign ? -0x1p-24f : 0x1p-24f);
  return __builtin_bit_cast(float, sign | ((size << 13) + ((size < 0x7c00 ? 112u : 224u) << 23)));
}

// NVIDIA's mma.sync.aligned.m16n8k16.row.col, with the layouts that CUTLASS gives as SM80_16x8x16_F32F16F16F32_TN.
EMULATOR_UNWATCHED __attribute__((noinline)) inline float4 mma_m16n8k16(bool bfloat16, uint4 a, uint2 b, float4 c) {
  auto& product = MatrixProduct<8>::of_this_warp();
  const unsigned self = lane(), group = self / 4, pair = self % 4 * 2;
  for (int i = 0; i < 2; ++i) {
    product.a[group][pair + i] = matrix_element(bfloat16, a.x, i);
    product.a[group + 8][pair + i] = matrix_element(bfloat16, a.y, i);
    product.a[group][pair + 8 + i] = matrix_element(bfloat16, a.z, i);
    product.a[group + 8][pair + 8 + i] = matrix_element(bfloat16, a.w, i);
    product.b[pair + i][group] = matrix_element(bfloat16, b.x, i);
    product.b[pair + 8 + i][group] = matrix_element(bfloat16, b.y, i);
    product.c[group][pair + i] = i ? c.y : c.x;
    product.c[group + 8][pair + i] = i ? c.w : c.z;
  }
  product.complete();
  const auto& d = product.d;
  return {d[group][pair], d[group][pair + 1], d[group + 8][pair], d[group + 8][pair + 1]};
}

// AMD's v_mfma_f32_16x16x16_f16 and _bf16, with the layouts that its Matrix Instruction Calculator gives.
EMULATOR_UNWATCHED __attribute__((noinline)) inline float4 mfma_16x16x16(bool bfloat16, uint2 a, uint2 b, float4 c) {
  auto& product = MatrixProduct<16>::of_this_warp();
  const unsigned self = lane(), line = self % 16, first = self / 16 * 4;
  const float sums[] = {c.x, c.y, c.z, c.w};
  for (int i = 0; i < 4; ++i) {
    product.a[line][first + i] = matrix_element(bfloat16, i < 2 ? a.x : a.y, i % 2);
    product.b[first + i][line] = matrix_element(bfloat16, i < 2 ? b.x : b.y, i % 2);
    product.c[first + i][line] = sums[i];
  }
  product.complete();
  const auto& d = product.d;
  return {d[first][line], d[first + 1][line], d[first + 2][line], d[first + 3][line]};
}

}  // namespace emulator
