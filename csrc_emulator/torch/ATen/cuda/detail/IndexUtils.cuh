// Describing a tensor to a kernel. Torch's own header needs functions that only its CUDA library has.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/core/TensorBase.h>
#include <ATen/native/CanUse32BitIndexMath.h>
#include <cuda_runtime.h>

#include <ATen/cuda/detail/TensorInfo.cuh>
#include <algorithm>

namespace at::cuda::detail {

using at::native::canUse32BitIndexMath;

inline bool maybeOverlappingIndices(const TensorBase& tensor) { return has_internal_overlap(tensor) != MemOverlap::No; }

template <class T, class Index>
TensorInfo<T, Index> getTensorInfo(const TensorBase& tensor) {
  TORCH_CHECK(tensor.dim() <= MAX_TENSORINFO_DIMS, "a tensor has ", tensor.dim(), " axes, too many for a TensorInfo");
  Index sizes[MAX_TENSORINFO_DIMS];
  Index strides[MAX_TENSORINFO_DIMS];
  std::copy_n(tensor.sizes().begin(), tensor.dim(), sizes);
  std::copy_n(tensor.strides().begin(), tensor.dim(), strides);
  return TensorInfo<T, Index>(const_cast<T*>(tensor.const_data_ptr<T>()), tensor.dim(), sizes, strides);
}

}  // namespace at::cuda::detail
