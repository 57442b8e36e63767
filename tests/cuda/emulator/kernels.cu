// Kernels for tests/backends/test_emulator_checks.py. Each launcher takes an input, an output and a number.
//
// A comment that starts with "here" marks the line that a fault must name.
#include <cuda_runtime.h>

#define LAUNCHER(name) \
  static void name(const float* x, float* y, int n);                                                              \
  extern "C" __attribute__((visibility("default"))) const char* run_##name(const float* x, float* y, int n) { \
    return caught(name, x, y, n);                                                                                 \
  }                                                                                                               \
  static void name(const float* x, float* y, int n)

static const char* caught(void (*launcher)(const float*, float*, int), const float* x, float* y, int n) {
  static char message[2048];
  try {
    launcher(x, y, n);
    return nullptr;
  } catch (const std::exception& error) {
    return strncpy(message, error.what(), sizeof(message) - 1);
  }
}

// Correct kernels

template <class T, int kStep>
__global__ void __launch_bounds__(256) scale(const T* __restrict__ x, T* __restrict__ y, int n, const T* bias) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = x[i] * kStep + (bias ? *bias : 0);  // here: scale
}
LAUNCHER(elementwise) { scale<float, (3 > 2) + 1> << <(n + 255) / 256, 256, 0, 0>> >(x, y, n, NULL); }

namespace inner {
__constant__ float offsets[3];
__device__ int calls;
__global__ void indices(float* y) {
  const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  y[block * 30 + thread] = block * 30 + thread + offsets[2];
  atomicAdd(&calls, 1);
}
}  // namespace inner
LAUNCHER(three_axes) {
  const dim3 gridDim(2, 3, 4), blockDim(5, 3, 2);
  const float offsets[3] = {0, 0, 0.5f};
  int calls = 0;
  cudaMemcpyToSymbol(inner::offsets, offsets, sizeof(offsets));
  cudaMemcpyToSymbol(inner::calls, &calls, sizeof(calls));
  if (n) inner::indices<<<gridDim, blockDim>>>(y);
  cudaMemcpyFromSymbol(&calls, inner::calls, sizeof(calls));
  y[720] = calls;
}

__global__ void transpose(const float* x, float* y) {
  static __shared__ float tile[16][17], unused[2];
  extern __shared__ __align__(16) unsigned char bytes[];
  float* const copy = reinterpret_cast<float*>(bytes);
  const auto store = [=](float value) { tile[threadIdx.y][threadIdx.x] = value; };
  const int i = threadIdx.y * 16 + threadIdx.x, first = blockIdx.x * 256;
  store(x[first + i]);
  copy[i] = x[first + i];
  __syncthreads();
  y[first + i] = tile[threadIdx.x][threadIdx.y] + copy[255 - i];
}
LAUNCHER(tiles) {
  void* arguments[] = {&x, &y};
  void* const erased = (void*)transpose;
  cudaLaunchKernel(erased, n / 256, dim3(16, 16), arguments, 1024, nullptr);
}

__global__ void any_width(const float* x, float* y) {
  __shared__ float total;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
  float sum = x[blockIdx.x * 256 + threadIdx.x];
  for (int step = warpSize / 2; step; step /= 2) sum += __shfl_down_sync(0xffffffff, sum, step);
  if (threadIdx.x % warpSize == 0) atomicAdd(&total, sum);
  const int positive = __syncthreads_count(x[blockIdx.x * 256 + threadIdx.x] > 0);
  if (threadIdx.x == 0) y[blockIdx.x] = total + positive;
}
LAUNCHER(sums) { any_width<<<n / 256, 256>>>(x, y); }

__global__ void voting(const float* x, float* y) {
  const int lane = threadIdx.x;
  y[lane] = __popcll(__ballot_sync(0xffffffff, x[lane] > 0));
  if (lane % 3 == 0) y[32 + lane] = __popcll(__activemask());
  if (lane < 8) y[64 + lane] = __shfl_xor_sync(0xff, x[lane], 5);
  y[96 + lane] = __shfl_up_sync(0xffffffff, x[lane], 3, 8);
  y[128 + lane] = __popcll(__match_any_sync(0xffffffff, lane / 5)) + __reduce_add_sync(0xffffffff, lane);
}
LAUNCHER(votes) { voting<<<1, 32>>>(x, y); }

// Each block waits for the one before it, and its threads take a lock in turn.
__global__ void chained(float* y, volatile int* done, int* lock) {
  if (threadIdx.x == 0) {
    while (*done != blockIdx.x) continue;
  }
  __syncthreads();
  while (atomicCAS(lock, 0, 1)) continue;
  *static_cast<volatile float*>(y) += 1;
  atomicExch(lock, 0);
  __syncthreads();
  if (threadIdx.x == 0) *done = blockIdx.x + 1;
}
LAUNCHER(waits) {
  int* flags;
  cudaMalloc(&flags, 2 * sizeof(int));
  cudaMemset(flags, 0, 2 * sizeof(int));
  chained<<<n, 40>>>(y, flags, flags + 1);
  cudaFree(flags);
}

__global__ void large(float* y) {
  extern __shared__ float all[];
  all[15000] = 7;
  *y = all[15000];
}
LAUNCHER(opts_in) {
  if (n) cudaFuncSetAttribute(large, cudaFuncAttributeMaxDynamicSharedMemorySize, 64000);
  large<<<1, 1, 64000>>>(y);
}

// Kernels that hardware often runs rightly

__global__ void in_step(const float* x, float* y) {
  __shared__ volatile float sums[96];
  const int t = threadIdx.x;
  sums[t] = x[t];
  __syncthreads();
  if (t >= 32) return;
  for (int step = 32; step; step /= 2) sums[t] += sums[t + step];  // here: in_step
  if (t == 0) *y = sums[0];
}
LAUNCHER(old_sum) { in_step<<<1, 96>>>(x, y); }

__global__ void reversing(const float* x, float* y) {
  __shared__ float staged[128];
  staged[threadIdx.x] = 0;
  __syncthreads();
  staged[threadIdx.x] = x[threadIdx.x];
  y[threadIdx.x] = staged[127 - threadIdx.x];  // here: reversing
}
LAUNCHER(missing_barrier) { reversing<<<1, 128>>>(x, y); }

__global__ void reusing(const float* x, float* y) {
  __shared__ float value;
  for (int i = 0; i < 3; ++i) {
    if (threadIdx.x == 0) value = x[i];  // here: reusing
    __syncthreads();
    y[threadIdx.x] += value;
  }
}
LAUNCHER(missing_second_barrier) { reusing<<<1, 128>>>(x, y); }

__global__ void overwriting(const float* x, float* y) {
  __shared__ float staged[64];
  if (threadIdx.x >= 16) staged[threadIdx.x] = 0;  // here: overwriting
  staged[threadIdx.x + 15] = x[threadIdx.x];
  __syncthreads();
  y[threadIdx.x] = staged[threadIdx.x + 15];
}
LAUNCHER(missing_between_writes) { overwriting<<<1, 32>>>(x, y); }

__global__ void forgetting(float* y) {
  __shared__ float staged[64];
  if (threadIdx.x != 9 || blockIdx.x != 1) staged[threadIdx.x] = 1;
  __syncthreads();
  y[blockIdx.x * 64 + threadIdx.x] = staged[63 - threadIdx.x];  // here: forgetting
}
LAUNCHER(uninitialised) { forgetting<<<2, 64>>>(y); }

__global__ void leaving(float* y) {
  if (threadIdx.x > 40) return;
  __syncthreads();  // here: leaving
  y[threadIdx.x] = 1;
}
LAUNCHER(early_exit) { leaving<<<1, 64>>>(y); }

__global__ void halving(const float* x, float* y) {
  if (threadIdx.x < 16) y[threadIdx.x] = __shfl_sync(0xffffffff, x[threadIdx.x], 0);  // here: halving
  __syncthreads();
}
LAUNCHER(wrong_mask) { halving<<<1, 32>>>(x, y); }

__global__ void shifting(float* y, int n) { y[threadIdx.x] = 1u << (threadIdx.x + n); }  // here: shifting
LAUNCHER(wide_shift) { shifting<<<1, 32>>>(y, n); }

// Faulty kernels

LAUNCHER(overrun) { scale<float, 1><<<8, 256>>>(y, y + 1, n, nullptr); }
LAUNCHER(host_pointer) { scale<float, 1><<<1, 32>>>(x, new float[32], 32, nullptr); }
LAUNCHER(null_pointer) { scale<float, 1><<<1, 32>>>(nullptr, y, 32, nullptr); }
LAUNCHER(wide_block) { scale<float, 1><<<1, n>>>(x, y, 0, nullptr); }
LAUNCHER(tall_grid) { scale<float, 1><<<dim3(1, n), 1>>>(x, y, 0, nullptr); }
LAUNCHER(long_memset) { cudaMemsetAsync(y, 0, 4 * n + 1); }

__global__ void faulty(const float* x, float* y, int n) {
  __shared__ float first[32], second[32];
  float* const pointer = first;
  const int t = threadIdx.x;
  second[t] = 0;
  if (n == 0) pointer[t + 1] = 0;                                      // here: shared overrun
  if (n == 1 && t < 16) __syncthreads();                               // here: divergent
  if (n == 2) y[t] = 100 / (t - 7);                                    // here: division
  if (n == 3) assert(t != 5);                                          // here: assertion
  if (n == 4) *reinterpret_cast<float4*>(y + 1 + 4 * t) = *reinterpret_cast<const float4*>(x);  // here: misaligned
  if (n == 5) memcpy(y + 1020, x, 4 * t);                              // here: memcpy
  if (n == 6) atomicAdd(y - t, 1.0f);                                  // here: atomic
  __syncthreads();
}
LAUNCHER(fault) { faulty<<<1, 32>>>(x, y, n); }

__global__ void greedy(float* y) {
  __shared__ float most[12000], rest[5000];
  y[0] = most[0] = rest[0] = 1;
}
LAUNCHER(too_much_static) { greedy<<<1, 1>>>(y); }

__global__ void adding(const float* x, float* y) { *y += x[blockIdx.x * 32 + threadIdx.x] + *y; }  // here: adding
LAUNCHER(missing_atomic) { adding<<<2, 32>>>(x, y); }

__global__ void narrow(const float* x, float* y) {
  float sum = x[threadIdx.x];
  for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(0xffffffff, sum, step);
  if (threadIdx.x % warpSize == 0) atomicAdd(y + 1, 0.0f), y[2 + threadIdx.x / 32] = sum;  // here: narrow
}
LAUNCHER(assumes_32) { narrow<<<1, 64>>>(x, y); }

template <class T>
__device__ void never_instantiated(T* at) {
  asm volatile("cp.async.wait_all;" ::: "memory");
}
__global__ void assembly(const float* x, float* y) {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  asm("ex2.approx.ftz.f32 %0, %1;"
      : "=f"(y[lane])
      : "f"(x[lane]));
}
LAUNCHER(ptx) { assembly<<<1, 32>>>(x, y); }
