// Tiles of NCHW maps, for kernels in which a thread owns a span of neighbouring pixels.
//
// Pixels that are a dilation apart form a lattice, on which that dilation is one. So each of a map's lattices, its
// phases, is tiled as a map of its own, and the kernels know no dilation.
#pragma once

#include "point.h"

namespace accelops::depthwise_conv2d {

// The planes of one tensor, and how a kernel walks them.
template <class S>
struct Lattice {
  Scalars<S> tensor;
  int height, width;
  Point step;
  bool aligned;  // every span that the kernel touches is one aligned access

  // `left` is the column of any one span.
  Lattice(Scalars<S> tensor, Index height, Index width, Point step, Index left = 0)
      : tensor(tensor),
        height(int(height)),
        width(int(width)),
        step(step),
        aligned(step.x == 1 && width % kSpan<S> == 0 && left % kSpan<S> == 0) {}

  ANYWHERE Index area() const { return Index(height) * width; }
  DEVICE Index at(Index plane, Point pixel) const { return plane * area() + Index(pixel.y) * width + pixel.x; }
  DEVICE Point moved(Point pixel, int rows, int columns) const {
    return {pixel.y + rows * step.y, pixel.x + columns * step.x};
  }

  // Calls body(vectors) with the widest access that the spans allow.
  template <class Body>
  DEVICE void accessed(Body body) const {
    if (aligned) return tensor.template typed<kSpan<S>>(body);
    tensor.template typed<1>(body);
  }

  // Stores a span in each of N rows, as far as they lie inside the map.
  template <int N>
  DEVICE void write(Index plane, Point pixel, const Array<Span<S>, N>& spans) const {
    const int rows = rows_from(pixel.y);
    accessed([&](auto vectors) {
      using V = decltype(vectors);
      constexpr int kWidth = V::kWidth;
      UNROLLED(part, kSpan<S> / kWidth) {
        const Point start = moved(pixel, 0, part * kWidth);
        if (start.x >= width) continue;
        V cursor = vectors + at(plane, start);
        UNROLLED(n, N) {
          typename V::Values values;
          UNROLLED(i, kWidth) values[i] = spans[n][part * kWidth + i];
          if (n < rows) cursor.store(values);
          cursor = cursor + Index(width) * step.y;
        }
      }
    });
  }

  // Of the lattice, up to the edge of the map.
  DEVICE int rows_from(int y) const { return (height - y + step.y - 1) / step.y; }
  DEVICE int columns_from(int x) const { return (width - x + step.x - 1) / step.x; }
};

// Planes of a lattice in shared memory, one after another.
template <class S>
struct Tile {
  int planes, pitch;
  SmallCount rows, accesses;  // in a row

  Tile(const Lattice<S>& source, int planes, int rows, int pitch)
      : planes(planes), pitch(pitch), rows(rows), accesses(source.aligned ? pitch / kSpan<S> : pitch) {}

  ANYWHERE int area() const { return rows * pitch; }
  ANYWHERE int size() const { return planes * area(); }

  // Fills the tile from `count` planes that are `spacing` apart, and with zeros elsewhere.
  DEVICE void stage(S* tile, const Lattice<S>& source, Index plane, Index spacing, Index count, Point corner) const {
    source.accessed([&](auto vectors) {
      fill_tile(vectors, tile, planes * rows * accesses, [&](int own) {
        const int column = accesses.peel(own) * decltype(vectors)::kWidth;
        const Point pixel = source.moved(corner, rows.peel(own), column);
        const bool inside = within(pixel.y, source.height) && within(pixel.x, source.width) && own < count;
        return Origin{source.at(plane + own * spacing, pixel), inside};
      });
    });
  }
};

// All tiles of all phases of a map.
struct Tiling {
  Point step, size;
  Count phases_y, phases_x, tiles_y, tiles_x;

  template <class S>
  Tiling(const Lattice<S>& map, int rows, int columns)
      : step(map.step),
        size{rows, columns},
        phases_y(lesser(step.y, map.height)),
        phases_x(lesser(step.x, map.width)),
        tiles_y(ceil_div(map.height, Index(rows) * step.y)),
        tiles_x(ceil_div(map.width, Index(columns) * step.x)) {}

  Index count() const { return phases_y * phases_x * tiles_y * tiles_x; }

  // Takes a tile off a flat index, and gives its first pixel. Phases come first, since they share cache lines.
  DEVICE Point peel(Index& task) const {
    Point corner;
    corner.x = int(phases_x.peel(task));
    corner.x += int(tiles_x.peel(task)) * size.x * step.x;
    corner.y = int(phases_y.peel(task));
    corner.y += int(tiles_y.peel(task)) * size.y * step.y;
    return corner;
  }
};

}  // namespace accelops::depthwise_conv2d
