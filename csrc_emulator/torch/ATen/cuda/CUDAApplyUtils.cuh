// Extensions include this for what it includes.
#pragma once

#include <ATen/ceil_div.h>
#include <ATen/cuda/CUDAContext.h>

#include <ATen/cuda/ApplyGridUtils.cuh>
#include <ATen/cuda/Atomic.cuh>
#include <ATen/cuda/detail/IndexUtils.cuh>

namespace at::cuda {

template <class T>
T ATenCeilDiv(T count, T size) {
  return at::ceil_div(count, size);
}

}  // namespace at::cuda
