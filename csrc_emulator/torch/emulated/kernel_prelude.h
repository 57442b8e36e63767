// Read in place of `prelude.h` before each .cu file: what nvcc and torch give such a file unasked.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "nvcc.h"
#include "prelude.h"

inline c10::Half::Half(const __half& value) : x(__half_as_ushort(value)) {}
inline c10::Half::operator __half() const { return __ushort_as_half(x); }
inline c10::BFloat16::BFloat16(const __nv_bfloat16& value) : x(__bfloat16_as_ushort(value)) {}
inline c10::BFloat16::operator __nv_bfloat16() const { return __ushort_as_bfloat16(x); }
