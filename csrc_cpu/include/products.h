// A small matrix product whose elements are vectors, multiplied lane by lane:
//
//   sums[i][j] (+)= sum over k of left[i][k] * right[j][k]
//
// Up to twelve sums stay in registers, which with their operands fills AVX2's sixteen. A 3 by 3 block loads 6 vectors
// for 9 multiply-adds, so the loads keep up even when `right` is unaligned.
#pragma once

#include "simd.h"

namespace accelops {

constexpr int kProductRows = 3;

template <class T>
struct Product {
  T* sums[kProductRows];
  const T* left[kProductRows];
  const T* right;
  Index sums_j, left_k, right_j, right_k;  // strides
};

// The size of the next block, at most `most`, that leaves no thin one at the end: 9 is 3 + 3 + 3, not 4 + 4 + 1.
constexpr Index next_block(Index remaining, Index most) {
  if (remaining <= most) return remaining;
  return remaining % most == 0 || remaining > (most - 1) * (most - 1) ? most : most - 1;
}

template <int Rows, int Columns, class T>
ACCELOPS_INLINE void multiply_block(const Product<T>& product, Index x, Index j0, Index k0, Index depth, bool add) {
  Vec<T> sums[Rows][Columns];
  const Index sums_j = product.sums_j, left_k = product.left_k, right_j = product.right_j, right_k = product.right_k;
  const auto each_sum = [&](auto body) ACCELOPS_LAMBDA {
    unroll<Rows>([&](int i) ACCELOPS_LAMBDA {
      T* row = product.sums[i] + x + j0 * sums_j;
      unroll<Columns>([&](int j) ACCELOPS_LAMBDA { body(sums[i][j], row + j * sums_j); });
    });
  };
  if (add) {
    each_sum([](Vec<T>& sum, T* place) ACCELOPS_LAMBDA { sum = load(place); });
  } else {
    each_sum([](Vec<T>& sum, T*) ACCELOPS_LAMBDA { sum = Vec<T>{}; });
  }
  const T* right = product.right + x + j0 * right_j + k0 * right_k;
  Index at = x + k0 * left_k;
  do {
    Vec<T> left[Rows];
    unroll<Rows>([&](int i) ACCELOPS_LAMBDA { left[i] = opaque(load(product.left[i] + at)); });
    unroll<Columns>([&](int j) ACCELOPS_LAMBDA {
      const Vec<T> factor = opaque(load(right + j * right_j));
      unroll<Rows>([&](int i) ACCELOPS_LAMBDA { sums[i][j] += left[i] * factor; });
    });
    at += left_k;
    right += right_k;
  } while (--depth);
  each_sum([](Vec<T>& sum, T* place) ACCELOPS_LAMBDA { store(place, sum); });
}

template <int Rows, class T>
ACCELOPS_NOINLINE void multiply_rows(const Product<T>& product, Index x, Range js, Range ks, bool add) {
  constexpr int kColumns = Rows == 3 ? 4 : 6;
  for (Index j = js.begin; j < js.end;) {
    const Index columns = next_block(js.end - j, kColumns);
    unroll<kColumns>([&](auto n) ACCELOPS_LAMBDA {
      if (columns == kColumns - n) multiply_block<Rows, kColumns - n>(product, x, j, ks.begin, ks.end - ks.begin, add);
    });
    j += columns;
  }
}

// The product for the vectors at `x`, over the columns `js` and the terms `ks`, of which there is at least one.
template <class T>
ACCELOPS_INLINE void multiply(const Product<T>& product, Index rows, Index x, Range js, Range ks, bool add) {
  unroll<kProductRows>([&](auto n) ACCELOPS_LAMBDA {
    if (rows == n + 1) multiply_rows<n + 1>(product, x, js, ks, add);
  });
}

}  // namespace accelops
