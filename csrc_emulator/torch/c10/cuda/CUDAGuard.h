// With one device and one stream, a guard has nothing to switch.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <optional>

namespace c10::cuda {

struct CUDAGuard {
  explicit CUDAGuard(int64_t index) { set_index(index); }
  explicit CUDAGuard(Device) {}
  void set_index(int64_t index) { cuda::set_device(index); }
  void set_device(Device) {}
  void reset_device(Device) {}
  Device original_device() const { return kCPU; }
  Device current_device() const { return kCPU; }
};

struct OptionalCUDAGuard : CUDAGuard {
  explicit OptionalCUDAGuard(std::optional<Device> = {}) : CUDAGuard(0) {}
  explicit OptionalCUDAGuard(std::optional<DeviceIndex> index) : CUDAGuard(index.value_or(0)) {}
  void reset() {}
};

struct CUDAStreamGuard {
  explicit CUDAStreamGuard(Stream) {}
  void reset_stream(Stream) {}
  CUDAStream original_stream() const { return {}; }
  CUDAStream current_stream() const { return {}; }
};

struct OptionalCUDAStreamGuard {
  explicit OptionalCUDAStreamGuard(std::optional<Stream> = {}) {}
  void reset_stream(Stream) {}
  void reset() {}
};

}  // namespace c10::cuda
