// There is one device.
#pragma once

#include <c10/core/Device.h>
#include <c10/cuda/CUDAException.h>

namespace c10::cuda {

inline DeviceIndex device_count() { return 1; }
inline DeviceIndex current_device() { return 0; }
inline void set_device(int64_t index) { TORCH_CHECK(index <= 0, "the emulator has one device, and no device ", index); }
inline void device_synchronize() {}
inline void stream_synchronize(cudaStream_t) {}

inline cudaError_t SetDevice(DeviceIndex index) { return cudaSetDevice(index); }
inline cudaError_t MaybeSetDevice(DeviceIndex index) { return cudaSetDevice(index); }

inline cudaError_t GetDevice(DeviceIndex* index) {
  *index = 0;
  return cudaSuccess;
}

}  // namespace c10::cuda

namespace at::cuda {
using namespace c10::cuda;
}
