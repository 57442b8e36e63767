// Hipifies CUDA, ours and the user's: the HIP compiler finds this header in place of NVIDIA's.
#pragma once

// `mapping/` has CUDA's own versions of these. HIP's differ in their masks, results or overloads.
#define HIP_DISABLE_WARP_SYNC_BUILTINS
#undef HIP_ENABLE_WARP_SYNC_BUILTINS
#define __ffs hip_ffs
#define __ffsll hip_ffsll
#define __hadd hip_hadd
#define __rhadd hip_rhadd
#define __uhadd hip_uhadd
#define __urhadd hip_urhadd
#define atomicMax hip_atomicMax
#define atomicMin hip_atomicMin
#include <hip/hip_runtime.h>
#undef __ffs
#undef __ffsll
#undef __hadd
#undef __rhadd
#undef __uhadd
#undef __urhadd
#undef atomicMax
#undef atomicMin

#include "mapping/atomics.h"
#include "mapping/device_math.h"
#include "mapping/runtime_api.h"
#include "mapping/warp.h"

#define __grid_constant__

// Much code does nothing unless these say that it may use what is mapped here. The emulators define them alike.
#define CUDART_VERSION 13000
#define __CUDACC__ 1
#ifdef __HIP_DEVICE_COMPILE__
#define __CUDA_ARCH__ 900
#endif
