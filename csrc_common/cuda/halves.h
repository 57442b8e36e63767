// A 16-bit float, its pair and their functions. `cuda_fp16.h` and `cuda_bf16.h` each name a format and include this.
//
// Arithmetic is done in float, which is wide enough that the result is rounded as if once. `NAME(__float2, _rn)`
// stands for __float2half_rn or __float2bfloat16_rn.
#include <cuda_runtime.h>

#include "rounding.h"

#pragma push_macro("HALF")
#pragma push_macro("PAIR")
#pragma push_macro("NAME")
#undef HALF
#undef PAIR
#undef NAME
#define HALF ACCELOPS_HALF
#define PAIR ACCELOPS_PAIR
#define NAME ACCELOPS_NAME

// The types

struct __half;
struct __nv_bfloat16;

struct ACCELOPS_RAW_HALF {
  unsigned short x;
};

struct alignas(4) ACCELOPS_RAW_PAIR {
  unsigned short x, y;
};

struct HALF {
  HALF() = default;
  constexpr HALF(const ACCELOPS_RAW_HALF& raw) : __x(raw.x) {}
  ACCELOPS_ANYWHERE operator ACCELOPS_RAW_HALF() const { return {__x}; }
  ACCELOPS_ANYWHERE operator ACCELOPS_RAW_HALF() const volatile { return {__x}; }
  ACCELOPS_ANYWHERE void operator=(const ACCELOPS_RAW_HALF& raw) volatile { __x = raw.x; }

#ifdef ACCELOPS_WITH_CONVERSIONS
  ACCELOPS_ANYWHERE HALF(float value) : __x(accelops::rounding::nearest<ACCELOPS_FRACTION>(value)) {}
  ACCELOPS_ANYWHERE HALF(double value) : __x(accelops::rounding::narrowed<ACCELOPS_FRACTION>(value)) {}
  template <class Other,
            std::enable_if_t<std::is_same_v<Other, __half> || std::is_same_v<Other, __nv_bfloat16>, int> = 0>
  ACCELOPS_ANYWHERE explicit HALF(const Other& value) : HALF(float(value)) {}
  ACCELOPS_ANYWHERE operator float() const { return accelops::rounding::widened<ACCELOPS_FRACTION>(__x); }
  constexpr operator bool() const { return __x & 0x7fff; }
#define ACCELOPS_INTEGER(T)                                                    \
  ACCELOPS_ANYWHERE HALF(T value) : HALF(accelops::rounding::sticky(value)) {} \
  ACCELOPS_ANYWHERE operator T() const { return accelops::rounding::to_integer<T, FE_TOWARDZERO>(float(*this)); }
  ACCELOPS_INTEGER(char)
  ACCELOPS_INTEGER(signed char)
  ACCELOPS_INTEGER(unsigned char)
  ACCELOPS_INTEGER(short)
  ACCELOPS_INTEGER(unsigned short)
  ACCELOPS_INTEGER(int)
  ACCELOPS_INTEGER(unsigned)
  ACCELOPS_INTEGER(long)
  ACCELOPS_INTEGER(unsigned long)
  ACCELOPS_INTEGER(long long)
  ACCELOPS_INTEGER(unsigned long long)
#undef ACCELOPS_INTEGER
#endif

 protected:
  unsigned short __x;
};

struct alignas(4) PAIR {
  HALF x, y;

  PAIR() = default;
  constexpr PAIR(const HALF& low, const HALF& high) : x(low), y(high) {}
  ACCELOPS_ANYWHERE PAIR(const ACCELOPS_RAW_PAIR& raw) : x(ACCELOPS_RAW_HALF{raw.x}), y(ACCELOPS_RAW_HALF{raw.y}) {}
  ACCELOPS_ANYWHERE operator ACCELOPS_RAW_PAIR() const { return __builtin_bit_cast(ACCELOPS_RAW_PAIR, *this); }
};

// Conversions

ACCELOPS_ANYWHERE HALF NAME(__ushort_as_, )(unsigned short bits) { return __builtin_bit_cast(HALF, bits); }
ACCELOPS_ANYWHERE HALF NAME(__short_as_, )(short bits) { return __builtin_bit_cast(HALF, bits); }
ACCELOPS_ANYWHERE unsigned short NAME(__, _as_ushort)(HALF a) { return __builtin_bit_cast(unsigned short, a); }
ACCELOPS_ANYWHERE short NAME(__, _as_short)(HALF a) { return __builtin_bit_cast(short, a); }

#define ACCELOPS_NARROW(value, mode) NAME(__ushort_as_, )(accelops::rounding::narrowed<ACCELOPS_FRACTION, mode>(value))
#define ACCELOPS_NEAREST NAME(__float2, )
#define ACCELOPS_WIDE(a) NAME(__, 2float)(a)

ACCELOPS_ANYWHERE float NAME(__, 2float)(HALF a) {
  return accelops::rounding::widened<ACCELOPS_FRACTION>(NAME(__, _as_ushort)(a));
}
ACCELOPS_ANYWHERE HALF NAME(__double2, )(double value) { return ACCELOPS_NARROW(value, FE_TONEAREST); }
ACCELOPS_ANYWHERE HALF NAME(__float2, )(float value) {
  return NAME(__ushort_as_, )(accelops::rounding::nearest<ACCELOPS_FRACTION>(value));
}

#define ACCELOPS_INTEGER(name, T, suffix, mode)                          \
  ACCELOPS_ANYWHERE HALF NAME(__##name##2, _##suffix)(T value) {         \
    return ACCELOPS_NARROW(accelops::rounding::sticky(value), mode);     \
  }                                                                      \
  ACCELOPS_ANYWHERE T NAME(__, 2##name##_##suffix)(HALF a) {             \
    return accelops::rounding::to_integer<T, mode>(NAME(__, 2float)(a)); \
  }
#define ACCELOPS_ROUNDED(suffix, mode)                                                    \
  ACCELOPS_ANYWHERE HALF NAME(__float2, _##suffix)(float value) {                         \
    return mode == FE_TONEAREST ? ACCELOPS_NEAREST(value) : ACCELOPS_NARROW(value, mode); \
  }                                                                                       \
  ACCELOPS_INTEGER(short, short, suffix, mode)                                            \
  ACCELOPS_INTEGER(ushort, unsigned short, suffix, mode)                                  \
  ACCELOPS_INTEGER(int, int, suffix, mode)                                                \
  ACCELOPS_INTEGER(uint, unsigned, suffix, mode)                                          \
  ACCELOPS_INTEGER(ll, long long, suffix, mode)                                           \
  ACCELOPS_INTEGER(ull, unsigned long long, suffix, mode)
ACCELOPS_EACH_ROUNDING(ACCELOPS_ROUNDED)
#undef ACCELOPS_ROUNDED
#undef ACCELOPS_INTEGER

ACCELOPS_ANYWHERE PAIR NAME(make_, 2)(HALF low, HALF high) { return {low, high}; }
ACCELOPS_ANYWHERE PAIR NAME(__halves2, 2)(HALF low, HALF high) { return {low, high}; }
ACCELOPS_ANYWHERE PAIR NAME(__floats2, 2_rn)(float low, float high) {
  return {ACCELOPS_NEAREST(low), ACCELOPS_NEAREST(high)};
}
ACCELOPS_ANYWHERE PAIR NAME(__float2, 2_rn)(float both) { return NAME(__floats2, 2_rn)(both, both); }
ACCELOPS_ANYWHERE PAIR NAME(__float22, 2_rn)(float2 values) { return NAME(__floats2, 2_rn)(values.x, values.y); }
ACCELOPS_ANYWHERE float __low2float(PAIR a) { return NAME(__, 2float)(a.x); }
ACCELOPS_ANYWHERE float __high2float(PAIR a) { return NAME(__, 2float)(a.y); }
ACCELOPS_ANYWHERE float2 NAME(__, 22float2)(PAIR a) { return make_float2(__low2float(a), __high2float(a)); }
ACCELOPS_ANYWHERE HALF NAME(__low2, )(PAIR a) { return a.x; }
ACCELOPS_ANYWHERE HALF NAME(__high2, )(PAIR a) { return a.y; }
ACCELOPS_ANYWHERE PAIR NAME(__low2, 2)(PAIR a) { return {a.x, a.x}; }
ACCELOPS_ANYWHERE PAIR NAME(__high2, 2)(PAIR a) { return {a.y, a.y}; }
ACCELOPS_ANYWHERE PAIR NAME(__lows2, 2)(PAIR a, PAIR b) { return {a.x, b.x}; }
ACCELOPS_ANYWHERE PAIR NAME(__highs2, 2)(PAIR a, PAIR b) { return {a.y, b.y}; }
ACCELOPS_ANYWHERE PAIR __lowhigh2highlow(PAIR a) { return {a.y, a.x}; }

// Arithmetic. In a formula, x and y are the operands as floats.

#define ACCELOPS_UNARY(name, of_pairs, formula) \
  ACCELOPS_ANYWHERE HALF name(HALF a) {         \
    const float x = ACCELOPS_WIDE(a);           \
    return ACCELOPS_NEAREST(formula);           \
  }                                             \
  ACCELOPS_ANYWHERE PAIR of_pairs(PAIR a) { return {name(a.x), name(a.y)}; }
#define ACCELOPS_BINARY(name, of_pairs, formula)            \
  ACCELOPS_ANYWHERE HALF name(HALF a, HALF b) {             \
    ACCELOPS_UNFUSED                                        \
    const float x = ACCELOPS_WIDE(a), y = ACCELOPS_WIDE(b); \
    return ACCELOPS_NEAREST(formula);                       \
  }                                                         \
  ACCELOPS_ANYWHERE PAIR of_pairs(PAIR a, PAIR b) { return {name(a.x, b.x), name(a.y, b.y)}; }
#define ACCELOPS_SATURATED(value) min(max(0.0f, value), 1.0f)
#define ACCELOPS_OPERATION(name, formula)         \
  ACCELOPS_BINARY(name, name##2, formula)         \
  ACCELOPS_BINARY(name##_rn, name##2_rn, formula) \
  ACCELOPS_BINARY(name##_sat, name##2_sat, ACCELOPS_SATURATED(formula))
#define ACCELOPS_FUNCTION(name, formula) ACCELOPS_UNARY(h##name, h2##name, formula)

ACCELOPS_OPERATION(__hadd, x + y)
ACCELOPS_OPERATION(__hsub, x - y)
ACCELOPS_OPERATION(__hmul, (x * y))
ACCELOPS_BINARY(__hdiv, __h2div, x / y)
ACCELOPS_BINARY(__hmin, __hmin2, min(x, y))
ACCELOPS_BINARY(__hmax, __hmax2, max(x, y))
ACCELOPS_BINARY(__hmin_nan, __hmin2_nan, __builtin_isunordered(x, y) ? NAN : min(x, y))
ACCELOPS_BINARY(__hmax_nan, __hmax2_nan, __builtin_isunordered(x, y) ? NAN : max(x, y))
ACCELOPS_UNARY(__hneg, __hneg2, -x)
ACCELOPS_UNARY(__habs, __habs2, fabsf(x))
ACCELOPS_FUNCTION(ceil, ceilf(x))
ACCELOPS_FUNCTION(cos, cosf(x))
ACCELOPS_FUNCTION(exp, expf(x))
ACCELOPS_FUNCTION(exp10, exp10f(x))
ACCELOPS_FUNCTION(exp2, exp2f(x))
ACCELOPS_FUNCTION(floor, floorf(x))
ACCELOPS_FUNCTION(log, logf(x))
ACCELOPS_FUNCTION(log10, log10f(x))
ACCELOPS_FUNCTION(log2, log2f(x))
ACCELOPS_FUNCTION(rcp, 1 / x)
ACCELOPS_FUNCTION(rint, rintf(x))
ACCELOPS_FUNCTION(rsqrt, 1 / sqrtf(x))
ACCELOPS_FUNCTION(sin, sinf(x))
ACCELOPS_FUNCTION(sqrt, sqrtf(x))
ACCELOPS_FUNCTION(tanh, tanhf(x))
ACCELOPS_FUNCTION(trunc, truncf(x))

ACCELOPS_ANYWHERE HALF __hfma(HALF a, HALF b, HALF c) {
#if defined(__HIP_DEVICE_COMPILE__) && ACCELOPS_FRACTION == 10
  const _Float16 x = ACCELOPS_WIDE(a), y = ACCELOPS_WIDE(b), z = ACCELOPS_WIDE(c);
  return __builtin_bit_cast(HALF, __builtin_fmaf16(x, y, z));
#else
  const double product = double(ACCELOPS_WIDE(a)) * ACCELOPS_WIDE(b);
  return NAME(__double2, )(accelops::rounding::sticky_sum(product, ACCELOPS_WIDE(c)));
#endif
}
ACCELOPS_ANYWHERE HALF __hfma_sat(HALF a, HALF b, HALF c) { return __hadd_sat(__hfma(a, b, c), HALF()); }
ACCELOPS_ANYWHERE HALF __hfma_relu(HALF a, HALF b, HALF c) { return __hmax_nan(__hfma(a, b, c), HALF()); }

#define ACCELOPS_FUSED(suffix)                                             \
  ACCELOPS_ANYWHERE PAIR __hfma2##suffix(PAIR a, PAIR b, PAIR c) {         \
    return {__hfma##suffix(a.x, b.x, c.x), __hfma##suffix(a.y, b.y, c.y)}; \
  }
ACCELOPS_FUSED()
ACCELOPS_FUSED(_sat)
ACCELOPS_FUSED(_relu)
#undef ACCELOPS_FUSED

// Comparisons. One whose name ends in u is also true of NaN.

#define ACCELOPS_COMPARISON(name, formula)                                                                    \
  ACCELOPS_ANYWHERE bool __h##name(HALF a, HALF b) {                                                          \
    const float x = ACCELOPS_WIDE(a), y = ACCELOPS_WIDE(b);                                                   \
    return formula;                                                                                           \
  }                                                                                                           \
  ACCELOPS_ANYWHERE bool __hb##name##2(PAIR a, PAIR b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); } \
  ACCELOPS_ANYWHERE PAIR __h##name##2(PAIR a, PAIR b) {                                                       \
    return NAME(__floats2, 2_rn)(__h##name(a.x, b.x), __h##name(a.y, b.y));                                   \
  }                                                                                                           \
  ACCELOPS_ANYWHERE unsigned __h##name##2_mask(PAIR a, PAIR b) {                                              \
    return 0xffffu * __h##name(a.x, b.x) | 0xffff0000u * __h##name(a.y, b.y);                                 \
  }
#define ACCELOPS_COMPARISONS(name, formula) \
  ACCELOPS_COMPARISON(name, formula)        \
  ACCELOPS_COMPARISON(name##u, __builtin_isunordered(x, y) || (formula))
ACCELOPS_COMPARISONS(eq, x == y)
ACCELOPS_COMPARISONS(ne, __builtin_islessgreater(x, y))
ACCELOPS_COMPARISONS(lt, x < y)
ACCELOPS_COMPARISONS(le, x <= y)
ACCELOPS_COMPARISONS(gt, x > y)
ACCELOPS_COMPARISONS(ge, x >= y)

ACCELOPS_ANYWHERE bool __hisnan(HALF a) { return __hneu(a, a); }
ACCELOPS_ANYWHERE PAIR __hisnan2(PAIR a) { return __hneu2(a, a); }
ACCELOPS_ANYWHERE int __hisinf(HALF a) {
  return !__builtin_isinf(ACCELOPS_WIDE(a)) ? 0 : ACCELOPS_WIDE(a) < 0 ? -1 : 1;
}

// Operators

#define ACCELOPS_OPERATOR(T, symbol, function)                                           \
  ACCELOPS_ANYWHERE T operator symbol(const T& a, const T& b) { return function(a, b); } \
  ACCELOPS_ANYWHERE T& operator symbol## = (T & a, const T& b) { return a = function(a, b); }
#define ACCELOPS_STEP(T, symbol, function, one)                               \
  ACCELOPS_ANYWHERE T& operator symbol(T& a) { return a = function(a, one); } \
  ACCELOPS_ANYWHERE T operator symbol(T& a, int) {                            \
    const T old = a;                                                          \
    a = function(a, one);                                                     \
    return old;                                                               \
  }
#define ACCELOPS_RELATION(T, symbol, function) \
  ACCELOPS_ANYWHERE bool operator symbol(const T& a, const T& b) { return function(a, b); }
#define ACCELOPS_OPERATORS(T, two, divide, compare, one)  \
  ACCELOPS_OPERATOR(T, +, __hadd##two)                    \
  ACCELOPS_OPERATOR(T, -, __hsub##two)                    \
  ACCELOPS_OPERATOR(T, *, __hmul##two)                    \
  ACCELOPS_OPERATOR(T, /, divide)                         \
  ACCELOPS_STEP(T, ++, __hadd##two, one)                  \
  ACCELOPS_STEP(T, --, __hsub##two, one)                  \
  ACCELOPS_RELATION(T, ==, compare##eq##two)              \
  ACCELOPS_RELATION(T, !=, compare##neu##two)             \
  ACCELOPS_RELATION(T, <, compare##lt##two)               \
  ACCELOPS_RELATION(T, <=, compare##le##two)              \
  ACCELOPS_RELATION(T, >, compare##gt##two)               \
  ACCELOPS_RELATION(T, >=, compare##ge##two)              \
  ACCELOPS_ANYWHERE T operator+(const T& a) { return a; } \
  ACCELOPS_ANYWHERE T operator-(const T& a) { return __hneg##two(a); }
#ifdef ACCELOPS_WITH_OPERATORS
ACCELOPS_OPERATORS(HALF, , __hdiv, __h, ACCELOPS_NEAREST(1))
#endif
#ifdef ACCELOPS_WITH_PAIR_OPERATORS
ACCELOPS_OPERATORS(PAIR, 2, __h2div, __hb, NAME(__float2, 2_rn)(1))
#endif

// Atomics. As templates, they give way to the user's own.

#ifdef EMULATED_WARP
#define ACCELOPS_ADD_ATOMICALLY emulator::add_atomically
#else
#define ACCELOPS_ADD_ATOMICALLY accelops::hip::atomically
#endif

template <class = void>
__device__ HALF atomicAdd(HALF* address, HALF value) {
  return ACCELOPS_ADD_ATOMICALLY(address, [=](HALF old) { return __hadd(old, value); });
}

template <class = void>
__device__ PAIR atomicAdd(PAIR* address, PAIR value) {
  return ACCELOPS_ADD_ATOMICALLY(address, [=](PAIR old) { return __hadd2(old, value); });
}

#undef ACCELOPS_ADD_ATOMICALLY
#undef ACCELOPS_OPERATORS
#undef ACCELOPS_RELATION
#undef ACCELOPS_STEP
#undef ACCELOPS_OPERATOR
#undef ACCELOPS_COMPARISONS
#undef ACCELOPS_COMPARISON
#undef ACCELOPS_FUNCTION
#undef ACCELOPS_OPERATION
#undef ACCELOPS_SATURATED
#undef ACCELOPS_BINARY
#undef ACCELOPS_UNARY
#undef ACCELOPS_WIDE
#undef ACCELOPS_NEAREST
#undef ACCELOPS_NARROW
#undef ACCELOPS_WITH_PAIR_OPERATORS
#undef ACCELOPS_WITH_OPERATORS
#undef ACCELOPS_WITH_CONVERSIONS
#undef ACCELOPS_NAME
#undef ACCELOPS_FRACTION
#undef ACCELOPS_RAW_PAIR
#undef ACCELOPS_RAW_HALF
#undef ACCELOPS_PAIR
#undef ACCELOPS_HALF
#pragma pop_macro("NAME")
#pragma pop_macro("PAIR")
#pragma pop_macro("HALF")
