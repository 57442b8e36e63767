// A 16-bit float, its pair and their functions. `cuda_fp16.h` and `cuda_bf16.h` each name a format and include this.
//
// Arithmetic is done in double, which is wide enough that the result is rounded as if once. `NAME(__float2, _rn)`
// stands for __float2half_rn or __float2bfloat16_rn.
#include "cuda_runtime.h"

#ifndef EMULATOR_HAS_HALVES
#define EMULATOR_HAS_HALVES
namespace emulator {

// Set this for a framework's own type of the same format, such as at::Half, and the two convert to each other.
template <class Theirs, class Ours>
inline constexpr bool kSameFormat = false;

}  // namespace emulator
#endif

#pragma push_macro("HALF")
#pragma push_macro("PAIR")
#pragma push_macro("NAME")
#undef HALF
#undef PAIR
#undef NAME
#define HALF EMULATOR_HALF
#define PAIR EMULATOR_PAIR
#define NAME EMULATOR_NAME

// The types

struct EMULATOR_RAW_HALF {
  unsigned short x;
};

struct alignas(4) EMULATOR_RAW_PAIR {
  unsigned short x, y;
};

struct HALF {
  HALF() = default;
  constexpr HALF(const EMULATOR_RAW_HALF& raw) : __x(raw.x) {}
  operator EMULATOR_RAW_HALF() const { return {__x}; }
  operator EMULATOR_RAW_HALF() const volatile { return {__x}; }

  template <class Theirs, std::enable_if_t<emulator::kSameFormat<Theirs, HALF>, int> = 0>
  HALF(const Theirs& value) : __x(__builtin_bit_cast(unsigned short, value)) {}
  template <class Theirs, std::enable_if_t<emulator::kSameFormat<Theirs, HALF>, int> = 0>
  operator Theirs() const {
    return __builtin_bit_cast(Theirs, __x);
  }

#ifdef EMULATOR_WITH_CONVERSIONS
  HALF(float value) : __x(emulator::narrowed<EMULATOR_FRACTION>(value)) {}
  HALF(double value) : __x(emulator::narrowed<EMULATOR_FRACTION>(value)) {}
  operator float() const { return emulator::widened<EMULATOR_FRACTION>(__x); }
  constexpr operator bool() const { return __x & 0x7fff; }
#define EMULATOR_INTEGER(T)                        \
  HALF(T value) : HALF(emulator::sticky(value)) {} \
  operator T() const { return emulator::to_integer<T, FE_TOWARDZERO>(float(*this)); }
  EMULATOR_INTEGER(char)
  EMULATOR_INTEGER(signed char)
  EMULATOR_INTEGER(unsigned char)
  EMULATOR_INTEGER(short)
  EMULATOR_INTEGER(unsigned short)
  EMULATOR_INTEGER(int)
  EMULATOR_INTEGER(unsigned)
  EMULATOR_INTEGER(long)
  EMULATOR_INTEGER(unsigned long)
  EMULATOR_INTEGER(long long)
  EMULATOR_INTEGER(unsigned long long)
#undef EMULATOR_INTEGER
#endif

 protected:
  unsigned short __x;
};

struct alignas(4) PAIR {
  HALF x, y;

  PAIR() = default;
  constexpr PAIR(const HALF& low, const HALF& high) : x(low), y(high) {}
  PAIR(const EMULATOR_RAW_PAIR& raw) : x(EMULATOR_RAW_HALF{raw.x}), y(EMULATOR_RAW_HALF{raw.y}) {}
  operator EMULATOR_RAW_PAIR() const { return __builtin_bit_cast(EMULATOR_RAW_PAIR, *this); }
};

// Conversions

inline HALF NAME(__ushort_as_, )(unsigned short bits) { return __builtin_bit_cast(HALF, bits); }
inline HALF NAME(__short_as_, )(short bits) { return __builtin_bit_cast(HALF, bits); }
inline unsigned short NAME(__, _as_ushort)(HALF a) { return __builtin_bit_cast(unsigned short, a); }
inline short NAME(__, _as_short)(HALF a) { return __builtin_bit_cast(short, a); }

#define EMULATOR_NARROW(value, rounding) NAME(__ushort_as_, )(emulator::narrowed<EMULATOR_FRACTION, rounding>(value))
#define EMULATOR_NEAREST NAME(__double2, )
#define EMULATOR_WIDE(a) double(NAME(__, 2float)(a))

inline float NAME(__, 2float)(HALF a) { return emulator::widened<EMULATOR_FRACTION>(NAME(__, _as_ushort)(a)); }
inline HALF NAME(__double2, )(double value) { return EMULATOR_NARROW(value, FE_TONEAREST); }
inline HALF NAME(__float2, )(float value) { return EMULATOR_NEAREST(value); }

#define EMULATOR_INTEGER(name, T, suffix, rounding)                                                                \
  inline HALF NAME(__##name##2, _##suffix)(T value) { return EMULATOR_NARROW(emulator::sticky(value), rounding); } \
  inline T NAME(__, 2##name##_##suffix)(HALF a) { return emulator::to_integer<T, rounding>(NAME(__, 2float)(a)); }
#define EMULATOR_ROUNDED(suffix, rounding)                                                        \
  inline HALF NAME(__float2, _##suffix)(float value) { return EMULATOR_NARROW(value, rounding); } \
  EMULATOR_INTEGER(short, short, suffix, rounding)                                                \
  EMULATOR_INTEGER(ushort, unsigned short, suffix, rounding)                                      \
  EMULATOR_INTEGER(int, int, suffix, rounding)                                                    \
  EMULATOR_INTEGER(uint, unsigned, suffix, rounding)                                              \
  EMULATOR_INTEGER(ll, long long, suffix, rounding)                                               \
  EMULATOR_INTEGER(ull, unsigned long long, suffix, rounding)
EMULATOR_EACH_ROUNDING(EMULATOR_ROUNDED)
#undef EMULATOR_ROUNDED
#undef EMULATOR_INTEGER

inline PAIR NAME(make_, 2)(HALF low, HALF high) { return {low, high}; }
inline PAIR NAME(__halves2, 2)(HALF low, HALF high) { return {low, high}; }
inline PAIR NAME(__floats2, 2_rn)(float low, float high) { return {EMULATOR_NEAREST(low), EMULATOR_NEAREST(high)}; }
inline PAIR NAME(__float2, 2_rn)(float both) { return NAME(__floats2, 2_rn)(both, both); }
inline PAIR NAME(__float22, 2_rn)(float2 values) { return NAME(__floats2, 2_rn)(values.x, values.y); }
inline float __low2float(PAIR a) { return NAME(__, 2float)(a.x); }
inline float __high2float(PAIR a) { return NAME(__, 2float)(a.y); }
inline float2 NAME(__, 22float2)(PAIR a) { return {__low2float(a), __high2float(a)}; }
inline HALF NAME(__low2, )(PAIR a) { return a.x; }
inline HALF NAME(__high2, )(PAIR a) { return a.y; }
inline PAIR NAME(__low2, 2)(PAIR a) { return {a.x, a.x}; }
inline PAIR NAME(__high2, 2)(PAIR a) { return {a.y, a.y}; }
inline PAIR NAME(__lows2, 2)(PAIR a, PAIR b) { return {a.x, b.x}; }
inline PAIR NAME(__highs2, 2)(PAIR a, PAIR b) { return {a.y, b.y}; }
inline PAIR __lowhigh2highlow(PAIR a) { return {a.y, a.x}; }

// Arithmetic. In a formula, x and y are the operands as doubles.

#define EMULATOR_UNARY(name, of_pairs, formula) \
  inline HALF name(HALF a) {                    \
    const double x = EMULATOR_WIDE(a);          \
    return EMULATOR_NEAREST(formula);           \
  }                                             \
  inline PAIR of_pairs(PAIR a) { return {name(a.x), name(a.y)}; }
#define EMULATOR_BINARY(name, of_pairs, formula)             \
  inline HALF name(HALF a, HALF b) {                         \
    const double x = EMULATOR_WIDE(a), y = EMULATOR_WIDE(b); \
    return EMULATOR_NEAREST(formula);                        \
  }                                                          \
  inline PAIR of_pairs(PAIR a, PAIR b) { return {name(a.x, b.x), name(a.y, b.y)}; }
#define EMULATOR_FUSED(name, of_pairs, formula)                                                     \
  inline HALF name(HALF a, HALF b, HALF c) {                                                        \
    const double sum = emulator::sticky_sum(EMULATOR_WIDE(a) * EMULATOR_WIDE(b), EMULATOR_WIDE(c)); \
    return EMULATOR_NEAREST(formula);                                                               \
  }                                                                                                 \
  inline PAIR of_pairs(PAIR a, PAIR b, PAIR c) { return {name(a.x, b.x, c.x), name(a.y, b.y, c.y)}; }
#define EMULATOR_SATURATED(value) min(max(0.0, value), 1.0)
#define EMULATOR_OPERATION(name, formula)         \
  EMULATOR_BINARY(name, name##2, formula)         \
  EMULATOR_BINARY(name##_rn, name##2_rn, formula) \
  EMULATOR_BINARY(name##_sat, name##2_sat, EMULATOR_SATURATED(formula))
#define EMULATOR_FUNCTION(name, formula) EMULATOR_UNARY(h##name, h2##name, formula)

EMULATOR_OPERATION(__hadd, x + y)
EMULATOR_OPERATION(__hsub, x - y)
EMULATOR_OPERATION(__hmul, (x * y))
EMULATOR_BINARY(__hdiv, __h2div, x / y)
EMULATOR_BINARY(__hmin, __hmin2, min(x, y))
EMULATOR_BINARY(__hmax, __hmax2, max(x, y))
EMULATOR_BINARY(__hmin_nan, __hmin2_nan, isunordered(x, y) ? NAN : min(x, y))
EMULATOR_BINARY(__hmax_nan, __hmax2_nan, isunordered(x, y) ? NAN : max(x, y))
EMULATOR_FUSED(__hfma, __hfma2, sum)
EMULATOR_FUSED(__hfma_sat, __hfma2_sat, EMULATOR_SATURATED(sum))
EMULATOR_FUSED(__hfma_relu, __hfma2_relu, sum <= 0 ? 0 : sum)
EMULATOR_UNARY(__hneg, __hneg2, -x)
EMULATOR_UNARY(__habs, __habs2, fabs(x))
EMULATOR_FUNCTION(ceil, ceil(x))
EMULATOR_FUNCTION(cos, cos(x))
EMULATOR_FUNCTION(exp, exp(x))
EMULATOR_FUNCTION(exp10, pow(10.0, x))
EMULATOR_FUNCTION(exp2, exp2(x))
EMULATOR_FUNCTION(floor, floor(x))
EMULATOR_FUNCTION(log, log(x))
EMULATOR_FUNCTION(log10, log10(x))
EMULATOR_FUNCTION(log2, log2(x))
EMULATOR_FUNCTION(rcp, 1 / x)
EMULATOR_FUNCTION(rint, rint(x))
EMULATOR_FUNCTION(rsqrt, 1 / sqrt(x))
EMULATOR_FUNCTION(sin, sin(x))
EMULATOR_FUNCTION(sqrt, sqrt(x))
EMULATOR_FUNCTION(tanh, tanh(x))
EMULATOR_FUNCTION(trunc, trunc(x))

// Comparisons. One whose name ends in u is also true of NaN.

#define EMULATOR_COMPARISON(name, formula)                                                                             \
  inline bool __h##name(HALF a, HALF b) {                                                                              \
    const double x = EMULATOR_WIDE(a), y = EMULATOR_WIDE(b);                                                           \
    return formula;                                                                                                    \
  }                                                                                                                    \
  inline bool __hb##name##2(PAIR a, PAIR b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); }                     \
  inline PAIR __h##name##2(PAIR a, PAIR b) { return NAME(__floats2, 2_rn)(__h##name(a.x, b.x), __h##name(a.y, b.y)); } \
  inline unsigned __h##name##2_mask(PAIR a, PAIR b) {                                                                  \
    return 0xffffu * __h##name(a.x, b.x) | 0xffff0000u * __h##name(a.y, b.y);                                          \
  }
#define EMULATOR_COMPARISONS(name, formula) \
  EMULATOR_COMPARISON(name, formula)        \
  EMULATOR_COMPARISON(name##u, isunordered(x, y) || (formula))
EMULATOR_COMPARISONS(eq, x == y)
EMULATOR_COMPARISONS(ne, islessgreater(x, y))
EMULATOR_COMPARISONS(lt, x < y)
EMULATOR_COMPARISONS(le, x <= y)
EMULATOR_COMPARISONS(gt, x > y)
EMULATOR_COMPARISONS(ge, x >= y)

inline bool __hisnan(HALF a) { return __hneu(a, a); }
inline PAIR __hisnan2(PAIR a) { return __hneu2(a, a); }
inline int __hisinf(HALF a) { return !isinf(EMULATOR_WIDE(a)) ? 0 : EMULATOR_WIDE(a) < 0 ? -1 : 1; }

// Operators

#define EMULATOR_OPERATOR(T, symbol, function)                                \
  inline T operator symbol(const T& a, const T& b) { return function(a, b); } \
  inline T& operator symbol## = (T & a, const T& b) { return a = function(a, b); }
#define EMULATOR_STEP(T, symbol, function, one)                    \
  inline T& operator symbol(T& a) { return a = function(a, one); } \
  inline T operator symbol(T& a, int) {                            \
    const T old = a;                                               \
    a = function(a, one);                                          \
    return old;                                                    \
  }
#define EMULATOR_RELATION(T, symbol, function) \
  inline bool operator symbol(const T& a, const T& b) { return function(a, b); }
#define EMULATOR_OPERATORS(T, two, divide, compare, one) \
  EMULATOR_OPERATOR(T, +, __hadd##two)                   \
  EMULATOR_OPERATOR(T, -, __hsub##two)                   \
  EMULATOR_OPERATOR(T, *, __hmul##two)                   \
  EMULATOR_OPERATOR(T, /, divide)                        \
  EMULATOR_STEP(T, ++, __hadd##two, one)                 \
  EMULATOR_STEP(T, --, __hsub##two, one)                 \
  EMULATOR_RELATION(T, ==, compare##eq##two)             \
  EMULATOR_RELATION(T, !=, compare##neu##two)            \
  EMULATOR_RELATION(T, <, compare##lt##two)              \
  EMULATOR_RELATION(T, <=, compare##le##two)             \
  EMULATOR_RELATION(T, >, compare##gt##two)              \
  EMULATOR_RELATION(T, >=, compare##ge##two)             \
  inline T operator+(const T& a) { return a; }           \
  inline T operator-(const T& a) { return __hneg##two(a); }
#ifdef EMULATOR_WITH_OPERATORS
EMULATOR_OPERATORS(HALF, , __hdiv, __h, EMULATOR_NEAREST(1))
#endif
#ifdef EMULATOR_WITH_PAIR_OPERATORS
EMULATOR_OPERATORS(PAIR, 2, __h2div, __hb, NAME(__float2, 2_rn)(1))
#endif

// Atomics

EMULATOR_UNLESS_DEFINED HALF atomicAdd(HALF* address, HALF value) {
  return emulator::add_atomically(address, [=](HALF old) { return __hadd(old, value); });
}

EMULATOR_UNLESS_DEFINED PAIR atomicAdd(PAIR* address, PAIR value) {
  return emulator::add_atomically(address, [=](PAIR old) { return __hadd2(old, value); });
}

#undef EMULATOR_OPERATORS
#undef EMULATOR_RELATION
#undef EMULATOR_STEP
#undef EMULATOR_OPERATOR
#undef EMULATOR_COMPARISONS
#undef EMULATOR_COMPARISON
#undef EMULATOR_FUNCTION
#undef EMULATOR_OPERATION
#undef EMULATOR_SATURATED
#undef EMULATOR_FUSED
#undef EMULATOR_BINARY
#undef EMULATOR_UNARY
#undef EMULATOR_WIDE
#undef EMULATOR_NEAREST
#undef EMULATOR_NARROW
#undef EMULATOR_WITH_PAIR_OPERATORS
#undef EMULATOR_WITH_OPERATORS
#undef EMULATOR_WITH_CONVERSIONS
#undef EMULATOR_NAME
#undef EMULATOR_FRACTION
#undef EMULATOR_RAW_PAIR
#undef EMULATOR_RAW_HALF
#undef EMULATOR_PAIR
#undef EMULATOR_HALF
#pragma pop_macro("NAME")
#pragma pop_macro("PAIR")
#pragma pop_macro("HALF")
