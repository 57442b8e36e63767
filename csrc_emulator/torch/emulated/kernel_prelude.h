// Read in place of `prelude.h` before each .cu file: what nvcc and torch give such a file unasked.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include "prelude.h"

template <>
inline constexpr bool emulator::kSameFormat<c10::Half, __half> = true;
template <>
inline constexpr bool emulator::kSameFormat<c10::BFloat16, __nv_bfloat16> = true;
