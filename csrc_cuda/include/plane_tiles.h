// Cutting planes into tiles for the tuned FIR kernels, and moving their pixels and taps to and from memory.
#pragma once

#include "polyphase.h"

namespace accelops {

// A pitch of an odd number of spans, with which lanes that read a span of neighbouring rows meet in no bank.
constexpr int odd_pitch(int width) { return int(ceil_div(width, kSpan<float>) | 1) * kSpan<float>; }

// At least N floats of a tile, from a multiple of `Step`: an even number.
template <int N, int Step = kSpan<float>>
DEVICE auto load_line(const float* tile) {
  if constexpr (Step % kSpan<float> == 0) {
    return load_tile<round_up(N, kSpan<float>)>(tile);
  } else {
    Array<float, round_up(N, 2)> line;
    UNROLLED(pair, (N + 1) / 2) {
      const auto bits = Vectors<float, 2>::split(reinterpret_cast<const uint2*>(tile)[pair]);
      UNROLLED(i, 2) line[2 * pair + i] = bits[i];
    }
    return line;
  }
}

// Each block has its own copy of the taps, so that calls on several streams share nothing.
DEVICE void stage_taps(const Filter<float>& filter, float gain, float* tile) {
#pragma unroll 1
  for (int i = threadIdx.x; i < filter.count; i += blockDim.x) tile[i] = filter[i] * gain;
}

template <int Height, int Width>
DEVICE Patch<Height, Width> load_taps(const float* tile, int pitch = Width) {
  Patch<Height, Width> taps;
  UNROLLED(i, Height) taps[i] = load_tile<Width>(tile + i * pitch);
  return taps;
}

// Calls body(run, column) for this thread's share of a tile that is cut into runs of rows. Neighbouring lanes have
// neighbouring columns.
template <class Body>
DEVICE void each_run(unsigned runs, unsigned columns, Body body) {
#pragma unroll 1
  for (unsigned item = threadIdx.x; item < runs * columns; item += blockDim.x) body(item / columns, item % columns);
}

// Bit i says whether `first + i` lies in 0..size, for each i below N.
template <int N>
DEVICE unsigned bits_within(int first, int size) {
  static_assert(N < 32);
  const auto below = [](int count) { return (1u << lesser(greater(count, 0), N)) - 1; };
  return below(size - first) & ~below(-first);
}

// So many rows further down. With a pitch in bytes, this is one instruction.
template <class T>
DEVICE T* below(T* element, unsigned rows, unsigned pitch) {
  return (T*)((const char*)element + uint64_t(rows) * (pitch * unsigned(sizeof(T))));
}

// N elements of a plane from `top` down. The nearest element stands in for one outside, so that no load has a
// condition, and all are under way at once.
template <int N, class T>
DEVICE Array<T, N> load_nearest(const T* plane, Point size, Point top) {
  const T* const column = plane + lesser(greater(top.x, 0), size.x - 1);
  Array<T, N> elements;
  UNROLLED(i, N) elements[i] = read_only(below(column, greater(lesser(top.y + i, size.y - 1), 0), size.x));
  return elements;
}

// N pixels of a plane from `top` down, each plus the bias, with zeros for those outside.
template <int N>
DEVICE Patch<N, 1> load_column(Scalars<float> tensor, Index plane, Point size, Point top, float bias) {
  Patch<N, 1> column;
  tensor.typed<1>([&](auto pixels) {
    using V = decltype(pixels);
    const auto* first = reinterpret_cast<const typename V::Word*>(pixels.data) + plane * (Index(size.y) * size.x);
    const auto words = load_nearest<N>(first, size, top);
    UNROLLED(i, N) column[i][0] = V::split(words[i])[0] + bias;
  });
  if (!within(top.x, size.x) || top.y < 0 || top.y + N > size.y) {
    const unsigned inside = within(top.x, size.x) ? bits_within<N>(top.y, size.y) : 0;
    UNROLLED(i, N) column[i][0] = inside & 1u << i ? column[i][0] : 0;
  }
  return column;
}

// Copies a window of a plane to a tile, an element at a time.
template <int Pitch>
DEVICE void stage_columns(Scalars<float> tensor, Index plane, Point size, Point corner, Point window, float bias,
                          float* tile) {
  constexpr int kRun = 12;  // loads that a thread has under way
  each_run(unsigned(window.y + kRun - 1) / kRun, window.x, [&](int run, int x) {
    const auto column = load_column<kRun>(tensor, plane, size, {corner.y + run * kRun, corner.x + x}, bias);
    UNROLLED(i, kRun) {
      if (run * kRun + i < window.y) tile[(run * kRun + i) * Pitch + x] = column[i][0];
    }
  });
}

// Stores the rows before `end`, each with one aligned access.
template <int Height, int Width>
DEVICE void store_rows(Scalars<float> tensor, Index corner, int pitch, const Patch<Height, Width>& patch, int end,
                       bool skips_first = false) {
  tensor.typed<Width>([&](auto pixels) {
    using V = decltype(pixels);
    const auto store = [&](int i) { V{below(pixels.data + corner, i, pitch)}.store(patch[i]); };
    if (end >= Height && !skips_first) {
      UNROLLED(i, Height) store(i);
    } else {
      const int last = afresh(end);
      UNROLLED(i, Height) {
        if (i < last && (i > 0 || !skips_first)) store(i);
      }
    }
  });
}

// Stores so many rows and columns of a patch that is one or two pixels wide, with any alignment.
template <int Height, int Width>
DEVICE void store_narrow(Scalars<float> tensor, Index corner, int pitch, const Patch<Height, Width>& patch,
                         Point size) {
  if (pitch % Width == 0) {
    store_rows(tensor, corner, pitch, patch, size.y);
  } else {
#pragma unroll 1
    for (int x = 0; x < lesser(size.x, Width); ++x) {
      Patch<Height, 1> column;
      UNROLLED(i, Height) column[i][0] = x ? patch[i][Width - 1] : patch[i][0];
      store_rows(tensor, corner + x, pitch, column, size.y);
    }
  }
}

struct Tile {
  int plane;
  Point corner, size;
};

// Planes, cut into tiles of one size. The last tile of a row may be `spare` pixels wider, rather than leave a sliver.
class Tiling {
 public:
  Tiling(Point map, Point tile, int spare)
      : map_(map), tile_(tile), along_(ceil_div(map.y, tile.y)), across_(greater(ceil_div(map.x - spare, tile.x), 1)) {}

  ANYWHERE Index of_a_plane() const { return Index(along_) * across_; }
  bool can_count(Index planes) const { return planes * of_a_plane() < kMostSide; }
  int widest() const { return greater(map_.x - (across_ - 1) * tile_.x, lesser(map_.x, tile_.x)); }

  DEVICE Tile operator[](Index task) const {
    int plane = int(task);
    const int column = across_.peel(plane);
    const int row = along_.peel(plane);
    const Point corner{row * tile_.y, column * tile_.x};
    return {plane, corner, {lesser(map_.y - corner.y, tile_.y), column + 1 < across_ ? tile_.x : map_.x - corner.x}};
  }

 private:
  Point map_, tile_;
  SmallCount along_, across_;
};

}  // namespace accelops
