// Kernels whose paths and results are known by hand, for `test_machine_code.py`. Each takes an input and an output.
#include <cuda_fp16.h>
#include <mma.h>

// Each thread multiplies and adds as often as its input says.
extern "C" __global__ void repeats(const int* in, float* out) {
  const int item = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
  float value = 0;
#pragma unroll 1
  for (int step = 0; step < in[item]; ++step) value = fmaf(value, 0.5f, 1);
  out[item] = value;
}

// The division of 64 bits is a subroutine, and that of 32 goes through a reciprocal.
extern "C" __global__ void __launch_bounds__(192) integers(const long long* in, long long* out) {
  const long long a = in[2 * threadIdx.x], b = in[2 * threadIdx.x + 1];
  const long long results[] = {a / b, int(a) % int(b), a * b, b - 8 * a, a >> (b & 63), max(a, b), __popcll(a)};
  for (int i = 0; i < 7; ++i) out[7 * threadIdx.x + i] = results[i];
}

// The sum of the block's inputs, and then how often each residue modulo 4 occurs.
extern "C" __global__ void sums(const int* in, float* out) {
  __shared__ float totals[5];
  if (threadIdx.x < 5) totals[threadIdx.x] = 0;
  __syncthreads();
  int value = in[threadIdx.x];
  atomicAdd(totals + 1 + (value & 3), 1);
  for (int bits = 1; bits < 32; bits *= 2) value += __shfl_xor_sync(~0u, value, bits);
  if (threadIdx.x % 32 == 0) atomicAdd(totals, value);
  __syncthreads();
  if (threadIdx.x < 5) out[threadIdx.x] = totals[threadIdx.x];
}

// Each lane's equals in its warp, and the warp's greatest value.
extern "C" __global__ void equals(const int* in, int* out) {
  out[threadIdx.x] = __match_any_sync(~0u, in[threadIdx.x]);
  out[32 + threadIdx.x] = __reduce_max_sync(~0u, in[threadIdx.x]);
}

// Whether any of the block's inputs is 5, and whether all are.
extern "C" __global__ void fives(const int* in, int* out) {
  out[0] = __syncthreads_or(in[threadIdx.x] == 5) != 0;
  out[1] = __syncthreads_and(in[threadIdx.x] == 5) != 0;
}

// One more than the product of two matrices of 16 by 16, through shared memory. NVIDIA deals out the fragments.
extern "C" __global__ void product(const __half* in, float* out) {
  using namespace nvcuda::wmma;
  __shared__ __align__(32) __half tiles[512];
  for (int i = threadIdx.x; i < 512; i += 32) tiles[i] = in[i];
  __syncwarp();
  fragment<matrix_a, 16, 16, 16, __half, row_major> left;
  fragment<matrix_b, 16, 16, 16, __half, row_major> right;
  fragment<accumulator, 16, 16, 16, float> sums;
  load_matrix_sync(left, tiles, 16);
  load_matrix_sync(right, tiles + 256, 16);
  fill_fragment(sums, 1);
  mma_sync(sums, left, right, sums);
  store_matrix_sync(out, sums, 16, mem_row_major);
}
