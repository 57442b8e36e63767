// The device functions of CUDA that HIP lacks, or that give another value there.
#pragma once

#include <type_traits>

#include "../../csrc_common/cuda/rounding.h"

// On the host HIP has min and max for int alone, to which it would cut a size or a float. Nowhere does it mix types.

#define ACCELOPS_EXTREMES(place, Result, A, B)    \
  template <class = void>                         \
  place Result min(A a, B b) {                    \
    return accelops::hip::least<Result>(a, b);    \
  }                                               \
  template <class = void>                         \
  place Result max(A a, B b) {                    \
    return accelops::hip::greatest<Result>(a, b); \
  }
#define ACCELOPS_MIXED_EXTREMES(Wider, Narrower)                 \
  ACCELOPS_EXTREMES(__host__, Wider, Wider, Wider)               \
  ACCELOPS_EXTREMES(__host__, Narrower, Narrower, Narrower)      \
  ACCELOPS_EXTREMES(__host__ __device__, Wider, Wider, Narrower) \
  ACCELOPS_EXTREMES(__host__ __device__, Wider, Narrower, Wider)

namespace accelops::hip {

template <class T>
__host__ __device__ T least(T a, T b) {
  return a < b || b != b ? a : b;
}

template <class T>
__host__ __device__ T greatest(T a, T b) {
  return a > b || b != b ? a : b;
}

template <class T>
__device__ T sum(T a, T b) {
  ACCELOPS_UNFUSED
  return a + b;
}

template <class T>
__device__ T product(T a, T b) {
  ACCELOPS_UNFUSED
  return a * b;
}

__device__ inline float saturated(float x) { return x > 0 ? least(x, 1.0f) : 0; }

}  // namespace accelops::hip

ACCELOPS_MIXED_EXTREMES(unsigned, int)
ACCELOPS_MIXED_EXTREMES(unsigned long, long)
ACCELOPS_MIXED_EXTREMES(unsigned long long, long long)
ACCELOPS_MIXED_EXTREMES(double, float)
#undef ACCELOPS_MIXED_EXTREMES
#undef ACCELOPS_EXTREMES

// HIP's own keep a NaN, approximate, or let the compiler fuse a product with a sum.
#define __saturatef accelops::hip::saturated
#define __fsqrt_rn sqrtf
#define __fadd_rn accelops::hip::sum<float>
#define __fmul_rn accelops::hip::product<float>
#define __dadd_rn accelops::hip::sum<double>
#define __dmul_rn accelops::hip::product<double>
#define __fsub_rn(a, b) __fadd_rn(a, -float(b))
#define __dsub_rn(a, b) __dadd_rn(a, -double(b))

// HIP's conversions to integers are casts, which are undefined out of range. CUDA's saturate.
namespace accelops::hip {

#define ACCELOPS_CONVERSION(name, Integer, suffix, mode)                                                        \
  __device__ inline Integer float2##name##_##suffix(float x) { return rounding::to_integer<Integer, mode>(x); } \
  __device__ inline Integer double2##name##_##suffix(double x) { return rounding::to_integer<Integer, mode>(x); }
#define ACCELOPS_CONVERSIONS(suffix, mode)          \
  ACCELOPS_CONVERSION(int, int, suffix, mode)       \
  ACCELOPS_CONVERSION(uint, unsigned, suffix, mode) \
  ACCELOPS_CONVERSION(ll, long long, suffix, mode)  \
  ACCELOPS_CONVERSION(ull, unsigned long long, suffix, mode)
ACCELOPS_EACH_ROUNDING(ACCELOPS_CONVERSIONS)
#undef ACCELOPS_CONVERSIONS
#undef ACCELOPS_CONVERSION

}  // namespace accelops::hip

#define __double2int_rd accelops::hip::double2int_rd
#define __double2int_rn accelops::hip::double2int_rn
#define __double2int_ru accelops::hip::double2int_ru
#define __double2int_rz accelops::hip::double2int_rz
#define __double2ll_rd accelops::hip::double2ll_rd
#define __double2ll_rn accelops::hip::double2ll_rn
#define __double2ll_ru accelops::hip::double2ll_ru
#define __double2ll_rz accelops::hip::double2ll_rz
#define __double2uint_rd accelops::hip::double2uint_rd
#define __double2uint_rn accelops::hip::double2uint_rn
#define __double2uint_ru accelops::hip::double2uint_ru
#define __double2uint_rz accelops::hip::double2uint_rz
#define __double2ull_rd accelops::hip::double2ull_rd
#define __double2ull_rn accelops::hip::double2ull_rn
#define __double2ull_ru accelops::hip::double2ull_ru
#define __double2ull_rz accelops::hip::double2ull_rz
#define __float2int_rd accelops::hip::float2int_rd
#define __float2int_rn accelops::hip::float2int_rn
#define __float2int_ru accelops::hip::float2int_ru
#define __float2int_rz accelops::hip::float2int_rz
#define __float2ll_rd accelops::hip::float2ll_rd
#define __float2ll_rn accelops::hip::float2ll_rn
#define __float2ll_ru accelops::hip::float2ll_ru
#define __float2ll_rz accelops::hip::float2ll_rz
#define __float2uint_rd accelops::hip::float2uint_rd
#define __float2uint_rn accelops::hip::float2uint_rn
#define __float2uint_ru accelops::hip::float2uint_ru
#define __float2uint_rz accelops::hip::float2uint_rz
#define __float2ull_rd accelops::hip::float2ull_rd
#define __float2ull_rn accelops::hip::float2ull_rn
#define __float2ull_ru accelops::hip::float2ull_ru
#define __float2ull_rz accelops::hip::float2ull_rz

// HIP 5 rounds all of these to nearest, so they are refused there.
#if HIP_VERSION_MAJOR < 6
#pragma GCC poison __double2float_rd __double2float_ru __double2float_rz
#pragma GCC poison __int2float_rd __int2float_ru __int2float_rz
#pragma GCC poison __uint2float_rd __uint2float_ru __uint2float_rz
#pragma GCC poison __ll2float_rd __ll2float_ru __ll2float_rz
#pragma GCC poison __ull2float_rd __ull2float_ru __ull2float_rz
#pragma GCC poison __ll2double_rd __ll2double_ru __ll2double_rz
#pragma GCC poison __ull2double_rd __ull2double_ru __ull2double_rz
#endif

__device__ inline int __ffs(int x) { return __builtin_ffs(x); }
__device__ inline int __ffsll(long long x) { return __builtin_ffsll(x); }
__device__ inline int __hadd(int a, int b) { return (int64_t(a) + b) >> 1; }
__device__ inline int __rhadd(int a, int b) { return (int64_t(a) + b + 1) >> 1; }
__device__ inline unsigned __uhadd(unsigned a, unsigned b) { return (uint64_t(a) + b) >> 1; }
__device__ inline unsigned __urhadd(unsigned a, unsigned b) { return (uint64_t(a) + b + 1) >> 1; }

__device__ inline int __dp4a(char4 a, char4 b, int sum) {
  return unsigned(sum) + (int8_t(a.x) * int8_t(b.x) + int8_t(a.y) * int8_t(b.y) + int8_t(a.z) * int8_t(b.z) +
                          int8_t(a.w) * int8_t(b.w));
}
__device__ inline unsigned __dp4a(uchar4 a, uchar4 b, unsigned sum) {
  return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}
__device__ inline int __dp4a(int a, int b, int sum) {
  return __dp4a(make_char4(a, a >> 8, a >> 16, a >> 24), make_char4(b, b >> 8, b >> 16, b >> 24), sum);
}
__device__ inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  return __dp4a(make_uchar4(a, a >> 8, a >> 16, a >> 24), make_uchar4(b, b >> 8, b >> 16, b >> 24), sum);
}

#define __trap __builtin_trap
__device__ inline void __nanosleep(unsigned) { __builtin_amdgcn_s_sleep(1); }

// Loads and stores whose hint is only about speed.

#define ACCELOPS_LOAD(name)             \
  template <class T>                    \
  __device__ T name(const T* address) { \
    return *address;                    \
  }
#define ACCELOPS_STORE(name)                                    \
  template <class T>                                            \
  __device__ void name(T* address, std::remove_cv_t<T> value) { \
    *address = value;                                           \
  }
ACCELOPS_LOAD(__ldg)
ACCELOPS_LOAD(__ldca)
ACCELOPS_LOAD(__ldcs)
ACCELOPS_LOAD(__ldlu)
ACCELOPS_STORE(__stwb)
ACCELOPS_STORE(__stcg)
ACCELOPS_STORE(__stcs)
#undef ACCELOPS_LOAD
#undef ACCELOPS_STORE

// These two pass by the first cache, and so see what other blocks have written.
template <class T>
__device__ T __ldcv(const T* address) {
  using Part = std::conditional_t<alignof(T) % 4 == 0, unsigned, unsigned char>;
  Part parts[sizeof(T) / sizeof(Part)];
  for (size_t i = 0; i < sizeof(T) / sizeof(Part); ++i) parts[i] = reinterpret_cast<const volatile Part*>(address)[i];
  T value;
  __builtin_memcpy(&value, parts, sizeof(T));
  return value;
}
#define __ldcg __ldcv
