// Filling a tile in shared memory from a map of either layout.
//
// A thread moves squares of four pixels by four channels. A square is four loads in either layout, and it is transposed
// in registers if the tile's quads run the other way. So the kernels know no layout.
#pragma once

#include "correlation_maps.h"

namespace accelops::correlation {

// The bits of either half type, and a quad of them.
using Half = unsigned short;
using Halves = Vectors<Float16, kQuad>;

DEVICE unsigned low_halves(unsigned a, unsigned b) { return __byte_perm(a, b, 0x5410); }
DEVICE unsigned high_halves(unsigned a, unsigned b) { return __byte_perm(a, b, 0x7632); }

DEVICE Quad<Quad<float>> transposed(const Quad<Quad<float>>& square) {
  Quad<Quad<float>> result;
  UNROLLED(i, kQuad)
    UNROLLED(j, kQuad) result[i][j] = square[j][i];
  return result;
}

DEVICE Quad<Halves::Bits> transposed(const Quad<Halves::Bits>& square) {
  Quad<Halves::Bits> result;
  UNROLLED(i, 2) {
    UNROLLED(j, 2) {
      result[2 * i].words[j] = low_halves(square[2 * j].words[i], square[2 * j + 1].words[i]);
      result[2 * i + 1].words[j] = high_halves(square[2 * j].words[i], square[2 * j + 1].words[i]);
    }
  }
  return result;
}

DEVICE void store_quad(float* place, const Quad<float>& quad) { store_tile(place, quad); }
DEVICE void store_quad(Half* place, const Halves::Bits& quad) {
  const uint2 words = Halves::join(quad);
  *reinterpret_cast<uint2*>(place) = words;
}

DEVICE void store_apart(float* even, float* odd, const Quad<float>& quad) {
  const float2 evens = make_float2(quad[0], quad[2]), odds = make_float2(quad[1], quad[3]);
  *reinterpret_cast<float2*>(even) = evens;
  *reinterpret_cast<float2*>(odd) = odds;
}
DEVICE void store_apart(Half* even, Half* odd, const Halves::Bits& quad) {
  *reinterpret_cast<unsigned*>(even) = low_halves(quad.words[0], quad.words[1]);
  *reinterpret_cast<unsigned*>(odd) = high_halves(quad.words[0], quad.words[1]);
}

// What a quad of a tile holds.
enum class Holds { kPixels, kEveryOtherPixel, kChannels };

// A tile of E. Neighbouring threads take `Groups` groups of four channels, which should fill a sector if the map is
// channels-last. Each thread then has the loads of all its squares under way together.
template <class E, int Channels, int Rows, int Columns, int Groups, Holds holds>
class Stage {
  static constexpr int kPlaces = Rows * Columns / kQuad, kSquares = Channels / (Groups * kQuad);
  static constexpr int kRun = holds == Holds::kEveryOtherPixel ? kPlaces / 2 : kPlaces;

  // An odd pitch spreads the channels over the banks. Of those, this one lets a warp's stores run on into the next
  // group.
  static constexpr int kPitch = kPlaces + (((kRun / kQuad | 1) - kPlaces) & 3);

 public:
  static constexpr int kPlane = kPitch * kQuad, kSize = Channels * kPlane;

  static DEVICE int at(int channel, int row, int column) {
    const unsigned c = channel, x = column;
    if constexpr (holds == Holds::kPixels) {
      return c * kPlane + row * Columns + x;
    } else if constexpr (holds == Holds::kEveryOtherPixel) {
      return c * kPlane + (x % 2 * Rows + row) * (Columns / 2) + x / 2;
    } else {
      return (c / kQuad * kQuad + x % kQuad) * kPlane + row * Columns + x / kQuad * kQuad + c % kQuad;
    }
  }

  // Takes rows that are `spacing` apart from the planes `first` up to `end` of a tensor of T. Further planes, and
  // columns outside the map, become zeros. Rows outside it are left as they are.
  template <class T, class S>
  static DEVICE void fill(E* tile, View<S> map, int first, int end, Point corner, int spacing = 1) {
    map.origin += first * map.plane;
    map.template accessed<T>([&](auto vectors) {
      if constexpr (decltype(vectors)::kWidth > 1) {
        if (map.quads == Quads::kAlongChannels) return fill_by<true>(tile, vectors, map, end - first, corner, spacing);
      }
      fill_by<false>(tile, vectors, map, end - first, corner, spacing);
    });
  }

 private:
  template <bool AlongChannels, class V, class S>
  static DEVICE void fill_by(E* tile, V source, const View<S>& map, int channels, Point corner, int spacing) {
    constexpr unsigned kAcross = Columns / V::kWidth, kSpots = round_up(Rows * kAcross, 4);
#pragma unroll 1
    for (unsigned item = fresh_thread(); item < kSpots * Groups; item += blockDim.x) {
      const unsigned spot = AlongChannels ? item / (4 * Groups) * 4 + item % 4 : item % kSpots;
      const int channel = kQuad * (AlongChannels ? item / 4 % Groups : item / kSpots);
      const int row = spot / kAcross, column = spot % kAcross * V::kWidth;
      const Point pixel{corner.y + row * spacing, corner.x + column};
      if (row >= Rows || !within(pixel.y, map.size.y)) continue;

      const Offset first = map.at(channel, pixel), plane = AlongChannels ? 1 : fresh(map.plane);
      Array<Quad<typename V::Bits>, kSquares> squares;
      UNROLLED(i, kQuad) {
        const int left = within(pixel.x + AlongChannels * i, map.size.x) ? channels - channel : 0;
        UNROLLED(n, kSquares) {
          const int planes = n * Groups * kQuad + !AlongChannels * i;
          squares[n][i] = (source + (first + planes * plane + AlongChannels * i * map.column)).load_if(planes < left);
        }
      }
      E* const place = tile + at(channel, row, column);
      UNROLLED(n, kSquares) put<V, AlongChannels>(place + n * Groups * kQuad * kPlane, squares[n]);
    }
  }

  template <class V, bool AlongChannels>
  static DEVICE void put(E* place, const Quad<typename V::Bits>& loaded) {
    if constexpr (V::kWidth == 1) {
      UNROLLED(i, kQuad) {
        if constexpr (std::is_same_v<E, Half>) {
          place[at(i, 0, 0)] = Half(loaded[i].words[0]);
        } else {
          place[at(i, 0, 0)] = loaded[i][0];
        }
      }
    } else if constexpr (std::is_same_v<E, Half>) {
      put_square<AlongChannels>(place, loaded);
    } else {
      Quad<Quad<E>> square;
      UNROLLED(i, kQuad) square[i] = V::widen(loaded[i]);
      put_square<AlongChannels>(place, square);
    }
  }

  template <bool AlongChannels, class Square>
  static DEVICE void put_square(E* place, Square square) {
    if constexpr (AlongChannels != (holds == Holds::kChannels)) square = transposed(square);
    UNROLLED(i, kQuad) {
      if constexpr (holds == Holds::kEveryOtherPixel) {
        store_apart(place + at(i, 0, 0), place + at(i, 0, 1), square[i]);
      } else {
        store_quad(place + i * kPlane, square[i]);
      }
    }
  }
};

}  // namespace accelops::correlation
