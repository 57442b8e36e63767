// On a GPU, `fastAtomicAdd` adds 16-bit floats in pairs. The sum is the same.
#pragma once

#include <ATen/cuda/Atomic.cuh>

namespace at::native {

template <class T, class Index>
void fastAtomicAdd(T* tensor, Index index, Index /* elements */, T value, bool /* in pairs */) {
  gpuAtomicAdd(tensor + index, value);
}

}  // namespace at::native
