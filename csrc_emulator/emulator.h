// What the emulator's headers need of its runtime.
#pragma once

#include <cstddef>
#include <cstdint>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Launch {
  void (*thread)(void (*kernel)(), void* argument);
  void (*kernel)();
  void* argument;
  dim3 grid, block;
  size_t shared_bytes;
};

struct Record {
  const char* name;
  int64_t launches;
};

Record& enrol(const char* name);
void use_stream(void* stream);

// Runs the grid, and returns the first fault, or null.
const char* launch(const Launch& launch, Record& record);

// For a running thread:
void barrier(const char* file, int line);
uint64_t shuffle(uint64_t bits, unsigned lane, unsigned width, unsigned flipped);  // that lane of its own `width`
[[noreturn]] void fail(const char* fault);
void fail_if_in_memory(const void* misaligned, size_t bytes);  // a thread's own variables stand for registers

// The nearest 16-bit float with this many fraction bits.
unsigned short round_to(float value, int fraction_bits);

struct Half {
  unsigned short bits;
  Half() = default;
  explicit Half(float value) : bits(round_to(value, 10)) {}
  explicit operator float() const;
};

}  // namespace emulator
