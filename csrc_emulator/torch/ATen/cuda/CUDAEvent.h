// An event has happened as soon as it is recorded.
#pragma once

#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>

namespace at::cuda {

struct CUDAEvent {
  CUDAEvent(unsigned /* flags */ = 0) {}
  void record(const CUDAStream& = {}) {}
  void block(const CUDAStream&) {}
  bool query() const { return true; }
  void synchronize() const {}
};

}  // namespace at::cuda
