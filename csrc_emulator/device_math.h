// The mathematics and the intrinsics that nvcc declares in the global namespace.
//
// C++'s <math.h> and <stdlib.h> bring the standard functions, with their overloads for float. The rest is here. The
// fast intrinsics are as accurate as the standard functions, but keep a GPU's domain.
#pragma once

#include <math.h>
#include <stdlib.h>

#include <cfloat>
#include <climits>
#include <cstdint>

#include "../csrc_common/cuda/rounding.h"
#include "vector_types.h"

// A template gives way to a plain function of the same signature, be it the user's own or a newer C library's.
#define EMULATOR_UNLESS_DEFINED \
  template <class = void>       \
  inline

// Minimum and maximum. As with nvcc, a signed and an unsigned integer compare as unsigned, and NaN loses.

#define EMULATOR_EXTREMES(Result, A, B)                                 \
  inline Result min(A a, B b) { return (Result)a < (Result)b ? a : b; } \
  inline Result max(A a, B b) { return (Result)a > (Result)b ? a : b; }
#define EMULATOR_INTEGER_EXTREMES(T)                    \
  EMULATOR_EXTREMES(T, T, T)                            \
  EMULATOR_EXTREMES(unsigned T, unsigned T, unsigned T) \
  EMULATOR_EXTREMES(unsigned T, T, unsigned T)          \
  EMULATOR_EXTREMES(unsigned T, unsigned T, T)
EMULATOR_INTEGER_EXTREMES(int)
EMULATOR_INTEGER_EXTREMES(long)
EMULATOR_INTEGER_EXTREMES(long long)
#undef EMULATOR_INTEGER_EXTREMES
#undef EMULATOR_EXTREMES

inline float min(float a, float b) { return a < b || b != b || (a == b && signbit(a)) ? a : b; }
inline float max(float a, float b) { return a > b || b != b || (a == b && signbit(b)) ? a : b; }
inline double min(double a, double b) { return a < b || b != b || (a == b && signbit(a)) ? a : b; }
inline double max(double a, double b) { return a > b || b != b || (a == b && signbit(b)) ? a : b; }
inline double min(float a, double b) { return min(double(a), b); }
inline double max(float a, double b) { return max(double(a), b); }
inline double min(double a, float b) { return min(a, double(b)); }
inline double max(double a, float b) { return max(a, double(b)); }
inline unsigned umin(unsigned a, unsigned b) { return min(a, b); }
inline unsigned umax(unsigned a, unsigned b) { return max(a, b); }
inline long long llmin(long long a, long long b) { return min(a, b); }
inline long long llmax(long long a, long long b) { return max(a, b); }
inline unsigned long long ullmin(unsigned long long a, unsigned long long b) { return min(a, b); }
inline unsigned long long ullmax(unsigned long long a, unsigned long long b) { return max(a, b); }

// Functions that the C library lacks. Each is computed in a wider type than it returns.

namespace emulator {

constexpr long double kPi = 3.14159265358979323846264338327950288L;

// The reductions are exact, so the zeros and the ones are too.
inline long double sin_pi(long double x) {
  const long double turn = remainderl(x, 2), size = fabsl(turn);
  return size == 0 || size == 1 ? copysignl(0, x) : copysignl(sinl(kPi * (size > 0.5L ? 1 - size : size)), turn);
}

inline long double cos_pi(long double x) { return sinl(kPi * (0.5L - fabsl(remainderl(x, 2)))); }

// Newton's method on the logarithm, which is concave: from above the root, it descends to it.
inline long double erfc_inverse(long double y) {
  if (y > 1) return -erfc_inverse(2 - y);
  if (!(y > 0)) return y == 0 ? INFINITY : NAN;
  long double x = sqrtl(fabsl(logl(y)));
  for (int step = 0; step < 8; ++step) x += logl(erfcl(x) / y) * erfcl(x) * expl(x * x) * sqrtl(kPi) / 2;
  return x;
}

// Near zero, 1 - y loses digits that one more step brings back.
inline long double erf_inverse(long double y) {
  if (fabsl(y) < 1e-10L) return y * sqrtl(kPi) / 2;
  const long double x = copysignl(erfc_inverse(1 - fabsl(y)), y);
  return fabsl(y) < 0.5L ? x - (erfl(x) - y) * expl(x * x) * sqrtl(kPi) / 2 : x;
}

// Far out the factors leave the range of any type, and an asymptotic series takes over.
inline long double scaled_erfc(long double x) {
  if (x < 100) return expl(x * x) * erfcl(x);
  const long double t = 1 / (2 * x * x);
  return (1 - t * (1 - 3 * t * (1 - 5 * t * (1 - 7 * t)))) / (x * sqrtl(kPi));
}

inline long double length(long double a, long double b, long double c = 0, long double d = 0) {
  return hypotl(hypotl(a, b), hypotl(c, d));
}

}  // namespace emulator

// An integer argument means the double overload, as it does for the standard functions.
#define EMULATOR_FUNCTION(name, formula)                               \
  EMULATOR_UNLESS_DEFINED double name(double x) { return formula; }    \
  EMULATOR_UNLESS_DEFINED float name(float x) { return formula; }      \
  EMULATOR_UNLESS_DEFINED float name##f(float x) { return formula; }   \
  template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0> \
  double name(T x) {                                                   \
    return name(double(x));                                            \
  }
EMULATOR_FUNCTION(rsqrt, 1 / sqrt(double(x)))
EMULATOR_FUNCTION(rcbrt, 1 / cbrtl(x))
EMULATOR_FUNCTION(exp10, powl(10, x))
EMULATOR_FUNCTION(sinpi, emulator::sin_pi(x))
EMULATOR_FUNCTION(cospi, emulator::cos_pi(x))
EMULATOR_FUNCTION(erfinv, emulator::erf_inverse(x))
EMULATOR_FUNCTION(erfcinv, emulator::erfc_inverse(x))
EMULATOR_FUNCTION(erfcx, emulator::scaled_erfc(x))
EMULATOR_FUNCTION(normcdf, erfcl(-x / sqrtl(2)) / 2)
EMULATOR_FUNCTION(normcdfinv, -sqrtl(2) * emulator::erfc_inverse(2.0L * x))
#undef EMULATOR_FUNCTION

#define EMULATOR_FUNCTIONS_OF(T, f)                                                                     \
  EMULATOR_UNLESS_DEFINED void sincos##f(T x, T* sine, T* cosine) {                                     \
    *sine = sin(x);                                                                                     \
    *cosine = cos(x);                                                                                   \
  }                                                                                                     \
  EMULATOR_UNLESS_DEFINED void sincospi##f(T x, T* sine, T* cosine) {                                   \
    *sine = sinpi(x);                                                                                   \
    *cosine = cospi(x);                                                                                 \
  }                                                                                                     \
  EMULATOR_UNLESS_DEFINED T rhypot##f(T a, T b) { return 1 / emulator::length(a, b); }                  \
  EMULATOR_UNLESS_DEFINED T norm3d##f(T a, T b, T c) { return emulator::length(a, b, c); }              \
  EMULATOR_UNLESS_DEFINED T rnorm3d##f(T a, T b, T c) { return 1 / emulator::length(a, b, c); }         \
  EMULATOR_UNLESS_DEFINED T norm4d##f(T a, T b, T c, T d) { return emulator::length(a, b, c, d); }      \
  EMULATOR_UNLESS_DEFINED T rnorm4d##f(T a, T b, T c, T d) { return 1 / emulator::length(a, b, c, d); } \
  EMULATOR_UNLESS_DEFINED T fdivide##f(T a, T b) { return a / b; }
EMULATOR_FUNCTIONS_OF(float, f)
EMULATOR_FUNCTIONS_OF(double, )
#undef EMULATOR_FUNCTIONS_OF

inline void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
inline void sincospi(float x, float* sine, float* cosine) { sincospif(x, sine, cosine); }
inline float pow(float x, int power) { return float(pow(double(x), double(power))); }

// Fast intrinsics. The GNU C library declares most of these names and defines none, so they take its form.

extern "C" {
inline float __expf(float x) noexcept { return expf(x); }
inline float __exp10f(float x) noexcept { return exp10f(x); }
inline float __logf(float x) noexcept { return logf(x); }
inline float __log2f(float x) noexcept { return log2f(x); }
inline float __log10f(float x) noexcept { return log10f(x); }
inline float __sinf(float x) noexcept { return sinf(x); }
inline float __cosf(float x) noexcept { return cosf(x); }
inline float __tanf(float x) noexcept { return tanf(x); }
inline float __tanhf(float x) noexcept { return tanhf(x); }
inline float __powf(float x, float y) noexcept { return float(exp2(y * log2(double(x)))); }
inline void __sincosf(float x, float* sine, float* cosine) noexcept { sincosf(x, sine, cosine); }
}

inline float __fdividef(float x, float y) { return fabsf(y) > 0x1p126f ? x * copysignf(0, y) : x / y; }
inline float __saturatef(float x) { return x > 0 ? min(x, 1.0f) : 0; }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }

// Arithmetic and conversions, in each rounding.

namespace emulator {

// Hides a value from the compiler, which would otherwise move arithmetic across a change of rounding.
template <class T>
T pinned(T value) {
  asm volatile("" : "+m"(value) : : "memory");
  return value;
}

template <int kRounding, class Operation, class... Operands>
auto rounded(Operation operation, Operands... operands) {
  if constexpr (kRounding == FE_TONEAREST) {
    return operation(operands...);
  } else {
    std::fesetround(kRounding);
    const auto result = pinned(operation(pinned(operands)...));
    std::fesetround(FE_TONEAREST);
    return result;
  }
}

// A long double holds every 64-bit integer, so this rounds once.
template <class Real, int kRounding, class T>
Real to_real(T value) {
  if constexpr (kRounding == FE_TONEAREST) return Real(value);
  return rounded<kRounding>([](long double exact) { return Real(exact); }, static_cast<long double>(value));
}

}  // namespace emulator

#define EMULATOR_ARITHMETIC(T, letter, fused, suffix, mode)                               \
  inline T __##letter##add_##suffix(T a, T b) {                                           \
    return emulator::rounded<mode>([](T x, T y) { return x + y; }, a, b);                 \
  }                                                                                       \
  inline T __##letter##sub_##suffix(T a, T b) { return __##letter##add_##suffix(a, -b); } \
  inline T __##letter##mul_##suffix(T a, T b) {                                           \
    return emulator::rounded<mode>([](T x, T y) { return x * y; }, a, b);                 \
  }                                                                                       \
  inline T __##letter##div_##suffix(T a, T b) {                                           \
    return emulator::rounded<mode>([](T x, T y) { return x / y; }, a, b);                 \
  }                                                                                       \
  inline T __##letter##rcp_##suffix(T a) { return __##letter##div_##suffix(1, a); }       \
  inline T __##letter##sqrt_##suffix(T a) {                                               \
    return emulator::rounded<mode>([](T x) { return sqrt(x); }, a);                       \
  }                                                                                       \
  inline T __##fused##_##suffix(T a, T b, T c) {                                          \
    return emulator::rounded<mode>([](T x, T y, T z) { return fma(x, y, z); }, a, b, c);  \
  }
#define EMULATOR_CONVERSIONS(name, Integer, suffix, mode)                                                          \
  inline Integer __float2##name##_##suffix(float x) { return accelops::rounding::to_integer<Integer, mode>(x); }   \
  inline Integer __double2##name##_##suffix(double x) { return accelops::rounding::to_integer<Integer, mode>(x); } \
  inline float __##name##2float_##suffix(Integer x) { return emulator::to_real<float, mode>(x); }                  \
  inline double __##name##2double_##suffix(Integer x) { return emulator::to_real<double, mode>(x); }
#define EMULATOR_ROUNDED(suffix, mode)                        \
  EMULATOR_ARITHMETIC(float, f, fmaf, suffix, mode)           \
  EMULATOR_ARITHMETIC(double, d, fma, suffix, mode)           \
  EMULATOR_CONVERSIONS(int, int, suffix, mode)                \
  EMULATOR_CONVERSIONS(uint, unsigned, suffix, mode)          \
  EMULATOR_CONVERSIONS(ll, long long, suffix, mode)           \
  EMULATOR_CONVERSIONS(ull, unsigned long long, suffix, mode) \
  inline float __double2float_##suffix(double x) { return emulator::to_real<float, mode>(x); }
ACCELOPS_EACH_ROUNDING(EMULATOR_ROUNDED)
#undef EMULATOR_ROUNDED
#undef EMULATOR_CONVERSIONS
#undef EMULATOR_ARITHMETIC

// Bit casts

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double value) { return __builtin_bit_cast(long long, value); }
inline int __double2hiint(double value) { return int(__double_as_longlong(value) >> 32); }
inline int __double2loint(double value) { return int(__double_as_longlong(value)); }
inline double __hiloint2double(int high, int low) {
  return __builtin_bit_cast(double, uint64_t(unsigned(high)) << 32 | unsigned(low));
}

// Integers

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }

inline unsigned long long __brevll(unsigned long long x) {
  unsigned long long reversed = 0;
  for (int bit = 0; bit < 64; ++bit) reversed |= (x >> bit & 1) << (63 - bit);
  return reversed;
}
inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned chosen = 0;
  for (int i = 0; i < 4; ++i) chosen |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return chosen;
}

inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) << min(shift, 32u) >> 32;
}
inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return unsigned((uint64_t(high) << 32 | low) >> min(shift, 32u));
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_lc(low, high, shift % 32);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_rc(low, high, shift % 32);
}

inline int __mulhi(int a, int b) { return int64_t(a) * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline long long __mul64hi(long long a, long long b) { return __int128_t(a) * b >> 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return __uint128_t(a) * b >> 64; }
inline int __mul24(int a, int b) { return int(int64_t(int(unsigned(a) << 8) >> 8) * (int(unsigned(b) << 8) >> 8)); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline int __hadd(int a, int b) { return (int64_t(a) + b) >> 1; }
inline int __rhadd(int a, int b) { return (int64_t(a) + b + 1) >> 1; }
inline unsigned __uhadd(unsigned a, unsigned b) { return (uint64_t(a) + b) >> 1; }
inline unsigned __urhadd(unsigned a, unsigned b) { return (uint64_t(a) + b + 1) >> 1; }
inline unsigned __sad(int a, int b, unsigned sum) { return unsigned(max(a, b)) - unsigned(min(a, b)) + sum; }
inline unsigned __usad(unsigned a, unsigned b, unsigned sum) { return max(a, b) - min(a, b) + sum; }

inline int __dp4a(char4 a, char4 b, int sum) { return unsigned(sum) + (a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w); }
inline unsigned __dp4a(uchar4 a, uchar4 b, unsigned sum) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
inline int __dp4a(int a, int b, int sum) {
  return __dp4a(__builtin_bit_cast(char4, a), __builtin_bit_cast(char4, b), sum);
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  return __dp4a(__builtin_bit_cast(uchar4, a), __builtin_bit_cast(uchar4, b), sum);
}

// Loads and stores with a hint for the caches, of which there are none here. The address alone gives the type.

#define EMULATOR_LOAD(name)                                        \
  template <class T>                                               \
  __attribute__((always_inline)) inline T name(const T* address) { \
    return *address;                                               \
  }
#define EMULATOR_STORE(name)                                                               \
  template <class T>                                                                       \
  __attribute__((always_inline)) inline void name(T* address, std::remove_cv_t<T> value) { \
    *address = value;                                                                      \
  }
EMULATOR_LOAD(__ldg)
EMULATOR_LOAD(__ldca)
EMULATOR_LOAD(__ldcg)
EMULATOR_LOAD(__ldcs)
EMULATOR_LOAD(__ldcv)
EMULATOR_LOAD(__ldlu)
EMULATOR_STORE(__stwb)
EMULATOR_STORE(__stcg)
EMULATOR_STORE(__stcs)
EMULATOR_STORE(__stwt)
#undef EMULATOR_LOAD
#undef EMULATOR_STORE
