// Kernels for tests/backends/test_counts.py, whose counts are known by hand. Each takes an input, an output and a step.
#include <cuda_runtime.h>

#define KERNEL(name, blocks, threads)                                                                     \
  __global__ void name(const float* x, float* y, int step);                                               \
  extern "C" __attribute__((visibility("default"))) void run_##name(const float* x, float* y, int step) { \
    name<<<blocks, threads>>>(x, y, step);                                                                \
  }                                                                                                       \
  __global__ void name(const float* x, float* y, int step)

__constant__ float factors[2] = {2, 3};

KERNEL(strided_read, 2, 64) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] = x[i * step] * factors[i % 2];
}

KERNEL(shifted_write, 1, 64) { y[threadIdx.x + step] = 1; }

KERNEL(vectors, 1, 64) {
  const float4 four = reinterpret_cast<const float4*>(x)[threadIdx.x];
  reinterpret_cast<float4*>(y)[threadIdx.x] = make_float4(four.w, four.z, four.y + 1, four.x);
}

KERNEL(four_scalars, 1, 64) {
  for (int i = 0; i < step; ++i) y[4 * threadIdx.x + i] = 1;
}

// A lane skips the second read in one turn of every `step`, each lane in another.
KERNEL(divergent, 1, 64) {
  float sum = 0;
  for (int turn = 0; turn < 2 * step; ++turn) {
    sum += x[turn * 64 + threadIdx.x];
    if ((turn + threadIdx.x) % step) sum += x[4096 + turn * 64 + threadIdx.x];
  }
  y[threadIdx.x] = sum;
}

// Every read has a guard, as at the edge of an image. In each turn a quarter of the lanes skip one of them.
KERNEL(guarded, 1, 64) {
  float sum = 0;
  for (int turn = 0; turn < step; ++turn) {
    const int skipped = (turn + threadIdx.x) % 4;
    const float* row = x + turn * 256 + threadIdx.x;
    if (threadIdx.x == 5 || skipped != 0) sum += row[0];
    if (threadIdx.x == 5 || skipped != 1) sum -= row[64];
    if (threadIdx.x == 5 || skipped != 2) sum *= row[128];
  }
  y[threadIdx.x] = sum;
}

// Lanes leave the inner loop at different times, and meet again after it.
KERNEL(uneven_loops, 1, 64) {
  for (int outer = 0; outer < step; ++outer) {
    float sum = x[4096 + outer * 64 + threadIdx.x];
    for (int turn = 0; turn < int(threadIdx.x + outer) % step; ++turn) sum += x[turn * 64 + threadIdx.x];
    y[outer * 64 + threadIdx.x] = sum;
  }
}

KERNEL(branches, 1, 64) {
  for (int turn = 0; turn < step; ++turn) {
    const int i = turn * 64 + threadIdx.x;
    float value = x[i];
    if ((threadIdx.x + turn) % 2) {
      value += x[2048 + i] * x[4096 + i];
    } else {
      y[4096 + i] = value;
    }
    y[i] = value;
  }
}

__device__ __noinline__ float guarded_read(const float* x, bool inside) { return inside ? x[threadIdx.x] : 0; }

// Half of the lanes skip the first call, and must not make their second with the others' first.
KERNEL(two_calls, 1, 64) {
  const float first = guarded_read(x, threadIdx.x % 2);
  y[threadIdx.x] = first + guarded_read(x + 64, true);
}

KERNEL(banks, 1, 64) {
  __shared__ float tile[64 * 33];
  for (int i = threadIdx.x; i < 64 * 33; i += 64) tile[i] = i;
  __syncthreads();
  y[threadIdx.x] = tile[threadIdx.x * step];
}

KERNEL(wide_banks, 1, 64) {
  __shared__ float4 tile[128];
  for (int i = threadIdx.x; i < 128; i += 64) tile[i] = make_float4(i, i, i, i);
  __syncthreads();
  const float4 four = tile[threadIdx.x * step];
  y[threadIdx.x] = four.x + four.w;
}

KERNEL(shared_atomics, 1, 64) {
  __shared__ int bins[64];
  bins[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(&bins[threadIdx.x / step], 1);
}

KERNEL(atomics, 3, 64) { atomicAdd(y + threadIdx.x / step, 1.f); }

KERNEL(vector_atomics, 3, 64) { atomicAdd(reinterpret_cast<float4*>(y) + threadIdx.x, make_float4(1, 2, 3, 4)); }

KERNEL(shuffles, 1, 64) {
  float narrow = threadIdx.x;
  for (int i = 0; i < step; ++i) narrow += __shfl_xor_sync(0xffffffff, narrow, 1 << i);
  y[threadIdx.x] = narrow + __shfl_xor_sync(0xffffffff, double(narrow), 1);
}

KERNEL(half_warps, 1, 32) { y[threadIdx.x] = __shfl_down_sync(0xffffu << (threadIdx.x & 16), x[threadIdx.x], 1, 16); }

extern "C" __attribute__((visibility("default"))) void run_memset(const float*, float* y, int step) {
  cudaDeviceProp device;
  cudaGetDeviceProperties(&device, 0);
  cudaMemset(y, 0, step * device.multiProcessorCount);
}
