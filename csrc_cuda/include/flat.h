// Copying any range of a tensor to or from shared memory, 16 bytes at a time. Its place there has the same alignment.
#pragma once

#include "block.h"

namespace accelops {

constexpr int kAlign = 8;  // elements, which are whole vectors in every dtype

template <class S, int Threads>
struct Flat {
  Index begin;
  int length;
  S* tile;

  // Room for a range of this length, wherever it begins.
  static constexpr Index capacity(Index length) { return round_up(length, kAlign) + kAlign; }

  DEVICE int head() const { return lesser(-int(begin & (kAlign - 1)) & (kAlign - 1), length); }
  DEVICE int tail() const { return length - ((length - head()) & (kAlign - 1)); }

  // The first threads each take one of the elements before and after the whole vectors.
  DEVICE int edge() const {
    const int thread = threadIdx.x;
    return thread < head() ? thread : tail() + thread - head();
  }

  // A vector of halves is two spans here. Every other four lanes take the second one first, so no two want one bank.
  static DEVICE int first_span() { return threadIdx.x & 4; }

  template <class Bits>
  static DEVICE Bits in_own_order(const Bits& bits) {
    return first_span() ? Bits{bits.words[2], bits.words[3], bits.words[0], bits.words[1]} : bits;
  }

  template <class V>
  static DEVICE void put(V, const typename V::Bits& bits, S* place) {
    if constexpr (V::kWidth == kSpan<S>) {
      store_tile(place, V::widen(bits));
    } else {
      const auto own = in_own_order(bits);
      store_tile(place + first_span(), Span<S>{own[0], own[1], own[2], own[3]});
      store_tile(place + 4 - first_span(), Span<S>{own[4], own[5], own[6], own[7]});
    }
  }

  template <class V>
  static DEVICE typename V::Bits take(V, const S* place) {
    if constexpr (V::kWidth == kSpan<S>) {
      return V::narrow(load_tile<V::kWidth>(place));
    } else {
      const Span<S> a = load_tile<4>(place + first_span()), b = load_tile<4>(place + 4 - first_span());
      return in_own_order(V::narrow({a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]}));
    }
  }

  DEVICE void read(const Scalars<S>& tensor) const {
    constexpr int kBatch = 8;
    const S loose = tensor.at_if(begin + edge(), edge() < length);
    tensor.typed([&](auto vectors) {
      constexpr int kWidth = decltype(vectors)::kWidth, kStep = Threads * kWidth;
#pragma unroll 1
      for (int at = head() + threadIdx.x * kWidth; at < tail(); at += kBatch * kStep) {
        const int count = unsigned(tail() - at + kStep - 1) / kStep;
        const auto bits = load_rows<kBatch>(vectors + (begin + at), kStep, 0, count);
        const int loaded = afresh(count);
        UNROLLED(i, kBatch) {
          if (i < loaded) put(vectors, bits[i], tile + at + i * kStep);
        }
      }
    });
    if (edge() < length) tile[edge()] = loose;
  }

  DEVICE void write(const Scalars<S>& tensor) const {
    tensor.typed([&](auto vectors) {
      constexpr int kWidth = decltype(vectors)::kWidth;
#pragma unroll 1
      for (int at = head() + threadIdx.x * kWidth; at < tail(); at += Threads * kWidth) {
        (vectors + (begin + at)).store_bits(take(vectors, tile + at));
      }
    });
    if (edge() < length) tensor.set(begin + edge(), tile[edge()]);
  }
};

}  // namespace accelops
