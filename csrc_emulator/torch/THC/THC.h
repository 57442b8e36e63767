// The part of THC that extensions used beside ATen, until torch 1.11 removed it.
#pragma once

#include <ATen/cuda/CUDAContext.h>

#define THCudaCheck C10_CUDA_CHECK
#define THCudaCheckWarn C10_CUDA_CHECK_WARN
#define THAssert TORCH_CHECK
#define THError(...) TORCH_CHECK(false, emulator::formatted(__VA_ARGS__))
#define THArgCheck(condition, position, ...) \
  TORCH_CHECK(condition, "invalid argument ", position, ": ", emulator::formatted(__VA_ARGS__))

namespace emulator {

template <class... Values>
std::string formatted(const char* format, Values... values) {
  char text[2048];
  snprintf(text, sizeof text, format, values..., 0);  // Compilers warn of a format without any value.
  return text;
}

}  // namespace emulator

inline void* THCudaMalloc(THCState*, size_t bytes) { return c10::cuda::CUDACachingAllocator::raw_alloc(bytes); }
inline void THCudaFree(THCState*, void* memory) { c10::cuda::CUDACachingAllocator::raw_delete(memory); }
inline cudaStream_t THCState_getCurrentStream(THCState*) { return nullptr; }
