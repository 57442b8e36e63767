// CDNA's matrix cores, in place of `csrc_cuda/nvidia/matrix_units.h`, which describes the product.
//
// gfx908 lacks this instruction for bfloat16. gfx90a flushes subnormal operands to zero, which would lose small float16
// gradients, so there it serves only bfloat16.
#pragma once

#include <string_view>

#include "launch.h"

#ifdef EMULATED_WARP
#include <matrix_instructions.h>
#endif

namespace accelops::matrix {

constexpr int kLanes = 64, kStrips = 1;

using Operand = Array<uint2, kStrips>;
using Sums = Array<float, 4 * kStrips>;

template <class T>
#if defined(__gfx942__) || defined(__gfx950__) || defined(EMULATED_WARP)
constexpr bool kMultiplies = true;
#elif defined(__gfx90a__)
constexpr bool kMultiplies = std::is_same_v<T, BFloat16>;
#elif defined(__gfx908__)
constexpr bool kMultiplies = std::is_same_v<T, Float16>;
#else
constexpr bool kMultiplies = false;
#endif

struct Dtypes {
  bool float16, bfloat16;
};

// A device runs only the code that was compiled for its own architecture.
template <class Function>
Dtypes multiplied(Function* /*kernel*/, [[maybe_unused]] int device) {
#ifdef EMULATED_WARP
  return {true, true};
#else
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, device));
  const std::string_view features = properties.gcnArchName, name = features.substr(0, features.find(':'));
  const bool both = name == "gfx942" || name == "gfx950";
  return {both || name == "gfx908", both || name == "gfx90a"};
#endif
}

DEVICE unsigned row(unsigned thread) { return thread % 16; }
DEVICE unsigned quarter(unsigned thread) { return thread % kLanes / 16; }

DEVICE unsigned sum_row(unsigned thread) { return 4 * quarter(thread); }
DEVICE unsigned sum_column(unsigned thread) { return row(thread); }
DEVICE constexpr unsigned rows_to_sum(int i) { return i; }
DEVICE constexpr unsigned columns_to_sum(int /*i*/) { return 0; }

template <class T>
DEVICE void multiply(Sums& sums, const Operand& a, const Operand& b) {
#ifdef EMULATED_WARP
  const auto d = emulator::mfma_16x16x16(std::is_same_v<T, BFloat16>, a[0], b[0], {sums[0], sums[1], sums[2], sums[3]});
#else
  using Floats = float __attribute__((ext_vector_type(4)));
  using Words = unsigned __attribute__((ext_vector_type(2)));
  using Element = std::conditional_t<std::is_same_v<T, Float16>, _Float16, short>;
  using Elements = Element __attribute__((ext_vector_type(4)));
  const auto left = __builtin_bit_cast(Elements, Words{a[0].x, a[0].y});
  const auto right = __builtin_bit_cast(Elements, Words{b[0].x, b[0].y});
  Floats d = {sums[0], sums[1], sums[2], sums[3]};
  if constexpr (std::is_same_v<T, Float16>) {
    d = __builtin_amdgcn_mfma_f32_16x16x16f16(left, right, d, 0, 0, 0);
  } else {
    d = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(left, right, d, 0, 0, 0);
  }
#endif
  sums = {d.x, d.y, d.z, d.w};
}

}  // namespace accelops::matrix
