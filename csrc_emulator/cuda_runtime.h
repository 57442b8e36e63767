// CUDA on a CPU: a host compiler finds this header in place of the vendor's. `docs/emulator.md` says what it models.
//
// EMULATED_WARP is 32 for NVIDIA's limits and 64 for AMD's. What no header can do, such as `<<<>>>` and `__shared__`,
// the source pass in `backends/emulated/_source.py` turns into the macros at the end of this file.
#pragma once

#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "emulator.h"

#define CUDART_VERSION 13000

#define __host__
#define __device__
#define __global__
#define __constant__
#define __managed__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
#ifndef __clang__
#define __builtin_assume(condition)
#endif

// The source pass has replaced every use that it could read.
#define __shared__ \
  _Pragma("GCC error \"accelops' emulator needs each __shared__ declaration spelled out whole, up to its semicolon\"")

// clang-format off
#include "vector_types.h"
#include "device_math.h"
#include "atomics.h"
#include "warp.h"
#include "runtime_api.h"
#include "refusals.h"
// clang-format on

// The source pass has declared `type` as the variable was declared. Each core has its own shared memory.
#define EMULATOR_STATIC_SHARED(type, name) \
  static thread_local type& name = *static_cast<type*>(emulator::static_shared(sizeof(type), #name));
#define EMULATOR_DYNAMIC_SHARED(type, name) \
  static thread_local type& name = *static_cast<type*>(emulator::dynamic_shared());

// This stands for `kernel<<<...>>>`, with the kernel in parentheses. The arguments follow it.
#define EMULATOR_LAUNCH(kernel, ...)                                                                 \
  emulator::launcher(                                                                                \
      []() -> emulator::Kernel& {                                                                    \
        static emulator::Kernel& emulated_kernel = emulator::enrol(EMULATOR_TEXT kernel);            \
        return emulated_kernel;                                                                      \
      }(),                                                                                           \
      emulator::Site{__FILE__, __LINE__},                                                            \
      [&](auto&... emulated_arguments) EMULATOR_CALLS_THE_KERNEL { kernel(emulated_arguments...); }, \
      emulator::Configuration(__VA_ARGS__))
#define EMULATOR_TEXT(...) #__VA_ARGS__
