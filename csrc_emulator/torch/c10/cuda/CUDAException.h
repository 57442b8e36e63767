// Turning the runtime's error codes into exceptions.
#pragma once

#include <c10/util/Exception.h>
#include <cuda.h>
#include <cuda_runtime.h>

#define C10_CUDA_CHECK(call)                                                                        \
  do {                                                                                              \
    const cudaError_t emulated_error = (call);                                                      \
    if (emulated_error != cudaSuccess) cudaGetLastError();                                          \
    TORCH_CHECK(emulated_error == cudaSuccess, "CUDA error: ", cudaGetErrorString(emulated_error)); \
  } while (false)
#define C10_CUDA_CHECK_WARN(call)                                                                        \
  do {                                                                                                   \
    const cudaError_t emulated_error = (call);                                                           \
    if (emulated_error != cudaSuccess) TORCH_WARN("CUDA warning: ", cudaGetErrorString(emulated_error)); \
  } while (false)
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#define AT_CUDA_CHECK C10_CUDA_CHECK
