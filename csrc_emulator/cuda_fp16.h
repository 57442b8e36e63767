// float16, for `csrc_cuda/nvidia/intrinsics.h`.
#pragma once

#include "cuda_runtime.h"

struct alignas(4) __half2 {
  emulator::Half x, y;
};

inline emulator::Half __ushort_as_half(unsigned short bits) { return __builtin_bit_cast(emulator::Half, bits); }
inline float __half2float(emulator::Half value) { return float(value); }
inline __half2 __floats2half2_rn(float low, float high) { return {emulator::Half(low), emulator::Half(high)}; }
