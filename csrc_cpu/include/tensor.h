// Tensors, and the one way in and out of them: copying a tile to or from a buffer of float or double. Dtypes and
// strides end here, so every kernel is compiled just twice.
#pragma once

#include "reader.h"
#include "simd.h"

namespace accelops {

// `rows` by `columns` elements of a tensor, starting `origin` elements into it.
struct Tile {
  Index origin, rows, row_stride, columns, column_stride;
};

// The same elements, with the rows and the columns exchanged.
inline Tile transposed(const Tile& tile) {
  return {tile.origin, tile.columns, tile.column_stride, tile.rows, tile.row_stride};
}

struct Tensor : TensorArgument {
  Tensor(const TensorArgument& argument) : TensorArgument(argument) {}

  template <class... I>
  Index at(I... indices) const {
    Index origin = 0, axis = 0;
    ((origin += indices * strides[axis++]), ...);
    return origin;
  }

  // Whether the elements are T, and aligned as such.
  template <class T>
  bool holds() const {
    return dtype == kDtype<T> && reinterpret_cast<uintptr_t>(data) % sizeof(T) == 0;
  }

  // These take only floating dtypes. The buffer's rows are `pitch` apart. Nothing outside the tile is touched.
  template <class T>
  void read(const Tile& tile, T* buffer, Index pitch) const;
  template <class T>
  void write(const Tile& tile, const T* buffer, Index pitch) const;

  void clear(const Tile& tile) const;  // of adjacent columns

  void* address(Index element) const { return static_cast<char*>(data) + element * element_bytes(); }
};

}  // namespace accelops
