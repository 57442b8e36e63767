// A launch has ended when it returns, so the default stream stands for every stream.
#pragma once

#include <c10/core/Stream.h>
#include <c10/cuda/CUDAFunctions.h>

namespace c10::cuda {

struct CUDAStream {
  CUDAStream() = default;
  explicit CUDAStream(Stream) {}
  cudaStream_t stream() const { return nullptr; }
  operator cudaStream_t() const { return stream(); }
  Stream unwrap() const { return Stream(Stream::DEFAULT, device()); }
  operator Stream() const { return unwrap(); }
  Device device() const { return kCPU; }
  DeviceIndex device_index() const { return 0; }
  StreamId id() const { return 0; }
  bool query() const { return true; }
  void synchronize() const {}
  bool operator==(const CUDAStream&) const { return true; }
  bool operator!=(const CUDAStream&) const { return false; }
};

inline CUDAStream getCurrentCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getStreamFromPool(bool /* urgent */ = false, DeviceIndex = -1) { return {}; }
inline CUDAStream getStreamFromExternal(cudaStream_t, DeviceIndex) { return {}; }
inline void setCurrentCUDAStream(CUDAStream) {}

}  // namespace c10::cuda
