// Torch's own header serves, but it shows its functions only to nvcc.
#pragma once
#pragma GCC system_header

#include <c10/macros/Macros.h>
#include <c10/util/Exception.h>
#include <cuda_runtime.h>

#define __CUDACC__
#define __CUDA_ARCH__ 800
#include_next <c10/cuda/CUDAMathCompat.h>
#undef __CUDA_ARCH__
#undef __CUDACC__
