// Reading and writing memory. Every tensor is dense and starts on a 16-byte boundary: the backend copies any other.
//
// `T` is a dtype in memory, and `S` the type that its sums are kept in: double for double, and otherwise float.
#pragma once

#include <intrinsics.h>

#include "divisor.h"
#include "reader.h"

// An array stays in registers only if every loop over it is unrolled.
#ifdef EMULATED_FOR_COUNTS  // The counters must see which turns a lane skips. It takes GCC three times as long.
#define UNROLLED(i, count) _Pragma("GCC unroll 64") for (int i = 0; i < (count); ++i)
#else
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#endif

namespace accelops {

enum class Float16 : unsigned short {};
enum class BFloat16 : unsigned short {};

template <class T, int N>
struct Array {
  T at[N];
  DEVICE T& operator[](int i) { return at[i]; }
  DEVICE const T& operator[](int i) const { return at[i]; }
};

// The i in begin..end.
struct Interval {
  int begin, end;

  DEVICE bool has(int i) const { return within(i - begin, greater(end - begin, 0)); }
};

// The build fuses nothing on its own, since that would move a sample into another cell. Sums ask for it.
DEVICE void add_product(float& sum, float a, float b) { sum = fmaf(a, b, sum); }
DEVICE void add_product(double& sum, double a, double b) { sum = fma(a, b, sum); }

// A tensor of T, accessed N aligned elements at a time with one instruction.
template <class T, int N = 16 / sizeof(T)>
struct Vectors {
  using Element = T;
  using Sum = std::conditional_t<sizeof(T) == 8, double, float>;
  using Values = Array<Sum, N>;
  static constexpr int kWidth = N, kBytes = N * sizeof(T);
  using Word = std::conditional_t<kBytes == 2, unsigned short, unsigned>;
  using Access = std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, Word>>;

  // Loaded but not yet converted, so that a thread can have many loads under way. Empty braces give zeros.
  struct Bits {
    unsigned words[(kBytes + 3) / 4];

    DEVICE Sum operator[](int i) const {
      if constexpr (sizeof(T) == 8) {
        return __hiloint2double(words[2 * i + 1], words[2 * i]);
      } else if constexpr (sizeof(T) == 4) {
        return __uint_as_float(words[i]);
      } else if constexpr (std::is_same_v<T, Float16>) {
        return from_float16(words[i / 2] >> i % 2 * 16);
      } else {
        return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
      }
    }
  };

  T* data;

  static DEVICE Bits split(const Access access) {
    if constexpr (kBytes == 16) {
      return {access.x, access.y, access.z, access.w};
    } else if constexpr (kBytes == 8) {
      return {access.x, access.y};
    } else {
      return {access};
    }
  }

  static DEVICE Access join(const Bits& bits) {
    if constexpr (kBytes == 16) {
      return make_uint4(bits.words[0], bits.words[1], bits.words[2], bits.words[3]);
    } else if constexpr (kBytes == 8) {
      return make_uint2(bits.words[0], bits.words[1]);
    } else {
      return Word(bits.words[0]);
    }
  }

  static DEVICE Values widen(const Bits& bits) {
    Values values;
    UNROLLED(i, N) values[i] = bits[i];
    return values;
  }

  static DEVICE Bits narrow(const Values& values) {
    Bits bits;
    UNROLLED(i, (kBytes + 3) / 4) {
      if constexpr (sizeof(T) == 8) {
        bits.words[i] = i % 2 ? __double2hiint(values[i / 2]) : __double2loint(values[i / 2]);
      } else if constexpr (sizeof(T) == 4) {
        bits.words[i] = __float_as_uint(values[i]);
      } else if constexpr (std::is_same_v<T, Float16>) {
        bits.words[i] = to_float16s(values[2 * i], values[(2 * i + 1) % N]);
      } else {
        bits.words[i] = to_bfloat16s(values[2 * i], values[(2 * i + 1) % N]);
      }
    }
    return bits;
  }

  // Stepping a cursor takes two instructions, where an index takes six.
  DEVICE Vectors operator+(Index distance) const { return {data + distance}; }

  DEVICE Bits load() const { return split(read_only(reinterpret_cast<const Access*>(data))); }
  DEVICE Bits load_if(bool inside) const { return split(read_only_if(inside, reinterpret_cast<const Access*>(data))); }
  DEVICE void store_bits(const Bits& bits) const { write_global(reinterpret_cast<Access*>(data), join(bits)); }
  DEVICE void store(const Values& values) const { store_bits(narrow(values)); }
};

// A tensor of any dtype that is summed in S, accessed an element at a time. A kernel that takes these is compiled
// twice rather than four times; where speed counts, it calls `typed` once around a whole loop.
template <class S>
struct Scalars {
  using Sum = S;
  using Values = Array<S, 1>;
  using Bits = Values;
  static constexpr int kWidth = 1;

  void* data;
  int dtype;

  // Calls body(Vectors<T, N>) for the tensor's T. With no N, the vectors have 16 bytes.
  template <int N = 0, class Body>
  DEVICE void typed(Body body) const {
    if constexpr (sizeof(S) == 4) {
      if (dtype == ACCELOPS_FLOAT16) return body(as<Float16, N>());
      if (dtype == ACCELOPS_BFLOAT16) return body(as<BFloat16, N>());
    }
    body(as<S, N>());
  }

  template <class T, int N = 0>
  ANYWHERE auto as() const {
    return Vectors<T, N ? N : 16 / sizeof(T)>{static_cast<T*>(data)};
  }

  DEVICE Scalars operator+(Index distance) const {
    return {static_cast<char*>(data) + distance * (sizeof(S) == 8 ? 8 : dtype == ACCELOPS_FLOAT32 ? 4 : 2), dtype};
  }

  // Both half types share one load, so that nothing here needs a branch.
  DEVICE S at_if(Index index, bool inside) const {
    if constexpr (sizeof(S) == 4) {
      const bool half = dtype != ACCELOPS_FLOAT32;
      const unsigned narrow = (as<Float16, 1>() + index).load_if(inside && half).words[0];
      const unsigned wide = (as<float, 1>() + index).load_if(inside && !half).words[0];
      const float float16 = from_float16(narrow), other = __uint_as_float(narrow << 16 | wide);
      return dtype == ACCELOPS_FLOAT16 ? float16 : other;
    } else {
      return (as<S, 1>() + index).load_if(inside)[0];
    }
  }

  DEVICE S operator[](Index index) const { return at_if(index, true); }

  DEVICE void set(Index index, S value) const {
    typed<1>([&](auto elements) { (elements + index).store({value}); });
  }

  static DEVICE Values widen(const Bits& bits) { return bits; }
  DEVICE Bits load() const { return {(*this)[0]}; }
  DEVICE Bits load_if(bool inside) const { return {at_if(0, inside)}; }
  DEVICE void store(const Values& values) const { set(0, values[0]); }
};

template <class S>
Scalars<S> scalars(const TensorArgument& tensor) {
  return {tensor.data, int(tensor.dtype)};
}

// Calls body(T{}) for the T of a dtype that is summed in float.
template <class Body>
auto with_element(Index dtype, Body body) {
  if (dtype == ACCELOPS_FLOAT16) return body(Float16{});
  if (dtype == ACCELOPS_BFLOAT16) return body(BFloat16{});
  return body(float{});
}

// Loads N rows that are `stride` apart: those from `first` up to `end`, and zeros for the others.
template <int N, class V>
DEVICE Array<typename V::Bits, N> load_rows(V cursor, Index stride, int first, int end) {
  Array<typename V::Bits, N> rows;
  UNROLLED(i, N) {
    rows[i] = cursor.load_if(i >= first && i < end);
    cursor = cursor + stride;
  }
  return rows;
}

}  // namespace accelops
