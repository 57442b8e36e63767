// Vectors, device mathematics, 16-bit floats and atomics. The facts are those of CUDA's documentation.
#include <cuComplex.h>
#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <device_launch_parameters.h>
#include <math_constants.h>

#include <algorithm>
#include <climits>
#include <cmath>

#include "harness.h"

using namespace std;

static_assert(CUDA_VERSION >= 11000);
static_assert(sizeof(char3) == 3 && alignof(char2) == 2 && alignof(uchar4) == 4 && alignof(short4) == 8);
static_assert(sizeof(float3) == 12 && alignof(float3) == 4 && alignof(float2) == 8 && alignof(int4) == 16);
static_assert(sizeof(double2) == 16 && alignof(double2) == 16 && alignof(longlong2) == 16);
static_assert(sizeof(half) == 2 && alignof(half2) == 4 && sizeof(nv_bfloat16) == 2 && alignof(nv_bfloat162) == 4);

// CUDA lacks this, so its users write it.
__device__ float atomicMax(float* address, float value) {
  return __int_as_float(atomicMax(reinterpret_cast<int*>(address), __float_as_int(value)));
}

#define CONVERSIONS(name, half)                        \
  ROWS(name##_conversions, 6) {                        \
    row[0] = __##half##2float(__double2##half(a));     \
    row[1] = __##half##2float(__float2##half(b));      \
    row[2] = __##half##2float(__float2##half##_rz(b)); \
    row[3] = __##half##2float(__float2##half##_rd(b)); \
    row[4] = __##half##2float(__float2##half##_ru(b)); \
    row[5] = __##half##2float(__ushort_as_##half(c));  \
  }
CONVERSIONS(float16, half)
CONVERSIONS(bfloat16, bfloat16)

#define ARITHMETIC(name, T, Pair)                                       \
  ROWS(name##_arithmetic, 8) {                                          \
    const T x = a, y = b, z = c;                                        \
    row[0] = float(x + y);                                              \
    row[1] = float(x - y);                                              \
    row[2] = float(x * y);                                              \
    row[3] = float(x / y);                                              \
    row[4] = __high2float(__hfma2(Pair(z, x), Pair(z, y), Pair(x, z))); \
    row[5] = float(__hmax(x, y));                                       \
    row[6] = x < y;                                                     \
    row[7] = __hgeu(x, y);                                              \
  }
ARITHMETIC(float16, half, half2)
ARITHMETIC(bfloat16, nv_bfloat16, nv_bfloat162)

ROWS(functions, 9) {
  row[0] = erfinv(a);
  row[1] = erfcinv(b);
  row[2] = normcdfinv(b);
  row[3] = rsqrt(b);
  row[4] = normcdf(c);
  row[5] = erfcx(c);
  row[6] = sinpi(c);
  row[7] = cospi(c);
  row[8] = rcbrt(c);
}

FACTS(integers, 1) {
  EXPECT(min(-1, 2u) == 2 && max(-1, 2) == 2 && max(1ll << 40, 3ll) == 1ll << 40 && min(size_t(5), 7l) == 5);
  EXPECT(__popc(0xf0f0u) == 8 && __popcll(~0ull) == 64 && __clz(0) == 32 && __clz(1) == 31 && __clzll(1ll) == 63);
  EXPECT(__ffs(0) - 1 < 0 && __ffs(8) == 4 && __ffsll(1ll << 40) == 41);
  EXPECT(__brev(3u) == 0xc0000000u && __brevll(1ull) == 1ull << 63);
  EXPECT(__byte_perm(0x33221100u, 0x77665544u, 0x7250u) == 0x77225500u);
  EXPECT(__funnelshift_l(0x80000000u, 1u, 33u) == 3 && __funnelshift_lc(5u, 1u, 33u) == 5);
  EXPECT(__funnelshift_r(2u, 1u, 33u) == 0x80000001u && __funnelshift_rc(2u, 7u, 33u) == 7);
  EXPECT(__umulhi(1u << 31, 6u) == 3 && __mulhi(INT_MIN, 6) == -3 && __umul64hi(1ull << 63, 6ull) == 3);
  EXPECT(__mul24(0x01ffffff, 5) == -5 && __umul24(0x01000002u, 5u) == 10);
  EXPECT(__hadd(INT_MAX, INT_MAX) == INT_MAX && __rhadd(1, 2) == 2 && __uhadd(~0u, ~0u) == ~0u &&
         __sad(-2, 3, 1u) == 6);
  EXPECT(__dp4a(0x01ff0203, 0x02020202, 1) == 11 && __dp4a(0x01ff0203u, 0x02020202u, 1u) == 523);
  EXPECT(__ldg(failed + 1) == 0 && __ldcg(reinterpret_cast<const int4*>(failed) + 1).w == 0);
}

FACTS(floats, 1) {
  const float zero = failed[1], nan = zero / zero;
  EXPECT(sizeof(exp(zero)) == 4 && sizeof(rsqrt(zero)) == 4 && sizeof(min(zero, 1.0)) == 8 && abs(zero - 0.5f) == 0.5f);
  EXPECT(min(nan, 1.0f) == 1 && max(1.0f, nan) == 1 && isnan(nan) && isinf(CUDART_INF_F));
  EXPECT(__saturatef(nan) == 0 && __saturatef(zero + 2) == 1 && __saturatef(zero + 0.25f) == 0.25f);
  EXPECT(__float2int_rn(zero + 2.5f) == 2 && __float2int_rz(zero - 2.5f) == -2);
  EXPECT(__float2int_rd(zero - 2.5f) == -3 && __float2int_ru(zero + 2.5f) == 3);
  EXPECT(__float2int_rz(zero + 3e9f) == INT_MAX && __float2uint_rn(zero - 1) == 0 && __float2int_rn(nan) == 0);
  EXPECT(__double2ll_rn(zero - 1e30) == LLONG_MIN && __float_as_int(1.0f) == 0x3f800000);
  EXPECT(fabsf(__expf(zero + 1) - 2.7182818f) < 1e-5f && fabsf(__powf(zero + 2, 3) - 8) < 1e-5f);
  EXPECT(__fmaf_rn(zero + 4097, 4097, -16785408) == 1 && __fdividef(zero + 1, 4) == 0.25f);
  EXPECT(__fadd_rn(__fmul_rn(zero + 4097, 4097), -16785408) == 0 && __dsub_rn(zero, 2) == -2);
#ifndef __HIP__  // It has no directed roundings of arithmetic, and other domains.
  EXPECT(__fadd_ru(zero + 1, 1e-20f) == 1 + 0x1p-23f && __fadd_rd(zero + 1, 1e-20f) == 1);
  EXPECT(__fdiv_rz(zero + 1, 3) < __fdiv_ru(zero + 1, 3) && __dsqrt_rd(zero + 2) < __dsqrt_ru(zero + 2));
  EXPECT(__fmaf_rd(zero + 1, 1, -1e-20f) == 1 - 0x1p-24f && __double2float_rz(zero + 1e300) == CUDART_MAX_NORMAL_F);
  EXPECT(__int2float_ru(failed[1] + 16777217) == 16777218 && __ull2float_rd(~0ull - failed[1]) < 0x1p64f);
  EXPECT(isnan(__powf(zero - 2, 2)) && __fdividef(zero + 0x1p127f, zero + 0x1p127f) == 0);
#endif
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800 && defined(__CUDACC__)
  const half2 pair = __floats2half2_rn(zero + 1, 2);
#endif
#ifdef __CUDA_ARCH__
  EXPECT(__half22float2(pair * pair + pair).y == 6 && __low2float(__lowhigh2highlow(pair)) == 2);
  EXPECT(__hbeq2(pair, pair) && __high2float(__hgt2(pair, __low2half2(pair))) == 1 && __low2float(h2sqrt(pair)) == 1);
#endif
  EXPECT(__half2int_rn(__float2half(2.5f)) == 2 && __half2short_rz(__float2half(6e4f)) == SHRT_MAX);
  EXPECT(__hisinf(__int2half_rn(-70000)) == -1 && __hisnan(__float2half(nan)) && int(half(-3.7f)) == -3);
  EXPECT(__bfloat162float(__ll2bfloat16_rn((257ll << 54) + 1)) == 258 * 0x1p54f);
  EXPECT(float(__hfma(nv_bfloat16(7.0f), nv_bfloat16(37.0f), nv_bfloat16(-1e-30f))) == 258);
  EXPECT(float(__hadd_sat(half(nan), half(1))) == 0 && float(__hfma_relu(half(-2), half(1), half(1))) == 0);
  volatile half kept[1];
  kept[0] = half(nv_bfloat16(257.0f));
  const half read = kept[0];
  EXPECT(float(read) == 256 && float(nv_bfloat16(half(259))) == 260);
  const cuComplex product = cuCmulf(make_cuComplex(1, 2), make_cuComplex(3, 4));
  EXPECT(cuCrealf(product) == -5 && fabsf(cuCimagf(cuCdivf(product, make_cuComplex(3, 4))) - 2) < 1e-6f);
}

struct Totals {
  int failed, count, most, wrapped;
  float4 vector;
  double sum;
  unsigned long long bits;
  long long least;
  half2 pair;
  half halves[2];
  nv_bfloat16 brain;
  unsigned short swapped;
  float largest;
  unsigned winners;
};

FACTS(atomics, 64) {
  Totals& totals = *reinterpret_cast<Totals*>(failed);
  const int self = threadIdx.x;
  atomicAdd_block(&totals.count, 2);
  atomicMax(&totals.most, self);
  atomicInc(reinterpret_cast<unsigned*>(&totals.wrapped), 9);
  atomicAdd(&totals.vector, make_float4(1, 2, 3, 4));
  atomicAdd(&totals.sum, 0.5);
  atomicOr(&totals.bits, 1ull << self);
  atomicMin(&totals.least, -(1ll << 40) * self);
  atomicAdd(&totals.pair, __floats2half2_rn(1, 2));
  atomicAdd(&totals.halves[self % 2], half(1 + self % 2));
  atomicAdd(&totals.brain, nv_bfloat16(1));
  atomicMax(&totals.largest, float(self));
  if (atomicCAS(&totals.swapped, (unsigned short)0, (unsigned short)7) == 0) atomicAdd(&totals.winners, 1);
  __syncthreads();
  EXPECT(totals.count == 128 && totals.most == 63 && totals.wrapped == 4 && totals.vector.w == 256 && totals.sum == 32);
  EXPECT(totals.bits == ~0ull && totals.least == -(63ll << 40) && totals.largest == 63 && totals.winners == 1);
  EXPECT(__high2float(totals.pair) == 128 && float(totals.halves[0]) == 32 && float(totals.halves[1]) == 64);
  EXPECT(float(totals.brain) == 64 && totals.swapped == 7);
}

// A launcher's calls. On the host too, min and max must keep what an int cannot.
__constant__ int weights[2];

__global__ void weigh(int* sum) { atomicAdd(sum, weights[threadIdx.x]); }

EXPORTED const char* launcher(void* data, size_t bytes) {
  return on_device(data, bytes, [](void* copy) {
    const int given[] = {int(::min(1ll << 41, 1ll << 40) >> 40), int(2 * ::max(0.5f, 0.25f))};
    int* const failed = static_cast<int*>(copy);
    cudaStream_t stream;
    cudaEvent_t event;
    cudaDeviceProp properties;
    const cudaError_t errors[] = {
        cudaGetDeviceProperties(&properties, 0),
        cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking),
        cudaEventCreateWithFlags(&event, cudaEventDisableTiming),
        cudaMemcpyToSymbol(weights, given, sizeof(given)),
        cudaFuncSetAttribute(weigh, cudaFuncAttributeMaxDynamicSharedMemorySize, 1024),
        cudaMemsetAsync(failed, 0xff, sizeof(int), stream),
    };
    weigh<<<1, 1, 0, stream>>>(failed);
    int sum = -1;
    const cudaError_t later[] = {
        cudaEventRecord(event, stream), cudaStreamWaitEvent(0, event),
        cudaStreamSynchronize(stream),  cudaMemcpy(&sum, failed, sizeof(int), cudaMemcpyDeviceToHost),
        cudaEventDestroy(event),        cudaStreamDestroy(stream),
    };
    const bool calls =
        count(begin(errors), end(errors), cudaSuccess) + count(begin(later), end(later), cudaSuccess) == 12;
    const int line = calls && sum == 0 && given[1] == 1 && properties.warpSize >= 32 ? 0 : __LINE__;
    (void)cudaMemcpy(failed, &line, sizeof(int), cudaMemcpyHostToDevice);
  });
}
