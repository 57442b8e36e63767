// CUDA's masks of 32 lanes, on a wavefront of 64. The HIP mapping and AMD's emulator both take and return this type.
//
// A full mask of 32 bits stands for the whole wavefront. A mask that would lose lanes in 32 bits stops the kernel.
#pragma once

#include <type_traits>

namespace accelops::lanes {

struct WideMask {
  unsigned long long bits;

  WideMask() = default;

  template <class T, std::enable_if_t<std::is_integral_v<T> || std::is_enum_v<T>, int> = 0>
  __device__ WideMask(T mask) : bits(sizeof(T) == 8          ? mask
                                     : unsigned(mask) == ~0u ? ~0ull
                                                             : unsigned(mask)) {}

  template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
  __device__ operator T() const {
    if (sizeof(T) < 8 && !std::is_same_v<T, bool> && bits >> 32) {
      const char* const fault = "a mask of 64 lanes was cut to 32 bits; keep it in `auto` or in `unsigned long long`";
#ifdef EMULATED_WARP
      emulator::fail(fault);
#else
      __assert_fail(fault, __FILE__, __LINE__, __func__);
#endif
    }
    return T(bits);
  }

  __device__ WideMask operator~() const { return ~bits << (64 - int(warpSize)) >> (64 - int(warpSize)); }
  template <class T>
  __device__ unsigned long long operator>>(T shift) const {
    return bits >> shift;
  }
  __device__ bool operator!() const { return !bits; }
};

template <class A, class B, class Result>
using IfWideMask = std::enable_if_t<std::is_same_v<A, WideMask> || std::is_same_v<B, WideMask>, Result>;

// Beside a mask of 32 bits, a wide one must fit 32 bits too.
#define ACCELOPS_OPERATOR(symbol)                                                             \
  template <class A, class B>                                                                 \
  __device__ IfWideMask<A, B, WideMask> operator symbol(A a, B b) {                           \
    using Bits = std::conditional_t<sizeof(A) == sizeof(B), unsigned long long, unsigned>;    \
    return static_cast<unsigned long long>(static_cast<Bits>(a) symbol static_cast<Bits>(b)); \
  }                                                                                           \
  template <class A, class B>                                                                 \
  __device__ IfWideMask<A, B, A&> operator symbol## = (A & a, B b) {                          \
    return a = a symbol b;                                                                    \
  }
#define ACCELOPS_RELATION(symbol)                               \
  template <class A, class B>                                   \
  __device__ IfWideMask<A, B, bool> operator symbol(A a, B b) { \
    return WideMask(a).bits symbol WideMask(b).bits;            \
  }
ACCELOPS_OPERATOR(&)
ACCELOPS_OPERATOR(|)
ACCELOPS_OPERATOR(^)
ACCELOPS_OPERATOR(-)
ACCELOPS_RELATION(==)
ACCELOPS_RELATION(!=)
ACCELOPS_RELATION(>)
#undef ACCELOPS_OPERATOR
#undef ACCELOPS_RELATION

}  // namespace accelops::lanes

__device__ inline int __popc(accelops::lanes::WideMask mask) { return __builtin_popcountll(mask.bits); }
__device__ inline int __ffs(accelops::lanes::WideMask mask) { return __builtin_ffsll(mask.bits); }
