// bfloat16, for `csrc_cuda/nvidia/intrinsics.h`.
#pragma once

#include "cuda_runtime.h"

struct alignas(4) __nv_bfloat162 {
  unsigned short x, y;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float low, float high) {
  return {emulator::round_to(low, 7), emulator::round_to(high, 7)};
}
