// CUDA's vectors, from char1 to double4, with their sizes and alignments.
#pragma once

#include "emulator.h"

// Vectors of two and four are aligned to their size, up to 16 bytes.
#define EMULATOR_VECTORS_BUT_THREE(name, T)                                     \
  struct name##1 { T x; };                                                      \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##1 make_##name##1(T x) { return {x}; }                            \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

#define EMULATOR_VECTORS(name, T)     \
  EMULATOR_VECTORS_BUT_THREE(name, T) \
  struct name##3 { T x, y, z; };      \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }

EMULATOR_VECTORS(char, signed char)
EMULATOR_VECTORS(uchar, unsigned char)
EMULATOR_VECTORS(short, short)
EMULATOR_VECTORS(ushort, unsigned short)
EMULATOR_VECTORS(int, int)
EMULATOR_VECTORS(long, long)
EMULATOR_VECTORS(ulong, unsigned long)
EMULATOR_VECTORS(longlong, long long)
EMULATOR_VECTORS(ulonglong, unsigned long long)
EMULATOR_VECTORS(float, float)
EMULATOR_VECTORS(double, double)

// uint3 is the type of threadIdx, so `emulator.h` has it.
EMULATOR_VECTORS_BUT_THREE(uint, unsigned)
inline uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }

#undef EMULATOR_VECTORS
#undef EMULATOR_VECTORS_BUT_THREE
