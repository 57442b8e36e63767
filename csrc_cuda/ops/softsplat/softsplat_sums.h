// Two ways to splat: sources add to their targets with atomics, or targets gather from lists of their sources.
#pragma once

#include "bilinear_lists.h"
#include "softsplat_sources.h"

namespace accelops::softsplat {

// Workspace for the atomics. It is channels-last whatever the input is, so that they fill whole sectors under any
// flow. The channels beyond the last whole quad, and then the total, are an array of their own: for RGB, one quad.
template <class S>
struct Sums {
  S *quads, *rest;
  Index depth;  // of a pixel in `quads`
  int rest_depth;

  Sums(Index channels, bool divides) : depth(channels / kQuad * kQuad), rest_depth(int(channels % kQuad) + divides) {
    if (rest_depth == 3) rest_depth = kQuad;
  }
};

// A thread has some channels of a source.
template <class V>
struct Splat : ByPixel<typename V::Sum> {
  using S = typename V::Sum;
  using Elements = Vectors<typename V::Element, 1>;
  using ByPixel<S>::sources, ByPixel<S>::strides;
  V input;
  Sums<S> sums;

  DEVICE void operator()(Index task) const {
    const Pixel pixel = this->pixel_of(task);
    if (!sources.has(pixel)) return;
    const Tap<S> tap = sources.tap(pixel);
    if (!tap.counts()) return;
    const Elements own{input.data + strides.at(pixel.sample, sources.place(pixel))};
    Array<Index, 4> targets = sources.places(tap);
    UNROLLED(c, 4) targets[c] += pixel.sample * sources.pixels;
    if (sums.depth) add_quads(tap, own, targets);
    if (sums.rest_depth && !this->lane()) add_rest(tap, own + sums.depth * strides.channel, targets);
  }

  // Neighbouring lanes must add to neighbouring addresses, so where atomics are narrow a lane's channels lie apart.
  DEVICE void add_quads(const Tap<S>& tap, Elements own, const Array<Index, 4>& targets) const {
    constexpr bool kWide = sizeof(S) == 4 && bilinear::kAtomicWidth == kQuad;
    const int apart = kWide ? 1 : this->lanes(), step = kQuad * this->lanes();
    const int first = this->lane() * (kWide ? kQuad : 1);
    const Array<S, 4> weights = tap.weights();
    std::conditional_t<kWide, V, Elements> cursor{own.data + first * strides.channel};
    Array<S*, 4> corners;
    UNROLLED(c, 4) corners[c] = sums.quads + targets[c] * sums.depth + first;
#pragma unroll 1
    for (Index left = sums.depth - first; left > 0; left -= step) {
      const int count = kWide ? kQuad : at_most((left + apart - 1) >> this->lane_bits, kQuad);
      const Array<S, kQuad> values = load_quad(cursor, apart * strides.channel, count);
      cursor = cursor + step * strides.channel;
      UNROLLED(c, 4) {
        if (kWide && tap.reads(c)) add_quad(corners[c], weights[c], values);
        if (!kWide && tap.reads(c)) add_each(corners[c], weights[c], values, count, apart);
        corners[c] += step;
      }
    }
  }

  DEVICE void add_rest(const Tap<S>& tap, Elements own, const Array<Index, 4>& targets) const {
    const int count = int(this->channels - sums.depth);
    const Array<S, 4> weights = tap.weights();
    Array<S, kQuad> values{};
    if (count) values = load_quad(own, strides.channel, count);
    UNROLLED(i, kQuad) values[i] = i < count ? values[i] : 1;
    UNROLLED(c, 4) {
      S* const corner = sums.rest + targets[c] * sums.rest_depth;
      if (!tap.reads(c)) continue;
      if (sums.rest_depth == kQuad) {
        add_quad(corner, weights[c], values);
      } else {
        add_each(corner, weights[c], values, sums.rest_depth == 2 ? 2 : 1, 1);
      }
    }
  }

  static DEVICE void add_quad(S* target, S weight, Array<S, kQuad> values) {
    UNROLLED(i, kQuad) values[i] *= weight;
    add_atomically(target, values.at);
  }

  static DEVICE void add_each(S* target, S weight, const Array<S, kQuad>& values, int count, int apart) {
    UNROLLED(i, kQuad) {
      if (i < count) add_atomically(target + i * apart, {weight * values[i]});
    }
  }
};

// A thread has some channels of a target, whose sums it divides and rounds.
template <class V>
struct Divide : ByPixel<typename V::Sum> {
  using S = typename V::Sum;
  using ByPixel<S>::sources, ByPixel<S>::strides;
  V output;
  Sums<S> sums;

  DEVICE void operator()(Index task) const {
    const Pixel pixel = this->pixel_of(task);
    if (!sources.has(pixel)) return;
    const V own = output + strides.at(pixel.sample, sources.place(pixel));
    S* const quads = sums.quads + sources.index(pixel) * sums.depth;
    const Vectors<S, 1> rest{sums.rest + sources.index(pixel) * sums.rest_depth};
    const S total = (rest + (this->channels - sums.depth)).load_if(sources.weighting.divides)[0];
    const Quotients<S> quotients(sources.weighting, total);
    this->template each_quad<V>([&](Index channel, Index distance, int count) {
      const Array<S, kQuad> values = count == kQuad ? load_sums(quads + channel) : load_quad(rest, 1, count);
      store_quad(own + distance, strides.channel, count, quotients.of(values));
    });
  }
};

// What `bilinear::Chain` needs to list each source at the first target that it reaches.
template <class S>
struct Listed {
  Sources<S> sources;
  bilinear::Map<Index> map;
  Count width, height;

  DEVICE Pixel slot(Index index) const {
    const int x = int(width.peel(index));
    const int y = int(height.peel(index));
    return {index, y, x};
  }

  DEVICE Tap<S> tap(const Pixel& pixel, int) const { return sources.tap(pixel); }
};

// A thread has some channels of a target, and walks the four lists that may reach it. It writes the output; or with no
// channels, the plane of totals. With `dots`, each corner's share of a total is times its dot.
template <class V>
struct Collect : ByPixel<typename V::Sum> {
  using S = typename V::Sum;
  using ByPixel<S>::sources, ByPixel<S>::strides;
  static constexpr int kQuads = 16 / sizeof(S);  // of one walk
  V input, output;
  bilinear::Lists lists;
  Count width;
  const S* dots;
  S* totals;

  DEVICE void operator()(Index task) const {
    const Pixel pixel = this->pixel_of(task);
    if (!sources.has(pixel)) return;
    Index first = this->lane() * kQuad;
#pragma unroll 1
    do {
      collect(pixel, first);
      first += kQuads * kQuad * this->lanes();
    } while (first < this->channels);
  }

  DEVICE void collect(const Pixel& pixel, Index first) const {
    const int step = kQuad * this->lanes(), left = at_most(this->channels - first, kQuads * step);
    const Index origin = strides.at(pixel.sample, 0) + first * strides.channel;
    Array<Array<S, kQuad>, kQuads> sums{};
    S total = 0;
    each_source(pixel, [&](Index place, int corner, S weight) {
      total += dots ? weight * dots[4 * (pixel.sample * sources.pixels + place) + corner] : weight;
      V cursor = input + (origin + place * strides.pixel);
      const auto add = [&](auto count_of) {
        UNROLLED(q, kQuads) {
          const Array<S, kQuad> values = load_quad(cursor, strides.channel, count_of(q));
          UNROLLED(i, kQuad) add_product(sums[q][i], weight, values[i]);
          cursor = cursor + step * strides.channel;
        }
      };
      if (left >= (kQuads - 1) * step + kQuad) {
        add([](int) { return kQuad; });
      } else if (left) {
        add([&](int q) { return afresh(left) - q * step; });
      }
    });
    if (totals) totals[sources.index(pixel)] = total;
    const Quotients<S> quotients(sources.weighting, total);
    V cursor = output + (origin + sources.place(pixel) * strides.pixel);
    UNROLLED(q, kQuads) {
      if (q * step < left) store_quad(cursor, strides.channel, left - q * step, quotients.of(sums[q]));
      cursor = cursor + step * strides.channel;
    }
  }

  // Calls body(the source's place, its corner, the weight). One loop takes all four lists, whose lengths differ more
  // from lane to lane than their sum does.
  template <class Body>
  DEVICE void each_source(const Pixel& pixel, Body body) const {
    constexpr Index kEnd = bilinear::Lists::kEnd;
    Array<Index, 4> links;
    UNROLLED(c, 4) {
      const Pixel cell{pixel.sample, pixel.y - c / 2, pixel.x - c % 2};
      links[c] = cell.y >= 0 && cell.x >= 0 ? lists.heads[sources.index(cell)] : kEnd;
    }
#pragma unroll 1
    for (;;) {
      UNROLLED(skipped, 3) {
        if (links[0] == kEnd) links = {links[1], links[2], links[3], kEnd};
      }
      if (links[0] == kEnd) return;
      const Index place = links[0] - pixel.sample * sources.pixels;
      links[0] = lists.next[links[0]];
      Index y = place;
      const int x = int(width.peel(y));
      const Tap<S> tap = sources.tap({pixel.sample, int(y), x});
      const int row = pixel.y - tap.y.first, column = pixel.x - tap.x.first;
      if (row > 1 || column > 1) continue;  // Its cell begins at -1.
      const S along_y = row ? tap.y.weights()[1] : tap.y.weights()[0];
      const S along_x = column ? tap.x.weights()[1] : tap.x.weights()[0];
      body(place, 2 * row + column, along_y * tap.given_mask * along_x);
    }
  }
};

}  // namespace accelops::softsplat
