// Many extensions include this and call nothing in it.
#pragma once

#include <ATen/cuda/CUDAContext.h>

namespace at::cuda::blas {

template <class T = void, class... Arguments>
EMULATOR_REFUSES("cuBLAS; call at::addmm")
void gemm(Arguments...);
template <class T = void, class... Arguments>
EMULATOR_REFUSES("cuBLAS; call at::baddbmm")
void bgemm(Arguments...);
template <class T = void, class... Arguments>
EMULATOR_REFUSES("cuBLAS; call at::addmv")
void gemv(Arguments...);

}  // namespace at::cuda::blas
