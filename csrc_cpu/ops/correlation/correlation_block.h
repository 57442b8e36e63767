// The inner loops of `correlation_sweep.h`. A block is the volume of one vector of pixels, for a few fixed rows and a
// few displacements along the row. It stays in registers while the channels go by.
#pragma once

#include "inside.h"
#include "line_list.h"
#include "pairs.h"

namespace accelops::correlation {

// A block and its operands fill the registers: 27 and 4 of AVX-512's, or 12 and 4 of AVX2's. Each load of the
// displaced row straddles two cache lines, and so must serve three multiply-adds.
constexpr int kBlockRows = 3;
template <class T>
constexpr int kBlockWidth = ACCELOPS_VECTOR_BYTES == 64 && sizeof(T) == 4 ? 9 : 4;

// Where a strip's operands start, and their strides.
template <class T>
struct Operands {
  T* fixed[kBlockRows];
  T* volume[kBlockRows];
  const T* displaced;
  Index fixed_c, displaced_c, displaced_q, volume_q;
};

enum class Form {
  kCorrelate,       // volume[row][q] (+)= the sum over c of fixed[row][c] * displaced[c][q]
  kCorrelatePairs,  // the same, where each c is a pair of channels
  kAccumulate,      // fixed[row][c] += the sum over q of volume[row][q] * displaced[c][q]
};

template <Form kForm, int Rows, int Width, class T>
ACCELOPS_NOINLINE void multiply_block(const Operands<T>& operands, Index x, Index q, Range channels,
                                      const Inside<T>* inside, LineList::Share ahead) {
  constexpr bool kAccumulates = kForm == Form::kAccumulate;
  Vec<T> block[Rows][Width] = {};
  const auto each_vector = [&](auto body) ACCELOPS_LAMBDA {
    const Index volume_q = operands.volume_q;
    Index at = x + q * volume_q;
    T* rows[Rows];
    unroll<Rows>([&](int i) ACCELOPS_LAMBDA { rows[i] = operands.volume[i]; });
    unroll<Width>([&](int j) ACCELOPS_LAMBDA {
      const Inside<T> lanes = inside[q + j];
      unroll<Rows>([&](int i) ACCELOPS_LAMBDA { body(block[i][j], rows[i] + at, lanes); });
      at = opaque(at + volume_q);
    });
  };
  if (kAccumulates || channels.begin) {
    each_vector([](Vec<T>& vector, T* place, const Inside<T>& lanes) ACCELOPS_LAMBDA { vector = lanes.read(place); });
  }

  const Index fixed_c = operands.fixed_c, displaced_c = operands.displaced_c, step = operands.displaced_q;
  const T* displaced = operands.displaced + x + q * step + channels.begin * displaced_c;
  T* fixed[Rows];
  unroll<Rows>([&](int i) ACCELOPS_LAMBDA { fixed[i] = operands.fixed[i] + x + channels.begin * fixed_c; });
  const T* end = fixed[0] + channels.size() * fixed_c;
  do {
    ahead.step();
    Vec<T> own[Rows];
    unroll<Rows>([&](int i) ACCELOPS_LAMBDA { own[i] = opaque(load(fixed[i])); });
    const T* shifted = displaced;
    unroll<Width>([&](int j) ACCELOPS_LAMBDA {
      const Vec<T> factor = opaque(load(shifted));
      if (j + 1 < Width) shifted = opaque(shifted + step);
      unroll<Rows>([&](int i) ACCELOPS_LAMBDA {
        if constexpr (kAccumulates) {
          own[i] += block[i][j] * factor;
        } else {
          block[i][j] = multiply_add<kForm == Form::kCorrelatePairs>(block[i][j], own[i], factor);
        }
      });
    });
    unroll<Rows>([&](int i) ACCELOPS_LAMBDA {
      if constexpr (kAccumulates) store(fixed[i], own[i]);
      fixed[i] = opaque(fixed[i] + fixed_c);
    });
    displaced = opaque(displaced + displaced_c);
  } while (fixed[0] != end);

  if constexpr (!kAccumulates) {
    each_vector([](Vec<T>& vector, T* place, const Inside<T>& lanes) ACCELOPS_LAMBDA { lanes.write(place, vector); });
  }
  ahead.finish();  // Before the stores, this loop would make GCC keep a block of pairs in memory.
}

// The size of the next block, at most `most`, that leaves no thin one at the end: 21 is 7 + 7 + 7, not 9 + 9 + 3.
// Patches are nearly always odd, so there is no kernel for the wide even sizes.
constexpr Index next_block(Index remaining, Index most) {
  const Index size = remaining <= most ? remaining : remaining > most * most ? most : even_size(remaining, most);
  return size > 4 && size % 2 == 0 ? size - 1 : size;
}

constexpr Index count_blocks(Index whole, Index most) {
  Index count = 0;
  for (; whole > 0; whole -= next_block(whole, most)) ++count;
  return count;
}

// All the blocks of the vector at `x`. There is at least one channel.
template <Form kForm, class T>
ACCELOPS_INLINE void multiply(const Operands<T>& operands, Index rows, Index x, Range qs, Range channels,
                              const Inside<T>* inside, LineList& ahead) {
  for (Index q = qs.begin; q < qs.end;) {
    const Index width = next_block(qs.end - q, kBlockWidth<T>);
    unroll<kBlockWidth<T>>([&](auto j) ACCELOPS_LAMBDA {
      constexpr int kWidth = kBlockWidth<T> - j;
      if constexpr (next_block(kWidth, kWidth) == kWidth) {
        if (width != kWidth) return;
        unroll<kBlockRows>([&](auto i) ACCELOPS_LAMBDA {
          if (rows == i + 1) multiply_block<kForm, i + 1, kWidth>(operands, x, q, channels, inside, ahead.take());
        });
      }
    });
    q += width;
  }
}

}  // namespace accelops::correlation
