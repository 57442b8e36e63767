// Vectors of the compiler's own, at the width that this library is built for.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "pieces.h"

#ifdef __AVX__
#include <immintrin.h>
#endif

#define ACCELOPS_INLINE inline __attribute__((always_inline))
#define ACCELOPS_NOINLINE __attribute__((noinline))
#define ACCELOPS_LAMBDA __attribute__((always_inline))

namespace accelops {

// Wider vectors than this still compile, so the AVX-512 build's code can be tested on any processor.
#ifdef __AVX512F__
constexpr size_t kRegisterBytes = 64;
#elif defined(__AVX__)
constexpr size_t kRegisterBytes = 32;
#else
constexpr size_t kRegisterBytes = 16;
#endif

template <class T>
constexpr int kLanes = ACCELOPS_VECTOR_BYTES / sizeof(T);

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T>
struct VectorOf<T, 1> {
  using type = T;
};
template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;

// The integer as wide as T, which is also what comparing two vectors of T gives.
template <class T>
using Int = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;
template <class T>
using IntVec = Vec<Int<T>>;

template <class V>
ACCELOPS_INLINE V load_as(const void* source) {
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
ACCELOPS_INLINE Vec<T> load(const T* source) {
  return load_as<Vec<T>>(source);
}

template <class V>
ACCELOPS_INLINE void store(void* destination, V value) {
  std::memcpy(destination, &value, sizeof value);
}

template <class To, class From>
ACCELOPS_INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load_as<To>(&value);
}

// `value` where the mask is set and zero elsewhere, whatever `value` holds there.
template <class M, class V>
ACCELOPS_INLINE V keep(M mask, V value) {
  return bit_cast<V>(mask & bit_cast<M>(value));
}

// Hides where a value came from, and keeps it in a register. The compiler then cannot fuse the product that made it
// into a later sum, load it again for each use, or spend a register on each constant offset from it.
template <class V>
ACCELOPS_INLINE V opaque(V value) {
  if constexpr (std::is_pointer_v<V> || std::is_integral_v<V>) {
    asm("" : "+r"(value));
  } else if constexpr (sizeof(V) > kRegisterBytes) {
    asm("" : "+m"(value));
  } else {
#ifdef __x86_64__
    asm("" : "+v"(value));
#elif defined(__aarch64__)
    asm("" : "+w"(value));
#else
    asm("" : "+m"(value));
#endif
  }
  return value;
}

// These give `b` where either is NaN.
template <class V>
ACCELOPS_INLINE V lesser(V a, V b) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_maskz_min_ps(0xffff, a, b);
#endif
#ifdef __AVX__
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_min_ps(a, b);
#endif
  return a < b ? a : b;
}
template <class V>
ACCELOPS_INLINE V greater(V a, V b) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_maskz_max_ps(0xffff, a, b);
#endif
#ifdef __AVX__
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
}

// For values that fit 32 bits.
template <class V>
ACCELOPS_INLINE V round_down(V value) {
#ifdef __AVX512F__
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_maskz_roundscale_ps(0xffff, value, _MM_FROUND_FLOOR);
#endif
#ifdef __AVX__
  if constexpr (std::is_same_v<V, Vec<float, 8>>) return _mm256_floor_ps(value);
#endif
  const V truncated = __builtin_convertvector(__builtin_convertvector(value, decltype(value < value)), V);
  return truncated - keep(truncated > value, V{} + 1);
}

template <class F, int... I>
ACCELOPS_INLINE void unroll(F body, std::integer_sequence<int, I...>) {
  (body(Constant<I>{}), ...);
}

// Calls body(0) to body(N - 1) with constants, which keeps arrays of vectors in registers.
template <int N, class F>
ACCELOPS_INLINE void unroll(F body) {
  unroll(body, std::make_integer_sequence<int, N>{});
}

// Covers `count` >= Lanes elements with whole vectors; the last one overlaps its neighbour.
template <int Lanes, class F>
ACCELOPS_INLINE void cover(Index count, F body) {
  Index i = 0;
  for (; i < count - 4 * Lanes; i += 4 * Lanes) unroll<4>([&](int k) ACCELOPS_LAMBDA { body(i + k * Lanes); });
  for (; i < count - Lanes; i += Lanes) body(i);
  body(count - Lanes);
}

// Covers `depth` channels exactly, with runs of up to `Count` vectors and then narrower ones:
// body(Width<T, lanes, vectors>{}, first channel).
template <template <class, int, int> class Width, class T, int Count, int Lanes = kLanes<T>, class F>
ACCELOPS_INLINE void each_width(Index depth, F body, Index channel = 0) {
  for (; channel + Lanes * Count <= depth; channel += Lanes * Count) body(Width<T, Lanes, Count>{}, channel);
  if constexpr (Count > 1) {
    each_width<Width, T, Count / 2, Lanes>(depth, body, channel);
  } else if constexpr (Lanes > 1) {
    each_width<Width, T, 1, Lanes * sizeof(T) == 16 ? 1 : Lanes / 2>(depth, body, channel);
  }
}

template <class Pattern, class V, int... I>
ACCELOPS_INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::lane(I, sizeof...(I))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::lane(I, sizeof...(I))...});
#endif
}

// Lane i of the result is lane Pattern::lane(i, lanes) of a followed by b.
template <class Pattern, class V>
ACCELOPS_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

template <int Odd>
struct Unzip {  // the even or the odd lanes
  static constexpr int lane(int i, int) { return 2 * i + Odd; }
};
template <int High>
struct Zip {  // the inverse of Unzip
  static constexpr int lane(int i, int n) { return i / 2 + High * n / 2 + i % 2 * n; }
};
template <int Run>
struct Alternate {  // runs of lanes from a and from b in turn, each in its place
  static constexpr int lane(int i, int n) { return i & Run ? i + n : i; }
};
template <int Run>
struct Swap {  // a, with neighbouring runs exchanged
  static constexpr int lane(int i, int) { return i ^ Run; }
};

// The even lanes of a and b, and the odd ones.
template <class V>
ACCELOPS_INLINE std::array<V, 2> unzip(V a, V b) {
#ifdef __AVX2__  // GCC takes four slow full permutations for this
  if constexpr (std::is_same_v<V, Vec<float, 8>>) {
    const V low = _mm256_permute2f128_ps(a, b, 0x20), high = _mm256_permute2f128_ps(a, b, 0x31);
    return {_mm256_shuffle_ps(opaque(low), opaque(high), 0x88), _mm256_shuffle_ps(opaque(low), opaque(high), 0xdd)};
  }
#endif
  return {shuffle<Unzip<0>>(a, b), shuffle<Unzip<1>>(a, b)};
}

template <class V>
ACCELOPS_INLINE void store_zipped(void* destination, V even, V odd) {
  store(destination, shuffle<Zip<0>>(even, odd));
  store(static_cast<char*>(destination) + sizeof(V), shuffle<Zip<1>>(even, odd));
}

template <class T>
ACCELOPS_INLINE void transpose(Vec<T> (&rows)[kLanes<T>]) {
#ifdef __AVX__  // half the operations of the general form
  if constexpr (std::is_same_v<Vec<T>, Vec<float, 8>>) {
    Vec<T> pairs[8], fours[8];
    unroll<4>([&](int i) ACCELOPS_LAMBDA {
      pairs[2 * i] = _mm256_unpacklo_ps(rows[2 * i], rows[2 * i + 1]);
      pairs[2 * i + 1] = _mm256_unpackhi_ps(rows[2 * i], rows[2 * i + 1]);
    });
    unroll<4>([&](int i) ACCELOPS_LAMBDA {
      const int first = i / 2 * 4 + i % 2;
      fours[2 * i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
      fours[2 * i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
    });
    unroll<4>([&](int i) ACCELOPS_LAMBDA {
      rows[i] = _mm256_insertf128_ps(fours[i], _mm256_castps256_ps128(fours[i + 4]), 1);
      rows[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    });
    return;
  }
#endif
  unroll<__builtin_ctz(kLanes<T>)>([&](auto round) ACCELOPS_LAMBDA {
    constexpr int kRun = 1 << round;
    unroll<kLanes<T>>([&](auto i) ACCELOPS_LAMBDA {
      if constexpr (!(i & kRun)) {
        const Vec<T> a = rows[i], b = rows[i + kRun];
        rows[i] = shuffle<Alternate<kRun>>(a, shuffle<Swap<kRun>>(b, b));
        rows[i + kRun] = shuffle<Alternate<kRun>>(shuffle<Swap<kRun>>(a, a), b);
      }
    });
  });
}

template <int Run, int Span, int Odd>
struct UnzipWithin {  // each span takes the even or the odd runs of a's span, and then those of b's
  static constexpr int lane(int i, int n) {
    const int from = i % Span / Run * 2 * Run + Odd * Run + i % Run;
    return i / Span * Span + from % Span + from / Span * n;
  }
};

// The sums of neighbouring runs: in each span, a's and then b's.
template <int Run, int Span, class V>
ACCELOPS_INLINE V add_pairs(V a, V b) {
#ifdef __AVX2__  // This takes one shuffle fewer.
  if constexpr (std::is_same_v<V, Vec<float, 8>> && Run == 1 && Span == 8) {
    return V(_mm256_permute4x64_pd(__m256d(add_pairs<1, 4>(a, b)), 0xd8));
  }
#endif
  return shuffle<UnzipWithin<Run, Span, 0>>(a, b) + shuffle<UnzipWithin<Run, Span, 1>>(a, b);
}

// In each run of four lanes, lane i of the result is the total of that run in sums[i].
template <class V>
ACCELOPS_INLINE V add_within_fours(const V* sums) {
  return add_pairs<1, 4>(add_pairs<1, 4>(sums[0], sums[1]), add_pairs<1, 4>(sums[2], sums[3]));
}

// Every lane gets the total of its run of `Span` lanes.
template <int Span, class V>
ACCELOPS_INLINE V add_lanes(V lanes) {
  unroll<__builtin_ctz(Span)>([&](auto round) ACCELOPS_LAMBDA { lanes += shuffle<Swap<1 << round>>(lanes, lanes); });
  return lanes;
}

// The totals of four vectors of N lanes.
template <class T, int N>
ACCELOPS_INLINE void add_totals(T* totals, const Vec<T, N> (&sums)[4]) {
  if constexpr (N == 1) {
    unroll<4>([&](int i) ACCELOPS_LAMBDA { totals[i] += sums[i]; });
  } else if constexpr (N == 2) {
    store(totals, load_as<Vec<T, 2>>(totals) + add_pairs<1, 2>(sums[0], sums[1]));
    store(totals + 2, load_as<Vec<T, 2>>(totals + 2) + add_pairs<1, 2>(sums[2], sums[3]));
  } else {
    Vec<T, N> all = add_within_fours(sums);
    if constexpr (N > 8) all += shuffle<Swap<8>>(all, all);
    if constexpr (N > 4) all += shuffle<Swap<4>>(all, all);
    store(totals, load_as<Vec<T, 4>>(totals) + load_as<Vec<T, 4>>(&all));
  }
}

template <class T>
ACCELOPS_INLINE bool all_finite(const T* values, Index count) {
  // x - x is zero, with no bit set, unless x is NaN or infinite.
  IntVec<T> bad{};
  const auto check = [&](Vec<T> x) ACCELOPS_LAMBDA { bad |= bit_cast<IntVec<T>>(x - x); };
  Index i = 0;
  for (; i + 4 * kLanes<T> <= count; i += 4 * kLanes<T>) {
    unroll<4>([&](int k) ACCELOPS_LAMBDA { check(load(values + i + k * kLanes<T>)); });
  }
  for (; i + kLanes<T> <= count; i += kLanes<T>) check(load(values + i));
  for (; i < count; ++i) check(Vec<T>{values[i]});
  Int<T> any = 0;
  unroll<kLanes<T>>([&](int lane) ACCELOPS_LAMBDA { any |= bad[lane]; });
  return !any;
}

}  // namespace accelops
