// The sums of a convolution at stride 1, for a patch that stays in one thread's registers while lines pass through.
#pragma once

#include "block.h"

namespace accelops::depthwise_conv2d {

// A patch of Rows by Columns pixels with Width channels each, which takes up to Taps columns of a filter at a time.
template <class S, int Width, int Rows, int Columns, int Taps>
struct Stencil {
  static constexpr int kWidth = Width, kRows = Rows, kColumns = Columns, kTaps = Taps;
  static constexpr int kLine = Columns + Taps - 1;

  template <int N>
  using Line = Array<Array<S, Width>, N>;

  Array<Line<Columns>, Rows> sums;

  // sums[r][x] += filter[i][j] * image[r + i][x + j], for a filter of `height` by `width`. Each `next()` of the two
  // gives their next row. The loop is unrolled so that a new line of the image takes the registers of the oldest.
  template <class Image, class Filter>
  DEVICE void add(Image image, Filter&& filter, int height, int width) {
    Line<kLine> lines[Rows];
    UNROLLED(r, Rows - 1) lines[r] = image.next();
#pragma unroll 1
    for (int first = 0; first < height; first += Rows) {
      UNROLLED(turn, Rows) {
        if (first + turn >= height) continue;  // older compilers for AMD unroll no loop that is left early
        lines[(turn + Rows - 1) % Rows] = image.next();
        const Line<Taps> taps = filter.next();
        UNROLLED(j, Taps) {
          if (j >= width) continue;  // taps of zero would still spread a NaN
          UNROLLED(r, Rows)
            UNROLLED(x, Columns)
              UNROLLED(c, Width) add_product(sums[r][x][c], taps[j][c], lines[(turn + r) % Rows][x + j][c]);
        }
      }
    }
  }

  // The rows of a filter through which the patch meets any of the image's rows that lie `inside` the map.
  static DEVICE Interval rows_that_meet(Interval inside, int height) {
    return {greater(inside.begin - Rows + 1, 0), lesser(inside.end, height)};
  }
};

// Lines of N pixels in shared memory, each of which starts a span and is read in whole spans.
template <class S, int Width, int N>
struct TileLines {
  static constexpr int kLength = round_up(N * Width, kSpan<S>);
  const S* cursor;
  int pitch;

  DEVICE Array<Array<S, Width>, N> next() {
    const auto values = load_tile<kLength>(cursor);
    cursor += pitch;
    Array<Array<S, Width>, N> line;
    UNROLLED(x, N)
      UNROLLED(c, Width) line[x][c] = values[x * Width + c];
    return line;
  }
};

}  // namespace accelops::depthwise_conv2d
