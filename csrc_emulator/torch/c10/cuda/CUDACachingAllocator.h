// Nothing is cached, so that a kernel that touches freed memory is caught.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/cuda/CUDAStream.h>

#include <cstring>

namespace c10::cuda::CUDACachingAllocator {

inline void* raw_alloc(size_t bytes) {
  void* memory = nullptr;
  C10_CUDA_CHECK(cudaMalloc(&memory, bytes));
  return memory;
}

inline void* raw_alloc_with_stream(size_t bytes, cudaStream_t) { return raw_alloc(bytes); }
inline void raw_delete(void* memory) { C10_CUDA_CHECK(cudaFree(memory)); }
inline void emptyCache() {}
inline void recordStream(const DataPtr&, CUDAStream) {}

struct CUDAAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* const memory = raw_alloc(bytes);
    return {memory, memory, raw_delete, Device(kCPU)};
  }
  DeleterFnPtr raw_deleter() const override { return raw_delete; }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};

inline CUDAAllocator* get() {
  static CUDAAllocator allocator;
  return &allocator;
}

}  // namespace c10::cuda::CUDACachingAllocator
