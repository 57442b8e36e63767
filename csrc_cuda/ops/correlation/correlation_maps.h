// What correlation's tiled kernels see of their tensors. They serve a window of one pixel.
//
// Pixels that are a displacement apart form a lattice, and a block works on one lattice as if it were the whole map.
// The exception is a step of two along a row, as in FlowNetC. Its two lattices share every sector of memory, so a block
// takes both, and its kernel has a `Dilation` of 2: the columns in one displacement.
#pragma once

#include "correlation_registers.h"
#include "point.h"

namespace accelops::correlation {

// The axis along which every quad of a tensor is one aligned access.
enum class Quads { kNone, kAlongRows, kAlongChannels };

// A place within one sample. On the way to a place that exists, its arithmetic may wrap round.
using Offset = unsigned;

// One lattice of one sample, from some plane on.
template <class S>
struct View {
  Scalars<S> tensor;
  Offset origin;
  Offset plane, row, column;  // strides
  Quads quads;
  Point size;

  DEVICE Offset at(Offset planes, Point pixel) const {
    return origin + planes * plane + pixel.y * row + pixel.x * column;
  }
  DEVICE bool has(Point pixel) const { return within(pixel.y, size.y) && within(pixel.x, size.x); }

  // Calls body(vectors) with the widest access that a tensor of T allows.
  template <class T, class Body>
  DEVICE void accessed(Body body) const {
    if constexpr (sizeof(T) < 8) {
      if (quads != Quads::kNone) return body(tensor.template as<T, kQuad>());
    }
    body(tensor.template as<T, 1>());
  }

  // Stores a quad in each of N planes from `base` on, or rather in those that are set in `wanted`.
  template <class T, int N>
  DEVICE void write(Offset base, Point pixel, unsigned wanted, const Array<Quad<S>, N>& values) const {
    accessed<T>([&](auto vectors) {
      using V = decltype(vectors);
      UNROLLED(part, kQuad / V::kWidth) {
        const Point start{pixel.y, pixel.x + part * V::kWidth};
        if (!has(start)) continue;
        const Offset first = at(base, start), stride = fresh(plane);
        UNROLLED(n, N) {
          typename V::Values piece;
          UNROLLED(i, V::kWidth) piece[i] = values[n][part * V::kWidth + i];
          if (wanted >> n & 1) (vectors + (first + n * stride)).store(piece);
        }
      }
    });
  }
};

// Where a block works.
struct Site {
  int sample;
  Point phase;   // which of the lattices
  Point size;    // of that lattice
  Point corner;  // of the block's tile in it
};

// A whole tensor.
template <class S>
struct Map {
  Scalars<S> tensor;
  Index sample;
  Offset origin;
  Offset plane, row, column;  // strides within a lattice
  Offset phase_y, phase_x;    // and from one lattice to the next
  Quads quads;

  DEVICE View<S> view(const Site& site, Offset first_plane = 0) const {
    const Offset start = origin + first_plane * plane + site.phase.y * phase_y + site.phase.x * phase_x;
    return {tensor + site.sample * sample, start, plane, row, column, quads, site.size};
  }
};

// All tiles of all lattices of all samples.
struct Sites {
  Point size;  // of the output
  SmallCount step_y, step_x;
  Point tile;
  SmallCount phases_y, phases_x, tiles_y, tiles_x;

  Sites(Point size, Point step, Point tile)
      : size(size),
        step_y(step.y),
        step_x(step.x),
        tile(tile),
        phases_y(lesser(step.y, size.y)),
        phases_x(lesser(step.x, size.x)),
        tiles_y(ceil_div(size.y, tile.y * step.y)),
        tiles_x(ceil_div(size.x, tile.x * step.x)) {}

  Index in_a_sample() const { return Index(phases_y) * phases_x * tiles_y * tiles_x; }

  // Phases come first, since they share cache lines.
  DEVICE Site operator[](int index) const {
    Site site;
    site.phase.x = phases_x.peel(index);
    site.corner.x = tiles_x.peel(index) * tile.x;
    site.phase.y = phases_y.peel(index);
    site.corner.y = tiles_y.peel(index) * tile.y;
    site.sample = index;
    site.size.y = step_y.quotient(size.y - site.phase.y + step_y - 1);
    site.size.x = step_x.quotient(size.x - site.phase.x + step_x - 1);
    return site;
  }
};

// The bits from `first` up to `end`, of the lowest 31.
DEVICE unsigned bits_between(int first, int end) {
  const auto below = [](int bit) { return (1u << lesser(greater(bit, 0), 31)) - 1; };
  return below(end) & ~below(first);
}

// The displacements along a row that a kernel takes at once.
struct Chunk {
  int first;        // It is negative if the chunk starts before the patch.
  int left;         // the columns by which that one shifts: a whole number of quads
  unsigned wanted;  // A bit for each displacement that is in the patch, and in no later chunk.
};

// The displacements, numbered from the one that reaches furthest up and left. A chunk has `Steps` of them, and its last
// is the next one's first, so that each chunk starts on a whole quad.
template <int Steps, int Dilation>
struct Patch {
  static_assert((Steps - 1) * Dilation % kQuad == 0);

  Point size;
  Point lowest;  // the shift of displacement 0

  ANYWHERE int lead() const { return lowest.x & (kQuad / Dilation - 1); }
  ANYWHERE int chunks() const { return greater(lead() + size.x - 2, 0) / (Steps - 1) + 1; }

  DEVICE Chunk chunk(int index) const {
    const int first = index * (Steps - 1) - lead();
    const int end = size.x - first > Steps ? Steps - 1 : size.x - first;
    return {first, (lowest.x + first) * Dilation, bits_between(-first, end)};
  }
};

// A block's share of the forward pass.
struct Slice {
  Chunk chunk;
  int band;  // where its rows of displacements start
  Site site;
};

// The arguments of a forward kernel.
template <class S, int Steps, int Dilation>
struct Volume {
  Map<S> input1, input2, output;
  Sites sites;
  Patch<Steps, Dilation> patch;
  SmallCount chunks, bands;  // A band is the rows of displacements that one block takes.
  int channels;

  DEVICE Slice share(int task, int band_rows) const {
    const Chunk chunk = patch.chunk(chunks.peel(task));
    const int band = bands.peel(task) * band_rows;
    return {chunk, band, sites[task]};
  }
};

// A block's share of the backward pass, which is a gather: one input's gradient is the other input, shifted and
// weighted by the output's gradient. For the second input the patch is mirrored, and each weight lies at the shifted
// pixel rather than at the gradient's.
template <class S, int Steps, int Dilation>
struct Gather {
  View<S> weights;  // Its planes are the displacements along a row, and their stride includes any shift.
  Offset weight_rows;
  View<S> other, result;
  Patch<Steps, Dilation> patch;
  bool shifted;
  Point corner;
  int channels;

  DEVICE Offset weight_at(int p, int q, Point pixel) const { return p * weight_rows + weights.at(q, pixel); }

  // Whether a row of the gradient gets anything from a row of displacements.
  DEVICE bool meets(int y, int p) const {
    return within(p, patch.size.y) && y < other.size.y && within(y + patch.lowest.y + p, other.size.y);
  }

  // The chunk's displacements that have a weight for this column of the gradient.
  DEVICE unsigned weighted(const Chunk& chunk, int x) const {
    if (!shifted) return x < other.size.x ? chunk.wanted : 0;
    const auto steps_to = [&](int column) { return (column - x - chunk.left + Dilation - 1) / Dilation; };
    return chunk.wanted & bits_between(steps_to(0), steps_to(other.size.x));
  }

  // The kernels give a weight of zero to what lies outside the patch. If that is NaN or infinite, it turns a sum into
  // NaN, and so every NaN is summed again here, from its own terms alone.
  DEVICE void mend(int channel, Point pixel) const {
    if (channel >= channels || !result.has(pixel)) return;
    S sum = 0;
#pragma unroll 1
    for (int p = 0; p < patch.size.y; ++p) {
#pragma unroll 1
      for (int q = 0; q < patch.size.x; ++q) {
        const Point source{pixel.y + patch.lowest.y + p, pixel.x + (patch.lowest.x + q) * Dilation};
        if (!other.has(source)) continue;
        add_product(sum, weights.tensor[weight_at(p, q, pixel)], other.tensor[other.at(channel, source)]);
        if (sum != sum) return;
      }
    }
    result.tensor.set(result.at(channel, pixel), sum);
  }
};

// The arguments of a backward kernel. The two gradients' blocks alternate, so that they share the weights in the cache.
template <class S, int Steps, int Dilation>
struct Gathers {
  struct Side {
    Map<S> weights;
    Offset weight_rows;
    Map<S> other, result;
    Patch<Steps, Dilation> patch;
    bool shifted;
  };

  Side sides[2];
  SmallCount side_count, chunks;  // A chunk is the channels that one block takes.
  Sites sites;
  int channels;

  DEVICE Gather<S, Steps, Dilation> share(int task, int chunk_channels) const {
    const Side& side = sides[side_count.peel(task)];
    const int channel = chunks.peel(task) * chunk_channels;
    const Site site = sites[task];
    return {side.weights.view(site),
            side.weight_rows,
            side.other.view(site, channel),
            side.result.view(site, channel),
            side.patch,
            side.shifted,
            site.corner,
            lesser(channels - channel, chunk_channels)};
  }
};

}  // namespace accelops::correlation
