// filtered_lrelu with any filters, and with none.
#pragma once

#include "filtered_lrelu.h"

namespace accelops::filtered_lrelu {

// A block has a square of the target, with a thread for each pixel. It makes the fine pixels that those read a chunk at
// a time in shared memory, so a filter may be larger than that.
template <class S>
struct General {
  static constexpr int kSide = 16, kThreads = kSide * kSide, kBlocks = 2;
  static constexpr int kChunk = 56;  // One is enough for 16 taps and a `down` of 2.
  static constexpr int kBytes = kChunk * kChunk * sizeof(S);
  Tensors<S> tensors;
  Resampling<S> up, down;
  Leaky<S> leaky;
  Count along, across;  // a plane's blocks
  Point chunks;         // of a block, down and across

  // So many chunks cover a block's fine pixels from a group of signs on, and up to where the next block's begin.
  static int chunks_along(const FirAxis& axis) {
    const Index pixels = (lesser(Index(axis.target), kSide) - 1) * axis.down + greater(axis.taps, axis.down);
    return int(ceil_div(pixels + kSignGroup - 1, kChunk));
  }

  // One axis of a chunk. The block writes the signs of the first `own` of its fine pixels.
  struct Chunk {
    Index begin;
    int size, own;

    DEVICE Chunk(const FirAxis& axis, Index first_target, int index) {
      const Index end = lesser(first_target + kSide, Index(axis.target));
      const Index fine_end = lesser(axis.start(end - 1) + greater(axis.taps, axis.down), Index(axis.source));
      begin = greater(axis.start(first_target) & -kSignGroup, 0) + index * kChunk;
      size = afresh(at_most(fine_end - begin, kChunk));
      own = afresh(end < axis.target ? at_most(axis.start(end) - begin, kChunk) : kChunk);
    }

    DEVICE Range pixels() const { return {begin, begin + size}; }
  };

  struct Place {
    Index plane, top, left;

    DEVICE Index y() const { return top + threadIdx.x / kSide; }
    DEVICE Index x() const { return left + threadIdx.x % kSide; }
  };

  DEVICE Place place_of(Index task) const {
    Index plane = task + afresh(0);  // in the threads' own registers, since AMD has too few scalar ones for all this
    const Index left = across.peel(plane) * kSide;
    const Index top = along.peel(plane) * kSide;
    return {plane, top, left};
  }

  DEVICE void operator()(Index task) const {
    const Place place = place_of(task);
    S sum = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks.y * chunks.x; ++chunk) {
      const General& self = reread(*this);
      const Chunk rows(self.down.y, place.top, chunk / chunks.x), columns(self.down.x, place.left, chunk % chunks.x);
      reread(*this).make(place.plane, rows, columns);
      __syncthreads();
      sum += reread(*this).downsampled(place, rows, columns);
      __syncthreads();
    }
    reread(*this).store(task, place, sum);
  }

  // A thread has a group of signs at a time.
  DEVICE void make(Index plane, const Chunk& rows, const Chunk& columns) const {
    constexpr int kGroups = kChunk / kSignGroup;
    const S bias = tensors.bias_of(plane);
    const Scalars<S> source = tensors.source + plane * up.y.source * up.x.source;
#pragma unroll 1
    for (int group = threadIdx.x; group < rows.size * kGroups; group += kThreads) {
      const int row = group / kGroups, column = group % kGroups * kSignGroup;
      const int count = lesser(columns.size - column, kSignGroup);
      const Index y = rows.begin + row, x = columns.begin + column;
      S* const values = shared<S>() + group * kSignGroup;
#pragma unroll 1
      for (int i = 0; i < count; ++i) values[i] = up.pixel(source, 1, bias, y, x + i);
      const SignRow signs = tensors.signs.row(plane, y);
      SignBits bits = signs.load_if(x, tensors.signs.given && count > 0);
#pragma unroll 1
      for (int i = 0; i < count; ++i) values[i] = activated(leaky, tensors.signs.given, values[i], bits, i);
      const bool own = count > 0 && row < rows.own && column < columns.own;
      signs.store_if<kSignGroup>(x, bits, own && tensors.signs.are_written());
    }
  }

  // What the chunk adds to this thread's pixel of the target.
  DEVICE S downsampled(const Place& place, const Chunk& chunk_rows, const Chunk& chunk_columns) const {
    const Footprint rows = down.y.footprint(place.y(), chunk_rows.pixels());
    const Footprint columns = down.x.footprint(place.x(), chunk_columns.pixels());
    const int corner = int((rows.first - chunk_rows.begin) * kChunk + columns.first - chunk_columns.begin);
    return down.sum(rows, columns, [&](int i, int j) { return shared<S>()[corner + i * kChunk + j]; });
  }

  DEVICE void store(Index task, const Place& place, S sum) const {
    const bool live = place.y() < down.y.target && place.x() < down.x.target;
    const Index element = (place.plane * down.y.target + place.y()) * down.x.target + place.x();
    if (live && tensors.target.data) tensors.target.set(element, sum);
    tensors.bias_sums.add(place.plane, task, live ? sum : 0);
  }
};

// Filters of one tap and no resampling, as in StyleGAN3's last layer. A thread has one access of a row.
template <class V>
struct Pointwise {
  static constexpr int kThreads = 256, kBlocks = 4;
  Tensors<float> tensors;
  V source, target;
  Filter<float> up, down;
  Leaky<float> leaky;
  Index width;
  Count lanes, blocks;  // of a row, in whole groups of signs, and of a plane

  static DEVICE float weight(const Filter<float>& filter) { return filter[0] * (filter.separable ? filter[0] : 1); }

  DEVICE void operator()(Index task) const {
    Index plane = task;
    Index y = blocks.peel(plane) * kThreads + threadIdx.x;
    const Index x = lanes.peel(y) * V::kWidth;
    const Index element = (plane * tensors.signs.height + y) * width + x;
    const bool live = y < tensors.signs.height && x < width;
    const SignRow signs = tensors.signs.row(plane, y);
    auto values = V::widen((source + element).load_if(live));
    SignBits bits = signs.load_if(x, live && tensors.signs.given);
    const float bias = tensors.bias_of(plane), before = weight(up), after = weight(down);
    float total = 0;
    UNROLLED(i, V::kWidth) {
      values[i] = activated(leaky, tensors.signs.given, (values[i] + bias) * before, bits, i) * after;
      total += values[i];
    }
    if (live && target.data) (target + element).store(values);
    if (tensors.signs.are_written()) signs.store_if<V::kWidth>(x, live ? bits : SignBits{}, live);
    tensors.bias_sums.add(plane, task, live ? total : 0);
  }
};

}  // namespace accelops::filtered_lrelu
