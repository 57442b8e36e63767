// What threads do together: barriers, fences, and a warp's shuffles, votes and matches.
#pragma once

#include <cstring>
#include <ctime>
#include <type_traits>

#include "../csrc_common/cuda/wide_mask.h"
#include "emulator.h"

inline void __syncthreads(EMULATOR_CALLER) { emulator::barrier(false, site); }
inline int __syncthreads_count(int vote, EMULATOR_CALLER) { return emulator::barrier(vote, site).yes; }
inline int __syncthreads_or(int vote, EMULATOR_CALLER) { return emulator::barrier(vote, site).yes > 0; }
inline int __syncthreads_and(int vote, EMULATOR_CALLER) { return emulator::barrier(!vote, site).yes == 0; }

EMULATOR_UNWATCHED inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }
inline void __nanosleep(unsigned) {}
inline long long clock64() { return clock(); }
[[noreturn]] inline void __trap() { emulator::fail("the kernel called __trap"); }

namespace emulator {

// AMD's masks have 64 bits. There a full mask of 32 bits stands for the whole wavefront, as in `csrc_hip`.
using Mask = std::conditional_t<kIsAmd, accelops::lanes::WideMask, unsigned>;

inline uint64_t lanes_of(uint64_t mask) {
  if (!mask) fail("the mask of a warp function has no lane; C++ leaves (1 << 32) - 1 undefined, and here it is 0");
  return !kIsAmd && mask == 0xffffffff ? ~uint64_t(0) : mask;
}

// CUDA has no shuffle of an integer that is narrower than an int.
template <class T>
using Shuffled = std::conditional_t<std::is_integral_v<T> && (sizeof(T) < sizeof(int)), int, T>;

template <class T>
uint64_t bits_of(T value) {
  static_assert(sizeof(T) <= 8 && std::is_trivially_copyable_v<T>, "a warp exchanges numbers of at most 8 bytes");
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  return bits;
}

enum class From { kLane, kAbove, kBelow, kFlipped };

// A lane whose source is outside its own segment of `width` lanes keeps its value.
template <From from, class T>
Shuffled<T> shuffle(uint64_t mask, T given, unsigned operand, int width, Site site) {
  if (width < 1 || width > warpSize || width & (width - 1)) fail("a shuffle's width is no power of two up to warpSize");
  if (kOwnKernels && from == From::kFlipped && operand >= unsigned(warpSize))
    fail("a shuffle reaches outside the warp");
  const int self = lane(), first = self & -width;
  const int step = kIsAmd ? operand : operand % warpSize;  // NVIDIA's instruction reads only the low bits.
  int source = first + (operand & (width - 1));
  if (from == From::kAbove) source = step >= 0 && self + step < first + width ? self + step : self;
  if (from == From::kBelow) source = step >= 0 && self - step >= first ? self - step : self;
  if (from == From::kFlipped) source = step >= 0 && (self ^ step) < first + width ? self ^ step : self;
  Shuffled<T> value = given;
  const uint64_t bits =
      exchange({Exchange::kShuffle, mask, bits_of(value), unsigned(source), sizeof(value)}, site).value;
  std::memcpy(static_cast<void*>(&value), &bits, sizeof(value));
  return value;
}

inline Answer ballot(uint64_t mask, bool vote, Site site) { return exchange({Exchange::kBallot, mask, vote, 0}, site); }

template <class T, class Combine>
T reduce(uint64_t mask, T value, Site site, Combine combine) {
  const uint64_t members = ballot(mask, true, site).members;
  T total = shuffle<From::kLane>(members, value, __builtin_ctzll(members), warpSize, site);
  for (uint64_t rest = members & (members - 1); rest; rest &= rest - 1) {
    total = combine(total, shuffle<From::kLane>(members, value, __builtin_ctzll(rest), warpSize, site));
  }
  return total;
}

}  // namespace emulator

// Each function has the form with a mask, and the older one without, which HIP still has.
#define EMULATOR_SHUFFLE(name, from)                                                                       \
  template <class T>                                                                                       \
  emulator::Shuffled<T> name##_sync(emulator::Mask mask, T value, unsigned operand, int width = warpSize,  \
                                    EMULATOR_CALLER) {                                                     \
    return emulator::shuffle<emulator::From::from>(emulator::lanes_of(mask), value, operand, width, site); \
  }                                                                                                        \
  template <class T>                                                                                       \
  emulator::Shuffled<T> name(T value, unsigned operand, int width = warpSize, EMULATOR_CALLER) {           \
    return emulator::shuffle<emulator::From::from>(0, value, operand, width, site);                        \
  }
EMULATOR_SHUFFLE(__shfl, kLane)
EMULATOR_SHUFFLE(__shfl_down, kAbove)
EMULATOR_SHUFFLE(__shfl_up, kBelow)
EMULATOR_SHUFFLE(__shfl_xor, kFlipped)
#undef EMULATOR_SHUFFLE

inline emulator::Mask __ballot(int vote, EMULATOR_CALLER) { return emulator::ballot(0, vote, site).value; }
inline int __any(int vote, EMULATOR_CALLER) { return __ballot(vote, site) != 0; }
inline int __all(int vote, EMULATOR_CALLER) { return __ballot(!vote, site) == 0; }
inline emulator::Mask __activemask(EMULATOR_CALLER) { return __ballot(true, site); }

inline emulator::Mask __ballot_sync(emulator::Mask mask, int vote, EMULATOR_CALLER) {
  return emulator::ballot(emulator::lanes_of(mask), vote, site).value;
}
inline int __any_sync(emulator::Mask mask, int vote, EMULATOR_CALLER) { return __ballot_sync(mask, vote, site) != 0; }
inline int __all_sync(emulator::Mask mask, int vote, EMULATOR_CALLER) { return __ballot_sync(mask, !vote, site) == 0; }
inline int __uni_sync(emulator::Mask mask, int vote, EMULATOR_CALLER) {
  const emulator::Answer answer = emulator::ballot(emulator::lanes_of(mask), vote, site);
  return answer.value == 0 || answer.value == answer.members;
}
inline void __syncwarp(emulator::Mask mask = 0xffffffff, EMULATOR_CALLER) { __ballot_sync(mask, true, site); }

template <class T>
emulator::Mask __match_any_sync(emulator::Mask mask, T value, EMULATOR_CALLER) {
  return emulator::exchange({emulator::Exchange::kMatch, emulator::lanes_of(mask), emulator::bits_of(value), 0}, site)
      .value;
}

template <class T>
emulator::Mask __match_all_sync(emulator::Mask mask, T value, int* same, EMULATOR_CALLER) {
  const emulator::Answer answer =
      emulator::exchange({emulator::Exchange::kMatch, emulator::lanes_of(mask), emulator::bits_of(value), 0}, site);
  *same = answer.value == answer.members;
  return *same ? answer.members : 0;
}

#define EMULATOR_REDUCE(name, type, result)                                                                \
  inline type __reduce_##name##_sync(emulator::Mask mask, type value, EMULATOR_CALLER) {                   \
    return emulator::reduce(emulator::lanes_of(mask), value, site, [](type a, type b) { return result; }); \
  }
EMULATOR_REDUCE(add, int, a + b)
EMULATOR_REDUCE(add, unsigned, a + b)
EMULATOR_REDUCE(min, int, a < b ? a : b)
EMULATOR_REDUCE(min, unsigned, a < b ? a : b)
EMULATOR_REDUCE(max, int, a < b ? b : a)
EMULATOR_REDUCE(max, unsigned, a < b ? b : a)
EMULATOR_REDUCE(and, unsigned, (a & b))
EMULATOR_REDUCE(or, unsigned, a | b)
EMULATOR_REDUCE(xor, unsigned, a ^ b)
#undef EMULATOR_REDUCE
