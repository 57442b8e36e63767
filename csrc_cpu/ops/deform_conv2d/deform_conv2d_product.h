// The matrix product of a block, whose factors are in the cache.
#pragma once

#include "launch.h"
#include "registers.h"

namespace accelops::deform_conv2d {

// Its rows are padded to whole vectors, and their number to an even one. The padding may hold anything.
template <class T>
struct Matrix {
  T* data;
  Index pitch;

  T* row(Index i) const { return data + i * pitch; }
};

// A thread's own matrix, which starts as zeros.
template <class T>
struct Scratch {
  Scratch(Index rows, Index columns)
      : buffer(round_up(rows, 2) * pitch_for<T>(columns)), matrix{buffer, pitch_for<T>(columns)} {}

  Buffer<T> buffer;
  const Matrix<T> matrix;
};

// A left factor's elements are broadcast one by one, so it may lie either way.
template <class T>
struct Left {
  const T* data;
  Index row_stride, term_stride;
};

template <class T>
Left<T> as_it_is(Matrix<T> matrix) {
  return {matrix.data, matrix.pitch, 1};
}

template <class T>
Left<T> transposed(Matrix<T> matrix) {
  return {matrix.data, 1, matrix.pitch};
}

struct Sizes {
  Index rows, columns, terms;
};

enum class Result { kStored, kAdded };

// A tile's sums, one row of the right factor and two broadcasts fill the registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr Index kNearElements = 32 << 10;  // A smaller factor is taken to be in L2.

template <int Rows, int Vectors, class T>
ACCELOPS_NOINLINE void multiply_tile(Left<T> left, Matrix<T> right, Index terms, Matrix<T> product, Result result) {
  unroll<Rows * ceil_div(Vectors * sizeof(Vec<T>), kCacheLine)>(
      [&](int i) ACCELOPS_LAMBDA { __builtin_prefetch(product.row(i % Rows) + i / Rows * kLine<T>); });
  Vec<T> sums[Rows][Vectors] = {};
  const T* factors = left.data;
  const T* vectors = right.data;
#pragma GCC unroll 2
  for (Index term = 0; term < terms; ++term) {
    Vec<T> row[Vectors];
    unroll<Vectors>([&](int v) ACCELOPS_LAMBDA { row[v] = opaque(load(vectors + v * kLanes<T>)); });
    unroll<Rows>([&](int i) ACCELOPS_LAMBDA {
      const T factor = factors[i * left.row_stride];
      unroll<Vectors>([&](int v) ACCELOPS_LAMBDA { sums[i][v] += factor * row[v]; });
    });
    factors = opaque(factors + left.term_stride);
    vectors += right.pitch;
  }
  unroll<Rows>([&](int i) ACCELOPS_LAMBDA {
    T* const to = product.row(i);
    unroll<Vectors>([&](int v) ACCELOPS_LAMBDA {
      store(to + v * kLanes<T>, result == Result::kAdded ? sums[i][v] + load(to + v * kLanes<T>) : sums[i][v]);
    });
  });
}

// The right factor goes by panels of columns. Each stays in L1 while the left one streams past it, and meanwhile the
// next is prefetched. between() is called before each tile.
template <int Vectors = kTileVectors, class T, class F>
void multiply(Left<T> left, Matrix<T> right, Sizes sizes, Matrix<T> product, Result result, F between) {
  constexpr Index kPanel = Vectors * kLanes<T>;
  const Index terms_per_tile = ceil_div(sizes.terms, ceil_div(sizes.rows, kTileRows));
  for (; sizes.columns > kPanel - kLanes<T>; sizes.columns -= kPanel) {
    Index fetched = sizes.terms * right.pitch > kNearElements && sizes.columns > kPanel ? 0 : sizes.terms;
    for (Index row = 0; row < sizes.rows; row += kTileRows) {
      between();
      for (const Index end = std::min(fetched + terms_per_tile, sizes.terms); fetched < end; ++fetched) {
        for (Index i = kPanel; i < 2 * kPanel; i += kLine<T>) __builtin_prefetch(right.row(fetched) + i, 0, 2);
      }
      const Index rows = sizes.rows - row;
      const auto tile = rows > 4   ? multiply_tile<kTileRows, Vectors, T>
                        : rows > 2 ? multiply_tile<4, Vectors, T>
                                   : multiply_tile<2, Vectors, T>;
      const Left<T> some{left.data + row * left.row_stride, left.row_stride, left.term_stride};
      tile(some, right, sizes.terms, {product.row(row), product.pitch}, result);
    }
    right.data += kPanel;
    product.data += kPanel;
  }
  if constexpr (Vectors > 1) multiply<Vectors - 1>(left, right, sizes, product, result, between);
}

// How often `multiply` calls between().
template <class T>
Index count_tiles(Sizes sizes) {
  return ceil_div(sizes.rows, kTileRows) * ceil_div(sizes.columns, kTileVectors * kLanes<T>);
}

}  // namespace accelops::deform_conv2d
