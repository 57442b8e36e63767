// The device's properties. NVIDIA's libraries are not emulated.
#pragma once

#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/Logging.h>

namespace at::cuda {

inline cudaDeviceProp* getDeviceProperties(int64_t /* index */) {
  static thread_local cudaDeviceProp properties;
  properties.multiProcessorCount = emulator::multiprocessors();
  return &properties;
}

inline cudaDeviceProp* getCurrentDeviceProperties() { return getDeviceProperties(0); }
inline int warp_size() { return EMULATED_WARP; }
inline int64_t getNumGPUs() { return 1; }
inline bool is_available() { return true; }
inline Allocator* getCUDADeviceAllocator() { return CUDACachingAllocator::get(); }

EMULATOR_REFUSES("cuBLAS") struct cublasContext* getCurrentCUDABlasHandle();
EMULATOR_REFUSES("cuSPARSE") struct cusparseContext* getCurrentCUDASparseHandle();
EMULATOR_REFUSES("cuSOLVER") struct cusolverDnContext* getCurrentCUDASolverDnHandle();

}  // namespace at::cuda
