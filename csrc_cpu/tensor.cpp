#include "tensor.h"

#include "formats.h"

namespace accelops {
namespace {

// Rows that follow one another on both sides are one long row.
ACCELOPS_INLINE Tile merged(Tile tile, Index pitch) {
  if (pitch != tile.columns || tile.row_stride != tile.columns * tile.column_stride) return tile;
  return {tile.origin, 1, 0, tile.rows * tile.columns, tile.column_stride};
}

// A tile may have a few rows whose elements alternate with no gap, as the channels of an RGB image do. This many of its
// columns can then be moved in squares, with a whole vector for each column that still ends inside the tile.
template <class T>
Index packed_columns(const Tile& tile) {
  if (tile.row_stride != 1 || tile.column_stride != tile.rows || tile.rows >= kLanes<T>) return 0;
  return std::max<Index>(tile.columns + 1 - ceil_div(kLanes<T>, tile.rows), 0) / kLanes<T> * kLanes<T>;
}

template <class Format, class T>
void read_as(const void* source, const Tile tile, T* buffer, Index pitch) {
  using Stored = typename Format::Stored;
  constexpr int kN = kLanes<T>;
  const auto at = [&](Index row, Index column) {
    return static_cast<const char*>(source) +
           (row * tile.row_stride + column * tile.column_stride) * Index{sizeof(Stored)};
  };
  const auto vector = [](const char* first) { return Format::widen(load_as<Vec<Stored, kN>>(first)); };

  if (tile.column_stride == 1 && tile.columns >= kN) {
    for (Index row = 0; row < tile.rows; ++row) {
      T* const to = buffer + row * pitch;
      const char* const from = at(row, 0);
      // A misaligned store costs more than a misaligned load.
      const Index skip = std::min<Index>(-reinterpret_cast<uintptr_t>(to) / sizeof(T) % kN, tile.columns - kN);
      if (skip) store(to, vector(from));
      cover<kN>(tile.columns - skip,
                [&](Index i) { store(to + skip + i, vector(from + (skip + i) * sizeof(Stored))); });
    }
  } else if (tile.row_stride == 1 && tile.rows >= kN && tile.columns >= kN) {
    cover<kN>(tile.columns, [&](Index column) {
      cover<kN>(tile.rows, [&](Index row) {
        Vec<T> square[kN];
        unroll<kN>([&](int i) ACCELOPS_LAMBDA { square[i] = vector(at(row, column + i)); });
        transpose<T>(square);
        unroll<kN>([&](int i) ACCELOPS_LAMBDA { store(buffer + (row + i) * pitch + column, square[i]); });
      });
    });
  } else {
    const Index done = packed_columns<T>(tile);
    for (Index column = 0; column < done; column += kN) {
      Vec<T> square[kN];
      unroll<kN>([&](int i) ACCELOPS_LAMBDA { square[i] = vector(at(0, column + i)); });
      transpose<T>(square);
      unroll<kN>([&](int i) ACCELOPS_LAMBDA {
        if (i < tile.rows) store(buffer + i * pitch + column, square[i]);
      });
    }
    for (Index row = 0; row < tile.rows; ++row) {
      for (Index i = done; i < tile.columns; ++i) {
        buffer[row * pitch + i] = Format::widen(Vec<Stored, kN>{load_as<Stored>(at(row, i))})[0];
      }
    }
  }
}

template <class Format, class T>
void write_as(void* destination, const Tile tile, const T* buffer, Index pitch) {
  using Stored = typename Format::Stored;
  constexpr int kN = kLanes<T>;
  const auto at = [&](Index row, Index column) {
    return static_cast<Stored*>(destination) + row * tile.row_stride + column * tile.column_stride;
  };
  // Where the tile has fewer rows than a vector, each store spills into the next columns, which are written later.
  const auto write_square = [&](Index row, Index column) ACCELOPS_LAMBDA {
    Vec<T> square[kN];
    unroll<kN>([&](int i)
                   ACCELOPS_LAMBDA { square[i] = load(buffer + std::min(row + i, tile.rows - 1) * pitch + column); });
    transpose<T>(square);
    unroll<kN>([&](int i) ACCELOPS_LAMBDA { store(at(row, column + i), Format::narrow(square[i])); });
  };

  if (tile.column_stride == 1 && tile.columns >= kN) {
    for (Index row = 0; row < tile.rows; ++row) {
      Stored* const to = at(row, 0);
      cover<kN>(tile.columns, [&](Index i) { store(to + i, Format::narrow(load(buffer + row * pitch + i))); });
    }
  } else if (tile.row_stride == 1 && tile.rows >= kN && tile.columns >= kN) {
    for (Index column = 0; column < tile.columns; column += kN) {
      for (Index row = 0; row < tile.rows; row += kN) {
        write_square(std::min(row, tile.rows - kN), std::min(column, tile.columns - kN));
      }
    }
  } else {
    const Index done = packed_columns<T>(tile);
    for (Index column = 0; column < done; column += kN) write_square(0, column);
    for (Index row = 0; row < tile.rows; ++row) {
      for (Index i = done; i < tile.columns; ++i) *at(row, i) = Format::narrow(Vec<T>{buffer[row * pitch + i]})[0];
    }
  }
}

}  // namespace

template <class T>
void Tensor::read(const Tile& tile, T* buffer, Index pitch) const {
  with_format<T>(
      dtype, [&](auto format) { read_as<decltype(format)>(address(tile.origin), merged(tile, pitch), buffer, pitch); });
}

template <class T>
void Tensor::write(const Tile& tile, const T* buffer, Index pitch) const {
  with_format<T>(dtype, [&](auto format) {
    write_as<decltype(format)>(address(tile.origin), merged(tile, pitch), buffer, pitch);
  });
}

template void Tensor::read(const Tile&, float*, Index) const;
template void Tensor::read(const Tile&, double*, Index) const;
template void Tensor::write(const Tile&, const float*, Index) const;
template void Tensor::write(const Tile&, const double*, Index) const;

void Tensor::clear(const Tile& whole) const {
  const Tile tile = merged(whole, whole.columns);
  for (Index row = 0; row < tile.rows; ++row) {
    std::memset(address(tile.origin + row * tile.row_stride), 0, tile.columns * element_bytes());
  }
}

}  // namespace accelops
