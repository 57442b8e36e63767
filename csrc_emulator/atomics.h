// The atomic functions of compute capability 9.0, for the types that nvcc has them for. Each returns the old value.
//
// Those for 16-bit floats come with their types. Every scope is as wide as the system here.
#pragma once

#include "device_math.h"
#include "emulator.h"
#include "vector_types.h"

namespace emulator {

// A GPU adds each element of a vector atomically, but not the whole.
template <class Vector>
Vector add_each_atomically(Vector* address, Vector value) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(Vector)) fail("misaligned address in the atomicAdd of a vector");
  float* const sums = reinterpret_cast<float*>(address);
  float* const elements = reinterpret_cast<float*>(&value);
  begin_atomic(address, sizeof(Vector), true);
  for (size_t i = 0; i < sizeof(Vector) / sizeof(float); ++i) {
    auto add = [term = elements[i]](float old) { return old + term; };
    elements[i] = update_atomically(sums + i, add);
  }
  return value;
}

}  // namespace emulator

#define EMULATOR_IN_EACH_SCOPE(T, name, parameters, result)            \
  EMULATOR_UNLESS_DEFINED T name parameters { return result; }         \
  EMULATOR_UNLESS_DEFINED T name##_block parameters { return result; } \
  EMULATOR_UNLESS_DEFINED T name##_system parameters { return result; }
#define EMULATOR_ATOMIC(T, name, update)                  \
  EMULATOR_IN_EACH_SCOPE(T, name, (T * address, T value), \
                         emulator::atomically(address, [=]([[maybe_unused]] T old) -> T { return update; }))
#define EMULATOR_ATOMIC_SUM(T)                                 \
  EMULATOR_IN_EACH_SCOPE(T, atomicAdd, (T * address, T value), \
                         emulator::add_atomically(address, [=](T old) { return old + value; }))
// A loop of these often sums floats, whose last bits then depend on the order.
#define EMULATOR_ATOMIC_SWAP(T)                                            \
  EMULATOR_IN_EACH_SCOPE(T, atomicCAS, (T * address, T expected, T value), \
                         emulator::add_atomically(address, [=](T old) { return old == expected ? value : old; }))
#define EMULATOR_ATOMIC_LOGIC(T)                 \
  EMULATOR_ATOMIC(T, atomicMin, min(old, value)) \
  EMULATOR_ATOMIC(T, atomicMax, max(old, value)) \
  EMULATOR_ATOMIC(T, atomicAnd, (old & value))   \
  EMULATOR_ATOMIC(T, atomicOr, old | value)      \
  EMULATOR_ATOMIC(T, atomicXor, old ^ value)

EMULATOR_ATOMIC(int, atomicAdd, unsigned(old) + value)
EMULATOR_ATOMIC(unsigned, atomicAdd, old + value)
EMULATOR_ATOMIC(unsigned long long, atomicAdd, old + value)
EMULATOR_ATOMIC_SUM(float)
EMULATOR_ATOMIC_SUM(double)
EMULATOR_IN_EACH_SCOPE(float2, atomicAdd, (float2 * address, float2 value),
                       emulator::add_each_atomically(address, value))
EMULATOR_IN_EACH_SCOPE(float4, atomicAdd, (float4 * address, float4 value),
                       emulator::add_each_atomically(address, value))

EMULATOR_ATOMIC(int, atomicSub, unsigned(old) - value)
EMULATOR_ATOMIC(unsigned, atomicSub, old - value)
EMULATOR_ATOMIC(unsigned, atomicInc, old >= value ? 0 : old + 1)
EMULATOR_ATOMIC(unsigned, atomicDec, old == 0 || old > value ? value : old - 1)

EMULATOR_ATOMIC(int, atomicExch, value)
EMULATOR_ATOMIC(unsigned, atomicExch, value)
EMULATOR_ATOMIC(unsigned long long, atomicExch, value)
EMULATOR_ATOMIC(float, atomicExch, value)

EMULATOR_ATOMIC_SWAP(int)
EMULATOR_ATOMIC_SWAP(unsigned)
EMULATOR_ATOMIC_SWAP(unsigned long long)
EMULATOR_ATOMIC_SWAP(unsigned short)

EMULATOR_ATOMIC_LOGIC(int)
EMULATOR_ATOMIC_LOGIC(unsigned)
EMULATOR_ATOMIC_LOGIC(long long)
EMULATOR_ATOMIC_LOGIC(unsigned long long)

#undef EMULATOR_ATOMIC_LOGIC
#undef EMULATOR_ATOMIC_SWAP
#undef EMULATOR_ATOMIC_SUM
#undef EMULATOR_ATOMIC
#undef EMULATOR_IN_EACH_SCOPE
