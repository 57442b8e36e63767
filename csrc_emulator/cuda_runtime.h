// CUDA on a CPU: a host compiler finds this header in place of the vendor's, and builds `csrc_cuda` unchanged.
//
// It has what those kernels use, with the device intrinsics of both vendors. EMULATED_WARP is 32 for NVIDIA's limits
// and 64 for AMD's.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <typeinfo>

#include "emulator.h"

#define __host__
#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __syncthreads() emulator::barrier(__FILE__, __LINE__)

#if EMULATED_WARP == 32
#define __CUDA_ARCH__ 900
#define CUDART_VERSION 13000
#endif

// Vectors. A GPU faults on one that is not aligned to its size, and every access to memory is a copy.

template <class T>
const T& aligned(const T& vector) {
  if (reinterpret_cast<uintptr_t>(&vector) % sizeof(T)) emulator::fail_if_in_memory(&vector, sizeof(T));
  return vector;
}

struct uint2 {
  unsigned x, y;
  uint2(unsigned x = 0, unsigned y = 0) : x(x), y(y) {}
  uint2(const uint2& other) : x(aligned(other).x), y(other.y) {}
  void operator=(const uint2& other) {
    aligned(*this);
    x = aligned(other).x;
    y = other.y;
  }
};

struct uint4 {
  unsigned x, y, z, w;
  constexpr uint4(unsigned x = 0, unsigned y = 0, unsigned z = 0, unsigned w = 0) : x(x), y(y), z(z), w(w) {}
  uint4(const uint4& other) : x(aligned(other).x), y(other.y), z(other.z), w(other.w) {}
  void operator=(const uint4& other) {
    aligned(*this);
    x = aligned(other).x;
    y = other.y;
    z = other.z;
    w = other.w;
  }
};

struct float4 {
  float x, y, z, w;
};

inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

template <class T>
T __ldg(const T* address) {
  return *address;
}

template <class T>
void __stwb(T* address, T value) {
  *address = value;
}

// Arithmetic

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __double2hiint(double value) { return int(__builtin_bit_cast(uint64_t, value) >> 32); }
inline int __double2loint(double value) { return int(__builtin_bit_cast(uint64_t, value)); }
inline double __hiloint2double(int high, int low) {
  return __builtin_bit_cast(double, uint64_t(unsigned(high)) << 32 | unsigned(low));
}
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t(a) * b >> 64; }

// Not every host compiler has this type.
#define _Float16 emulator::Half

// Shuffles

template <class T>
T __shfl(T value, int lane, int width, int flipped = 0) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  return __builtin_bit_cast(T, Bits(emulator::shuffle(__builtin_bit_cast(Bits, value), lane, width, flipped)));
}

template <class T>
T __shfl_xor(T value, int bits) {
  return __shfl(value, 0, 1, bits);
}

#if EMULATED_WARP == 32
#define __shfl_sync(mask, ...) __shfl(__VA_ARGS__)
#define __shfl_xor_sync(mask, ...) __shfl_xor(__VA_ARGS__)
#endif

// Atomics, on global memory. They are out of line, where the race check does not see them.

void atomicAdd(float* address, float value);
void atomicAdd(double* address, double value);
unsigned long long atomicExch(unsigned long long* address, unsigned long long value);

inline void atomicAdd(float4* address, float4 value) {
  float* const lanes = &const_cast<float4&>(aligned(*address)).x;
  atomicAdd(lanes, value.x);
  atomicAdd(lanes + 1, value.y);
  atomicAdd(lanes + 2, value.z);
  atomicAdd(lanes + 3, value.w);
}

// The runtime. An error is its own message, and work is done when its call returns.

using cudaError_t = const char*;
using cudaStream_t = void*;
constexpr cudaError_t cudaSuccess = nullptr;

// An attribute is its own value. With one multiprocessor, small cases outgrow the grid.
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount = 1, cudaDevAttrComputeCapabilityMajor = 9 };
struct cudaFuncAttributes {};

inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}
// There is one device, so a launch that sets it has either named another, or made a needless and costly call.
inline cudaError_t cudaSetDevice(int device) { return device ? "invalid device ordinal" : "the device was set again"; }
inline cudaError_t cudaDriverGetVersion(int*) { return "no driver"; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = which;
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* data, int byte, size_t bytes, cudaStream_t stream) {
  emulator::use_stream(stream);
  std::memset(data, byte, bytes);
  return cudaSuccess;
}

// Every kernel that the code can launch has one of these from the time that the library loads.
template <class Argument>
inline emulator::Record& emulated_record = emulator::enrol(typeid(Argument).name());

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t stream) {
  static_assert(sizeof(Argument) <= 4096, "a kernel's arguments are at most 4 KB");
  const auto thread = [](void (*kernel)(), void* argument) {
    reinterpret_cast<void (*)(Argument)>(kernel)(*static_cast<Argument*>(argument));
  };
  emulator::use_stream(stream);
  return emulator::launch({thread, reinterpret_cast<void (*)()>(kernel), arguments[0], grid, block, shared_bytes},
                          emulated_record<Argument>);
}
