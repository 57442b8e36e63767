// How Python calls the kernels of these files. They are ordinary CUDA, for nvcc, hipcc and the emulators.
#pragma once

#include <cuda_runtime.h>

#include <exception>
#include <string>

#define EXPORTED extern "C" __attribute__((visibility("default")))

// A failed fact leaves its line.
#define EXPECT(...) \
  if (!(__VA_ARGS__)) atomicMax(failed, __LINE__)

// Runs `work` on a copy of `data` on the device, copies that back, and returns any error.
template <class Work>
const char* on_device(void* data, size_t bytes, Work work) {
  static std::string message;
  void* copy = nullptr;
  try {
    cudaError_t error = cudaMalloc(&copy, bytes);
    if (error == cudaSuccess) error = cudaMemcpy(copy, data, bytes, cudaMemcpyHostToDevice);
    if (error == cudaSuccess) work(copy);
    if (error == cudaSuccess) error = cudaGetLastError();
    if (error == cudaSuccess) error = cudaMemcpy(data, copy, bytes, cudaMemcpyDeviceToHost);
    if (error == cudaSuccess) error = cudaFree(copy);
    message = error == cudaSuccess ? "" : cudaGetErrorString(error);
  } catch (const std::exception& fault) {
    message = fault.what();
  }
  return message.c_str();
}

// A kernel of facts, in one block. Its data is the failed line, and then zeros for it to work on.
#define FACTS(name, threads)                                                                                   \
  __global__ void name##_kernel(int* failed);                                                                  \
  EXPORTED const char* name(void* data, size_t bytes) {                                                        \
    return on_device(data, bytes, [](void* copy) { name##_kernel<<<1, threads>>>(static_cast<int*>(copy)); }); \
  }                                                                                                            \
  __global__ void name##_kernel(int* failed)

// A kernel that replaces each row of doubles with some functions of its first three.
#define ROWS(name, width)                                                             \
  __device__ void name##_row(double a, double b, double c, double* row);              \
  __global__ void name##_kernel(double* rows, size_t count) {                         \
    const size_t index = blockIdx.x * blockDim.x + threadIdx.x;                       \
    double* const row = rows + index * width;                                         \
    if (index < count) name##_row(row[0], row[1], row[2], row);                       \
  }                                                                                   \
  EXPORTED const char* name(void* data, size_t bytes) {                               \
    const size_t count = bytes / sizeof(double) / width;                              \
    return on_device(data, bytes, [=](void* copy) {                                   \
      name##_kernel<<<(count + 255) / 256, 256>>>(static_cast<double*>(copy), count); \
    });                                                                               \
  }                                                                                   \
  __device__ void name##_row(double a, double b, double c, double* row)
