// The kernels of `binding.cpp`. Between them they use torch's helpers for CUDA, in old spellings and in new.
#include <ATen/ATen.h>
#include <ATen/AccumulateType.h>
#include <ATen/cuda/CUDAContext.h>
#include <ATen/cuda/detail/KernelUtils.h>
#include <THC/THC.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAMathCompat.h>

#include <ATen/cuda/CUDAApplyUtils.cuh>
#include <ATen/native/cuda/KernelUtils.cuh>
#include <THC/THCAtomics.cuh>
#include <THC/THCDeviceUtils.cuh>

template <class T>
using Matrix = at::PackedTensorAccessor32<T, 2, at::RestrictPtrTraits>;

template <class T>
__global__ void scale_kernel(const Matrix<T> input, Matrix<T> output, at::acc_type<T, true> factor) {
  for (int column = threadIdx.x; column < input.size(1); column += blockDim.x) {
    output[blockIdx.x][column] = input[blockIdx.x][column] * factor;
  }
}

at::Tensor scale_cuda(at::Tensor input, double factor) {
  const at::cuda::CUDAGuard guard(input.get_device());
  C10_CUDA_CHECK(c10::cuda::MaybeSetDevice(input.get_device()));
  const at::Device device(at::kCUDA, input.get_device());
  at::Tensor output = at::empty(input.sizes(), at::dtype(input.scalar_type()).device(device));
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(input.type(), "scale", [&] {
    scale_kernel<scalar_t><<<input.size(0), 32, 0, at::cuda::getCurrentCUDAStream()>>>(
        input.packed_accessor32<scalar_t, 2, at::RestrictPtrTraits>(),
        output.packed_accessor32<scalar_t, 2, at::RestrictPtrTraits>(), factor);
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return output;
}

template <class T>
C10_LAUNCH_BOUNDS_1(64)
__global__
    void histogram_kernel(at::cuda::detail::TensorInfo<int64_t, int> bins, const T* weights, T* sums, int count) {
  CUDA_KERNEL_LOOP(i, bins.sizes[0]) {
    const int64_t bin = bins.data[i * bins.strides[0]];
    CUDA_KERNEL_ASSERT(bin < count);
    if (i % 3 == 0) atomicAdd(sums + bin, __ldg(weights + i));
    if (i % 3 == 1) gpuAtomicAdd(sums + bin, weights[i]);
    if (i % 3 == 2) at::native::fastAtomicAdd(sums, int(bin), count, weights[i], true);
  }
}

at::Tensor histogram(at::Tensor bins, at::Tensor weights, int64_t count) {
  at::Tensor sums = at::zeros({count}, weights.scalar_type()).cuda();
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, weights.scalar_type(), "histogram", [&] {
    histogram_kernel<<<THCCeilDiv(bins.numel(), 64L), 64>>>(at::cuda::detail::getTensorInfo<int64_t, int>(bins),
                                                            weights.contiguous().const_data_ptr<scalar_t>(),
                                                            sums.data<scalar_t>(), count);
  });
  THCudaCheck(cudaGetLastError());
  return sums;
}

// Each warp sums the magnitudes of its elements.
__global__ void warp_sums_kernel(const at::Half* input, at::Half* sums) {
  __half sum = at::Half(c10::cuda::compat::abs(float(input[threadIdx.x])));
  for (int step = C10_WARP_SIZE / 2; step > 0; step /= 2) {
    const at::Half mine = sum;
    sum = __hadd(sum, __shfl_xor_sync(__activemask(), mine.operator __half(), step));
  }
  if (threadIdx.x % C10_WARP_SIZE == 0) sums[threadIdx.x / C10_WARP_SIZE] = sum;
}

at::Tensor warp_sums(at::Tensor input) {
  const int warps = input.numel() / at::cuda::getCurrentDeviceProperties()->warpSize;
  THCState* state = at::globalContext().lazyInitCUDA();
  auto* scratch = static_cast<at::Half*>(THCudaMalloc(state, warps * sizeof(at::Half)));
  warp_sums_kernel<<<1, input.numel()>>>(input.data_ptr<at::Half>(), scratch);
  at::Tensor sums = at::empty({warps}, input.options().device(at::kCPU));
  AT_CUDA_CHECK(cudaMemcpy(sums.data_ptr(), scratch, sums.nbytes(), cudaMemcpyDeviceToHost));
  THCudaFree(state, scratch);
  return sums;
}

// The rest have bugs.

__global__ void fill_kernel(float* output) {
  output[blockIdx.x * blockDim.x + threadIdx.x] = 1;  // This has no bound.
}

// It also lacks its `return`, which nvcc forgives.
int fill(at::Tensor output, int count) { fill_kernel<<<1, count>>>(output.data_ptr<float>()); }

void fill_freed() {
  float* output = at::empty({4}, at::device(at::Device("cuda"))).data_ptr<float>();
  fill_kernel<<<1, 4>>>(output);
}

__global__ void reverse_kernel(float* values) {
  __shared__ float staged[128];
  staged[threadIdx.x] = values[threadIdx.x];
  values[threadIdx.x] = staged[127 - threadIdx.x];
}

at::Tensor reversed_without_barrier(at::Tensor input) {
  at::Tensor values = input.clone();
  reverse_kernel<<<1, 128>>>(static_cast<float*>(values.mutable_data_ptr()));
  return values;
}
