// The bits of `signs.h` in memory. A thread has those of a few neighbouring elements of one group.
#pragma once

#include "signs.h"
#include "tensor.h"

namespace accelops {

// Of a thread's elements, counted from its first. Empty braces give no bit set.
struct SignBits {
  unsigned word;

  // Each is zero or not. nvcc would take three instructions to make a bit into a bool.
  DEVICE Signs<unsigned> operator[](int i) const { return {word & 1u << i, word & 1u << (kSignGroup + i)}; }

  DEVICE void add(int i, Signs<bool> signs) {
    if (signs.negative) word |= 1u << i;
    if (signs.clamped) word |= 1u << (kSignGroup + i);
  }
};

// A row of signs.
struct SignRow {
  unsigned short* groups;

  // The bits from this element to the end of its group.
  DEVICE SignBits load_if(Index element, bool inside) const {
    return {unsigned(read_only_if(inside, groups + (element >> 3))) >> (int(element) & (kSignGroup - 1))};
  }

  // Each lane has the N elements from `element` on, where N is a power of two up to a group, and a group's lanes are
  // aligned neighbours. Every lane of the warp must call this. A group is written if its first lane is `inside`.
  template <int N>
  DEVICE void store_if(Index element, SignBits bits, bool inside) const {
    const int place = int(element) & (kSignGroup - N);
    unsigned word = bits.word << place;
    if constexpr (N < 2) word |= shuffle_xor(word, 4);
    if constexpr (N < 4) word |= shuffle_xor(word, 2);
    if constexpr (N < 8) word |= shuffle_xor(word, 1);
    if (inside && place == 0) write_global(groups + (element >> 3), static_cast<unsigned short>(word));
  }
};

}  // namespace accelops
