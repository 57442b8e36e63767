// Kernels with and without the faults that `ci/resources.py` looks for. It knows a tuned kernel by its name.
#include <cuda_runtime.h>

template <class T>
struct Vectors {};

// Four loads, which each need the one before if they are chained.
template <class V, bool kChained>
__global__ void BandGradient(const uint4* in, unsigned* out) {
  unsigned sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint4 words = in[threadIdx.x + 1024 * i + (kChained ? sum : 0)];
    sum += words.x ^ words.y ^ words.z ^ words.w;
  }
  out[threadIdx.x] = sum;
}

template __global__ void BandGradient<Vectors<float>, false>(const uint4*, unsigned*);
template __global__ void BandGradient<Vectors<float>, true>(const uint4*, unsigned*);

#ifdef __HIP_DEVICE_COMPILE__
// It holds more scalars at once than there are SGPRs.
__global__ void crowded() {
  int scalars[120];
#pragma unroll
  for (int& each : scalars) asm volatile("s_mov_b32 %0, 1" : "=s"(each));
#pragma unroll
  for (int each : scalars) asm volatile("" ::"s"(each));
}
#endif
