// How a deformable convolution is cut up.
//
// A *block* is a rectangle of output pixels. A *chunk* is some taps of a few channels, which share their offsets and
// their outputs. A block's samples for a chunk are a matrix of *columns*, with a row of terms for each pixel.
#pragma once

#include <numeric>

#include "launch.h"
#include "ops/deform_conv2d/arguments.h"
#include "tensor.h"
#include "window.h"

namespace accelops::deform_conv2d {

constexpr Index kBlockPixels = 96;    // Each weight that comes from the last cache then serves this many products.
constexpr Index kBlockWidth = 48;     // The rows that a strip of blocks reaches then stay in L2.
constexpr Index kBlockTaps = 4800;    // These are placed at once. It shrinks the blocks of a kernel past 7 by 7.
constexpr Index kChunkTerms = 288;    // A panel of weights then takes half of L1.
constexpr Index kChunkChannels = 32;  // The samplers' loops hold this many in registers.

struct Chunk {
  Range channels, taps;
  Index group, offset_group;  // The first is that of the convolution.
  // These count the terms of the chunks before it: padded as a matrix's rows are, and as its columns are.
  Index first_term, first_column;

  Index terms() const { return channels.size() * taps.size(); }
};

// Where a block lies.
struct Place {
  Index n;
  Range rows, columns;

  Index pixels() const { return rows.size() * columns.size(); }
};

template <class T>
struct Problem {
  const Tensor input, offset, weight, bias, mask;
  const WindowAxis<Index> y, x;
  const bool open_border;
  const Index batch, channels, taps;
  const Index offset_groups, depth;           // The `depth` channels of a group share their offsets.
  const Index group_channels, group_outputs;  // A group of the convolution has these.
  std::vector<Chunk> chunks;
  Index most_terms = 0;  // No chunk has more.
  Index all_terms = 0, all_columns = 0;
  Index block_rows, block_width;

  Problem(Launch& launch, const Inputs& arguments)
      : input(arguments.input),
        offset(arguments.offset),
        weight(arguments.weight),
        bias(arguments.bias),
        mask(arguments.mask),
        y(window_axis<Index>(arguments, 0, input.shape[2], offset.shape[2], weight.shape[2])),
        x(window_axis<Index>(arguments, 1, input.shape[3], offset.shape[3], weight.shape[3])),
        open_border(arguments.open_border),
        batch(input.shape[0]),
        channels(input.shape[1]),
        taps(y.kernel * x.kernel),
        offset_groups(offset.shape[1] / (2 * taps)),
        depth(channels / offset_groups),
        group_channels(weight.shape[1]),
        group_outputs(weight.shape[0] / (channels / group_channels)) {
    launch.expect_work(double(batch) * y.outputs * x.outputs * taps * channels * (group_outputs + 8));
    cut_chunks();
    const Index pixels = std::clamp<Index>(kBlockTaps / taps, kLanes<T>, kBlockPixels);
    block_width = even_size(x.outputs, std::min(pixels, kBlockWidth));
    block_rows = even_size(y.outputs, pixels / block_width);
    while (!launch.balanced(blocks()) && block_rows > 1) --block_rows;
  }

  Index blocks_per_sample() const { return ceil_div(y.outputs, block_rows) * ceil_div(x.outputs, block_width); }
  Index blocks() const { return batch * blocks_per_sample(); }

  // A block's pixels, with the padding that vectors of taps and tiles of products need.
  Index capacity() const { return round_up(block_rows * block_width, std::max(kLanes<T>, 2)); }

  // The blocks go down a strip of columns, on to the next strip, and then to the next sample.
  Place place(Index index) const {
    const Range rows = next_piece(index, y.outputs, block_rows);
    const Range columns = next_piece(index, x.outputs, block_width);
    return {index, rows, columns};
  }

  Range outputs_of(Index group) const { return {group * group_outputs, (group + 1) * group_outputs}; }

  bool starts_group(const Chunk& chunk) const {
    return !chunk.taps.begin && chunk.channels.begin % group_channels == 0;
  }
  bool ends_group(const Chunk& chunk) const {
    return chunk.taps.end == taps && chunk.channels.end % group_channels == 0;
  }
  bool ends_offset_group(const Chunk& chunk) const { return chunk.taps.end == taps && chunk.channels.end % depth == 0; }

 private:
  void cut_chunks() {
    each_piece({0, channels}, std::gcd(depth, group_channels), [&](Range alike) {
      each_piece(alike, kChunkChannels, [&](Range some) {
        each_piece({0, taps}, even_size(taps, kChunkTerms / some.size()), [&](Range some_taps) {
          chunks.push_back({some, some_taps, some.begin / group_channels, some.begin / depth, all_terms, all_columns});
          const Index terms = chunks.back().terms();
          all_terms += round_up(terms, 2);
          all_columns += pitch_for<T>(terms);
          most_terms = std::max(most_terms, terms);
        });
      });
    });
  }
};

}  // namespace accelops::deform_conv2d
