// bfloat16: `__nv_bfloat16`, `__nv_bfloat162` and their functions.
#pragma once

#include "cuda_fp16.h"

#define ACCELOPS_HALF __nv_bfloat16
#define ACCELOPS_PAIR __nv_bfloat162
#define ACCELOPS_RAW_HALF __nv_bfloat16_raw
#define ACCELOPS_RAW_PAIR __nv_bfloat162_raw
#define ACCELOPS_FRACTION 7
#define ACCELOPS_NAME(before, after) before##bfloat16##after
#ifndef __CUDA_NO_BFLOAT16_CONVERSIONS__
#define ACCELOPS_WITH_CONVERSIONS
#endif
#ifndef __CUDA_NO_BFLOAT16_OPERATORS__
#define ACCELOPS_WITH_OPERATORS
#endif
#ifndef __CUDA_NO_BFLOAT162_OPERATORS__
#define ACCELOPS_WITH_PAIR_OPERATORS
#endif
#include "halves.h"

using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

ACCELOPS_ANYWHERE __nv_bfloat162 __bfloat162bfloat162(__nv_bfloat16 both) { return {both, both}; }

#define CUDART_ZERO_BF16 __ushort_as_bfloat16(0)
#define CUDART_ONE_BF16 __ushort_as_bfloat16(0x3f80)
#define CUDART_MAX_NORMAL_BF16 __ushort_as_bfloat16(0x7f7f)
#define CUDART_INF_BF16 __ushort_as_bfloat16(0x7f80)
#define CUDART_NAN_BF16 __ushort_as_bfloat16(0x7fff)
