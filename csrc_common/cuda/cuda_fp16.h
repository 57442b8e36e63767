// float16: `__half`, `__half2` and their functions.
#pragma once

#define ACCELOPS_HALF __half
#define ACCELOPS_PAIR __half2
#define ACCELOPS_RAW_HALF __half_raw
#define ACCELOPS_RAW_PAIR __half2_raw
#define ACCELOPS_FRACTION 10
#define ACCELOPS_NAME(before, after) before##half##after
#ifndef __CUDA_NO_HALF_CONVERSIONS__
#define ACCELOPS_WITH_CONVERSIONS
#endif
#ifndef __CUDA_NO_HALF_OPERATORS__
#define ACCELOPS_WITH_OPERATORS
#endif
#ifndef __CUDA_NO_HALF2_OPERATORS__
#define ACCELOPS_WITH_PAIR_OPERATORS
#endif
#include "halves.h"

using half = __half;
using half2 = __half2;
using nv_half = __half;
using nv_half2 = __half2;
using __nv_half = __half;
using __nv_half2 = __half2;

ACCELOPS_ANYWHERE __half2 __half2half2(__half both) { return {both, both}; }

#define CUDART_ZERO_FP16 __ushort_as_half(0)
#define CUDART_ONE_FP16 __ushort_as_half(0x3c00)
#define CUDART_MAX_NORMAL_FP16 __ushort_as_half(0x7bff)
#define CUDART_INF_FP16 __ushort_as_half(0x7c00)
#define CUDART_NAN_FP16 __ushort_as_half(0x7fff)
