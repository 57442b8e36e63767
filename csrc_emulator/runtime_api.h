// The host's side of CUDA. There is one device, and work is done when its call returns, so streams order nothing.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstring>
#include <initializer_list>
#include <map>
#include <mutex>
#include <string>
#include <type_traits>
#include <typeinfo>
#include <utility>

#include "emulator.h"

// Errors. A launch has none to return: it throws, since much code never asks.

enum cudaError {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInitializationError = 3,
  cudaErrorCudartUnloading = 4,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInvalidDeviceFunction = 98,
  cudaErrorNoDevice = 100,
  cudaErrorInvalidDevice = 101,
  cudaErrorNotReady = 600,
  cudaErrorIllegalAddress = 700,
  cudaErrorLaunchOutOfResources = 701,
  cudaErrorLaunchFailure = 719,
  cudaErrorNotSupported = 801,
  cudaErrorUnknown = 999,
};
using cudaError_t = cudaError;

#pragma GCC visibility push(hidden)
namespace emulator {
inline thread_local cudaError_t last_error = cudaSuccess;
inline cudaError_t unless(bool fine, cudaError_t error) { return fine ? cudaSuccess : last_error = error; }
}  // namespace emulator
#pragma GCC visibility pop

inline cudaError_t cudaPeekAtLastError() { return emulator::last_error; }
inline cudaError_t cudaGetLastError() { return std::exchange(emulator::last_error, cudaSuccess); }

inline const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    default:
      return "unknown error";
  }
}
inline const char* cudaGetErrorName(cudaError_t error) { return error ? cudaGetErrorString(error) : "cudaSuccess"; }

// The device.

struct cudaDeviceProp {
  char name[256] = "accelops emulator";
  int major = 9, minor = 0;
  int multiProcessorCount = emulator::multiprocessors();
  int warpSize = EMULATED_WARP;
  int maxThreadsPerBlock = emulator::kMostThreads;
  int maxThreadsPerMultiProcessor = 2048;
  int maxBlocksPerMultiProcessor = 32;
  int maxThreadsDim[3] = {1024, 1024, emulator::kIsAmd ? 1024 : 64};
  int maxGridSize[3] = {INT32_MAX, 65535, 65535};
  int regsPerBlock = 65536, regsPerMultiprocessor = 65536;
  int l2CacheSize = 4 << 20;
  int unifiedAddressing = 1, cooperativeLaunch = 0, integrated = 0;
  size_t sharedMemPerBlock = emulator::kUsualShared;
  size_t sharedMemPerBlockOptin = emulator::kMostShared, sharedMemPerMultiprocessor = emulator::kMostShared;
  size_t totalGlobalMem = size_t(16) << 30, totalConstMem = 64 << 10;
};

// An attribute is the place of its value in `cudaDeviceGetAttribute`.
enum cudaDeviceAttr {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrWarpSize,
  cudaDevAttrMaxThreadsPerBlock,
  cudaDevAttrMaxThreadsPerMultiProcessor,
  cudaDevAttrMaxBlockDimX,
  cudaDevAttrMaxBlockDimY,
  cudaDevAttrMaxBlockDimZ,
  cudaDevAttrMaxGridDimX,
  cudaDevAttrMaxGridDimY,
  cudaDevAttrMaxGridDimZ,
  cudaDevAttrMaxSharedMemoryPerBlock,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMaxSharedMemoryPerMultiprocessor,
};

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int device) {
  const cudaDeviceProp its;
  const int values[] = {
      its.major,
      its.minor,
      its.multiProcessorCount,
      its.warpSize,
      its.maxThreadsPerBlock,
      its.maxThreadsPerMultiProcessor,
      its.maxThreadsDim[0],
      its.maxThreadsDim[1],
      its.maxThreadsDim[2],
      its.maxGridSize[0],
      its.maxGridSize[1],
      its.maxGridSize[2],
      int(its.sharedMemPerBlock),
      int(its.sharedMemPerBlockOptin),
      int(its.sharedMemPerMultiprocessor),
  };
  *value = values[which];
  return emulator::unless(device <= 0, cudaErrorInvalidDevice);
}

// A tensor on the CPU has the index -1, which launchers pass on.
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  return emulator::unless(device <= 0, cudaErrorInvalidDevice);
}

inline cudaError_t cudaSetDevice(int device) {
  if (emulator::kOwnKernels && !device) throw emulator::Fault("the device was set again, which is needless and costly");
  return emulator::unless(device <= 0, cudaErrorInvalidDevice);
}

namespace emulator {
template <class T>
cudaError_t answer(T* place, std::common_type_t<T> value) {
  *place = value;
  return cudaSuccess;
}
}  // namespace emulator

inline cudaError_t cudaGetDevice(int* device) { return emulator::answer(device, 0); }
inline cudaError_t cudaGetDeviceCount(int* count) { return emulator::answer(count, 1); }
inline cudaError_t cudaDriverGetVersion(int* version) { return emulator::answer(version, 0); }  // There is none.
inline cudaError_t cudaRuntimeGetVersion(int* version) { return emulator::answer(version, CUDART_VERSION); }
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaThreadSynchronize() { return cudaSuccess; }

// Streams and events

struct CUstream_st {};
using cudaStream_t = CUstream_st*;
constexpr cudaStream_t cudaStreamLegacy = nullptr, cudaStreamPerThread = nullptr;
enum { cudaStreamDefault = 0, cudaStreamNonBlocking = 1 };

inline cudaError_t cudaStreamCreate(cudaStream_t* stream) { return emulator::answer(stream, new CUstream_st); }
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
inline cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

struct CUevent_st {
  std::chrono::steady_clock::time_point time;
};
using cudaEvent_t = CUevent_st*;
enum { cudaEventDefault = 0, cudaEventBlockingSync = 1, cudaEventDisableTiming = 2 };

inline cudaError_t cudaEventCreate(cudaEvent_t* event, unsigned = 0) { return emulator::answer(event, new CUevent_st); }
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
inline cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t = nullptr) {
  return emulator::answer(&event->time, std::chrono::steady_clock::now());
}
inline cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
inline cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
inline cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned = 0) { return cudaSuccess; }
inline cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return emulator::answer(milliseconds, std::chrono::duration<float, std::milli>(end->time - start->time).count());
}
inline cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

// Memory. A kernel may use pinned and managed memory too.

enum cudaMemcpyKind {
  cudaMemcpyHostToHost,
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaMemcpyDeviceToDevice,
  cudaMemcpyDefault,
};
enum { cudaHostAllocDefault = 0, cudaMemAttachGlobal = 1 };

template <class T>
cudaError_t cudaMalloc(T** address, size_t bytes) {
  *address = static_cast<T*>(emulator::allocate(bytes));
  return emulator::unless(*address, cudaErrorMemoryAllocation);
}
template <class T>
cudaError_t cudaMallocAsync(T** address, size_t bytes, cudaStream_t) {
  return cudaMalloc(address, bytes);
}
template <class T>
cudaError_t cudaMallocManaged(T** address, size_t bytes, unsigned = 0) {
  return cudaMalloc(address, bytes);
}
template <class T>
cudaError_t cudaMallocHost(T** address, size_t bytes, unsigned = 0) {
  return cudaMalloc(address, bytes);
}
template <class T>
cudaError_t cudaHostAlloc(T** address, size_t bytes, unsigned) {
  return cudaMalloc(address, bytes);
}
inline cudaError_t cudaFree(void* address) {
  return emulator::unless(!address || emulator::release(address), cudaErrorInvalidValue);
}
inline cudaError_t cudaFreeAsync(void* address, cudaStream_t) { return cudaFree(address); }
inline cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }
inline cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = cudaDeviceProp().totalGlobalMem;
  return emulator::answer(total, *free);
}

inline cudaError_t cudaMemsetAsync(void* data, int byte, size_t bytes, cudaStream_t stream = nullptr) {
  emulator::use_stream(stream);
  emulator::check_extent(data, bytes, "cudaMemset");
  emulator::count_copy("cudaMemset", 0, bytes);
  if (data) std::memset(data, byte, bytes);
  return emulator::unless(data || !bytes, cudaErrorInvalidValue);
}
inline cudaError_t cudaMemset(void* data, int byte, size_t bytes) { return cudaMemsetAsync(data, byte, bytes); }

inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  emulator::check_extent(to, bytes, "cudaMemcpy");
  emulator::check_extent(from, bytes, "cudaMemcpy");
  emulator::count_copy("cudaMemcpy", bytes, bytes);
  if (to && from) std::memmove(to, from, bytes);
  return emulator::unless((to && from) || !bytes, cudaErrorInvalidValue);
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                                   cudaStream_t = nullptr) {
  return cudaMemcpy(to, from, bytes, kind);
}

template <class Symbol>
cudaError_t cudaMemcpyToSymbolAsync(Symbol& symbol, const void* from, size_t bytes, size_t offset = 0,
                                    cudaMemcpyKind kind = cudaMemcpyHostToDevice, cudaStream_t = nullptr) {
  if (offset + bytes > sizeof(symbol)) throw emulator::Fault("cudaMemcpyToSymbol goes past the end of its symbol");
  return cudaMemcpy(reinterpret_cast<char*>(&symbol) + offset, from, bytes, kind);
}
template <class Symbol>
cudaError_t cudaMemcpyFromSymbolAsync(void* to, const Symbol& symbol, size_t bytes, size_t offset = 0,
                                      cudaMemcpyKind kind = cudaMemcpyDeviceToHost, cudaStream_t = nullptr) {
  if (offset + bytes > sizeof(symbol)) throw emulator::Fault("cudaMemcpyFromSymbol goes past the end of its symbol");
  return cudaMemcpy(to, reinterpret_cast<const char*>(&symbol) + offset, bytes, kind);
}
#define cudaMemcpyToSymbol cudaMemcpyToSymbolAsync
#define cudaMemcpyFromSymbol cudaMemcpyFromSymbolAsync

template <class Symbol>
cudaError_t cudaGetSymbolAddress(void** address, Symbol& symbol) {
  return emulator::answer(address, &symbol);
}

// Kernels

struct cudaFuncAttributes {
  int maxThreadsPerBlock = emulator::kMostThreads, numRegs = 32, ptxVersion = 90, binaryVersion = 90;
  int maxDynamicSharedSizeBytes = emulator::kUsualShared;
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaFuncAttributePreferredSharedMemoryCarveout };
enum cudaFuncCache {
  cudaFuncCachePreferNone,
  cudaFuncCachePreferShared,
  cudaFuncCachePreferL1,
  cudaFuncCachePreferEqual
};
enum { cudaSharedmemCarveoutDefault = -1, cudaSharedmemCarveoutMaxL1 = 0, cudaSharedmemCarveoutMaxShared = 100 };

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel) {
  return emulator::answer(attributes, {});
}
template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, cudaFuncAttribute which, int value) {
  if (which != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  const bool fits = size_t(value) <= emulator::kMostShared;
  if (fits) emulator::permit_shared(value);
  return emulator::unless(fits, cudaErrorInvalidValue);
}
template <class Kernel>
cudaError_t cudaFuncSetCacheConfig(Kernel, cudaFuncCache) {
  return cudaSuccess;
}
inline cudaError_t cudaDeviceSetCacheConfig(cudaFuncCache) { return cudaSuccess; }

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int threads, size_t shared_bytes) {
  const size_t by_memory = emulator::kMostShared / std::max<size_t>(shared_bytes, 1);
  return emulator::answer(blocks, std::min<size_t>({32, 2048 / size_t(std::max(threads, 1)), by_memory}));
}
template <class Kernel>
cudaError_t cudaOccupancyMaxPotentialBlockSize(int* blocks, int* threads, Kernel, size_t = 0, int most_threads = 0) {
  *threads = most_threads > 0 ? std::min(most_threads, 256) : 256;
  return emulator::answer(blocks, 2048 / *threads * cudaDeviceProp().multiProcessorCount);
}

namespace emulator {

#ifdef EMULATED_KNOWS_ITS_WARP
constexpr bool kKnowsItsWarp = true;
#else
constexpr bool kKnowsItsWarp = false;
#endif

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  cudaStream_t stream;
  Configuration(dim3 grid, dim3 block, size_t shared_bytes = 0, cudaStream_t stream = nullptr)
      : grid(grid), block(block), shared_bytes(shared_bytes), stream(stream) {}
};

template <class Body>
struct Launcher {
  Kernel& kernel;
  Site site;
  Body body;
  Configuration configuration;
  const void* function = nullptr;

  // The arguments are evaluated once, here, and each thread gets a copy of them.
  template <class... Arguments>
  void operator()(Arguments... arguments) {
    static_assert((sizeof(Arguments) + ... + 0) <= (kOwnKernels ? 4096 : 32764), "a kernel's arguments are too large");
    auto thread = [&]() EMULATOR_CALLS_THE_KERNEL { body(arguments...); };
    const auto run = [](void* closure) EMULATOR_UNWATCHED { (*static_cast<decltype(thread)*>(closure))(); };
    const uintptr_t begin = std::min({UINTPTR_MAX, uintptr_t(&arguments)...});
    const uintptr_t end = std::max({uintptr_t(0), uintptr_t(&arguments + 1)...});
    const Configuration& its = configuration;
    launch({kernel, site, its.grid, its.block, its.shared_bytes, its.stream, kKnowsItsWarp, run, &thread, begin, end,
            function});
  }
};

template <class Body>
Launcher<Body> launcher(Kernel& kernel, Site site, Body body, Configuration configuration) {
  return {kernel, site, body, configuration};
}

// Every kernel that the code can launch by `cudaLaunchKernel` has one of these from the time that the library loads.
template <class... Parameters>
inline Kernel& kernel_taking = enrol(typeid(void(Parameters...)).name());

template <class... Parameters, size_t... places>
void launch_from(void (*function)(Parameters...), Configuration configuration, void** arguments, Site site,
                 std::index_sequence<places...>) {
  const auto body = [function](auto&... each) EMULATOR_CALLS_THE_KERNEL { function(each...); };
  auto ready = launcher(kernel_taking<Parameters...>, site, body, configuration);
  ready.function = reinterpret_cast<const void*>(function);
  ready(*static_cast<std::remove_reference_t<Parameters>*>(arguments[places])...);
}

}  // namespace emulator

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments,
                             size_t shared_bytes = 0, cudaStream_t stream = nullptr, EMULATOR_CALLER) {
  emulator::launch_from(kernel, {grid, block, shared_bytes, stream}, arguments, site,
                        std::index_sequence_for<Parameters...>());
  return cudaSuccess;
}

namespace emulator {

// The source pass writes `Eraser() * kernel` for `(void*)kernel`, which keeps the way to launch it.
struct Eraser {
  using Launch = void (*)(const void* function, Configuration configuration, void** arguments, Site site);
  static inline std::map<const void*, Launch> launches;
  static inline std::mutex lock;

  template <class... Parameters>
  void* operator*(void (*kernel)(Parameters...)) const {
    const std::lock_guard<std::mutex> hold(lock);
    launches[reinterpret_cast<void*>(kernel)] = [](const void* function, Configuration its, void** arguments,
                                                   Site site) {
      const auto typed = reinterpret_cast<void (*)(Parameters...)>(const_cast<void*>(function));
      launch_from(typed, its, arguments, site, std::index_sequence_for<Parameters...>());
    };
    return reinterpret_cast<void*>(kernel);
  }
};

}  // namespace emulator

inline cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                    size_t shared_bytes = 0, cudaStream_t stream = nullptr, EMULATOR_CALLER) {
  std::unique_lock<std::mutex> hold(emulator::Eraser::lock);
  const auto found = emulator::Eraser::launches.find(kernel);
  if (found == emulator::Eraser::launches.end()) {
    throw emulator::Fault(std::string(site.file) + ":" + std::to_string(site.line) +
                          ": the emulator does not know this kernel's parameters; pass cudaLaunchKernel the kernel "
                          "itself, or cast it with (void*) in the file that defines it");
  }
  hold.unlock();
  found->second(kernel, {grid, block, shared_bytes, stream}, arguments, site);
  return cudaSuccess;
}
