// Depthwise convolution on channels-last maps, with a kernel of any size.
//
// Neighbouring lanes have neighbouring channels, so pixels come straight from memory in whole sectors. A thread sums a
// patch of pixels, or of taps for the weight's gradient, while the lines that it reads pass through its registers.
//
// Taps that are a stride apart meet pixels that are evenly spaced, as do outputs that are a dilation apart. So each
// such phase of the taps and of the outputs is a convolution at stride 1, and one stencil serves every window.
#pragma once

#include "depthwise_general.h"
#include "depthwise_stencil.h"
#include "point.h"

namespace accelops::depthwise_conv2d {

// How a pass walks one axis. The source has `up - 1` zeros between its pixels, and windows are `down` apart on it. A
// convolution has its stride as `down`, and its input's gradient has it as `up`.
struct Walk {
  int sources, targets, kernel;
  int down, dilation;
  int lead, shift;  // `lead` source pixels cover the padding, with `shift` to spare
  SmallCount up, stride;
  SmallCount step, spacing;  // between the sources of a line, and between the targets of a run
  int run;
  SmallCount runs, phases;  // of the targets
  SmallCount tap_phases;

  // The source pixel under a tap of a target, or the one before it if the tap falls `between` two.
  DEVICE int source(int target, int tap) const { return up.quotient(position(target, tap)) - lead; }
  DEVICE bool between(int target, int tap) const {
    int rest = position(target, tap);
    return up.peel(rest);
  }

  // These count the taps or targets of one phase, from this one on.
  DEVICE int taps_from(int tap) const { return steps_to(kernel - tap, stride); }
  DEVICE int targets_from(int target) const { return steps_to(targets - target, spacing); }

  // Which of `count` steps from a source pixel lie inside the map.
  DEVICE Interval inside(int first, int count) const {
    return {lesser(steps_to(-first, step), count), lesser(steps_to(sources - first, step), count)};
  }

  DEVICE int position(int target, int tap) const { return target * down + tap * dilation + shift; }
  static DEVICE int steps_to(int distance, const SmallCount& step) {
    return step.quotient(greater(distance, 0) + step - 1);
  }
};

// Takes a patch off a flat index, and gives its first target. Phases come last, so that a warp seldom has two.
DEVICE Point peel_patch(const Walk& y, const Walk& x, int& index) {
  Point corner;
  corner.x = x.runs.peel(index) * x.run * x.spacing;
  corner.y = y.runs.peel(index) * y.run * y.spacing;
  corner.x += x.phases.peel(index);
  corner.y += y.phases.peel(index);
  return corner;
}

// A channels-last tensor, and the distances between the pixels that a thread takes from it.
template <class V>
struct Pixels {
  V tensor;
  int height, width, channels;
  int column_stride;
  Index row_stride;

  DEVICE V at(int sample, Point pixel, int channel) const {
    return tensor + (((Index(sample) * height + pixel.y) * width + pixel.x) * channels + channel);
  }
};

// Gives one line of N pixels after another, with zeros outside `rows` and `columns`. The next is always under way.
template <class V, int N>
class Lines {
 public:
  using Line = Array<typename V::Values, N>;

  DEVICE Lines(const Pixels<V>& pixels, V corner, int first_row, Interval rows, Interval columns)
      : row_stride_(pixels.row_stride),
        column_stride_(pixels.column_stride),
        cursor_(corner + first_row * pixels.row_stride),
        row_(first_row - rows.begin),
        rows_(rows.end - rows.begin),
        columns_((1u << columns.end) - (1u << columns.begin)) {
    load();
  }

  DEVICE Line next() {
    const auto bits = ahead_;
    load();
    keep_order();  // or float16 is converted between the loads, each time with a wait
    Line line;
    UNROLLED(i, N) line[i] = V::widen(bits[i]);
    return line;
  }

 private:
  DEVICE void load() {
    // Were the stride the same for all rows, nvcc would keep each of its multiples in two registers.
    const unsigned inside = within(row_, rows_) ? columns_ : 0;
    const int stride = within(row_, rows_) ? column_stride_ : 0;
    UNROLLED(i, N) ahead_[i] = (cursor_ + Index(i) * stride).load_if(inside >> i & 1);
    cursor_ = cursor_ + row_stride_;
    ++row_;
  }

  Index row_stride_;
  int column_stride_;
  V cursor_;
  int row_, rows_;
  unsigned columns_;  // a bit for each
  Array<typename V::Bits, N> ahead_;
};

// It also adds up all that it gives.
template <class V, int N>
struct SummedLines {
  Lines<V, N> lines;
  typename V::Values& total;

  DEVICE auto next() {
    const auto line = lines.next();
    UNROLLED(i, N)
      UNROLLED(c, V::kWidth) total[c] += line[i][c];
    return line;
  }
};

// A block has `lanes` threads along the channels, for each of its `slots` patches.
struct Team {
  SmallCount lanes, groups;  // of channels, each with blocks of its own
  int slots, channels;
};

// The output or, with the kernel mirrored, the input's gradient.
//
// The weights go through shared memory, a slab at a time: all rows of as many columns as give each phase a stencil's
// taps. A lane's part is ordered by phase, row, tap and channel.
template <class T, class Patch>
struct ChannelsLastFilter {
  using V = Vectors<T, Patch::kWidth>;
  using S = typename V::Sum;
  using Weights = TileLines<S, V::kWidth, Patch::kTaps>;
  static constexpr int kThreads = 128, kBlocks = sizeof(T) == 4 && hardware::kTakesMoreRegisters ? 2 : 3;
  static constexpr int kRowPitch = Weights::kLength;

  Walk y, x;
  Team team;
  Pixels<V> source, target;
  Vectors<T, 1> weight;
  V bias;
  bool mirrored;
  int batch;
  int terms;           // the filters that add to one target channel
  SmallCount sharers;  // the filters that read one source channel
  SmallCount filter_rows, lane_pitch;

  DEVICE void operator()(Index task) const {
    int block = int(task), slot = threadIdx.x;
    const int lane = team.lanes.peel(slot);
    const int first_channel = team.groups.peel(block) * team.lanes * V::kWidth;
    const int channel = first_channel + lane * V::kWidth;
    int sample = block * team.slots + slot;
    const Point corner = peel_patch(y, x, sample);
    const bool live = slot < team.slots && sample < batch && channel < team.channels;

    Patch patch;
    const auto start = V::widen((bias + channel).load_if(live && bias.data));
    UNROLLED(r, Patch::kRows)
      UNROLLED(i, Patch::kColumns) patch.sums[r][i] = start;
#pragma unroll 1
    for (int term = 0; term < terms; ++term) {
#pragma unroll 1
      for (int slab = 0; slab < x.kernel; slab += Patch::kTaps * x.stride) {
        if (term || slab) __syncthreads();  // the last slab has been read
        reread(*this).stage(first_channel, term, slab);
        __syncthreads();
        if (!live) continue;
        const V map = source.at(sample, {0, 0}, sharers.quotient(channel * terms + term));
#pragma unroll 1
        for (int phases = 0; phases < y.tap_phases * x.tap_phases; ++phases) {
          reread(*this).add_phase(patch, map, corner, slab, phases, lane);
        }
      }
    }
    if (live) reread(*this).store(patch, sample, corner, channel);
  }

  // A thread works out one place, and fills it for a batch of lanes.
  DEVICE void stage(int first_channel, int term, int slab) const {
    constexpr int kBatch = 8;
    const int taps = y.kernel * x.kernel;
    const int lanes = lesser(int(team.lanes), (team.channels - first_channel) / V::kWidth);
#pragma unroll 1
    for (int item = threadIdx.x; item < (lanes + kBatch - 1) / kBatch * lane_pitch; item += kThreads) {
      int batch = item;
      const unsigned place = lane_pitch.peel(batch);
      int phase = place / kRowPitch;
      const int row = filter_rows.peel(phase);
      const int column = slab + phase + place % kRowPitch / V::kWidth * x.stride;
      if (column >= x.kernel) continue;
      const int lane = batch * kBatch, tap = row * x.kernel + column;
      const int filter = (first_channel + lane * V::kWidth + place % V::kWidth) * terms + term;
      const auto first = weight + (Index(filter) * taps + (mirrored ? taps - 1 - tap : tap));
      const auto bits = load_rows<kBatch>(first, Index(V::kWidth * terms) * taps, 0, lanes - lane);
      keep_order();
      UNROLLED(i, kBatch) {
        if (i < lanes - lane) shared<S>()[(lane + i) * lane_pitch + place] = bits[i][0];
      }
    }
  }

  DEVICE void add_phase(Patch& patch, V map, Point corner, int slab, int phases, int lane) const {
    int row = phases;
    const int phase = x.tap_phases.peel(row);
    const int column = slab + phase;
    if (y.between(corner.y, row) || x.between(corner.x, column)) return;
    const Point first{y.source(corner.y, row), x.source(corner.x, column)};
    const Point taps{y.taps_from(row), lesser(x.taps_from(column), Patch::kTaps)};
    const Interval rows = y.inside(first.y, taps.y + Patch::kRows - 1);
    const Interval columns = x.inside(first.x, taps.x + Patch::kColumns - 1);
    const Interval met = Patch::rows_that_meet(rows, taps.y);
    if (met.begin >= met.end || columns.begin == columns.end) return;

    const V origin = map + (Index(first.y) * source.width + first.x) * source.channels;
    const S* weights = shared<S>() + lane * lane_pitch + (phase * y.kernel + row + met.begin * y.stride) * kRowPitch;
    patch.add(Lines<V, Patch::kLine>(source, origin, met.begin, rows, columns), Weights{weights, y.stride * kRowPitch},
              met.end - met.begin, taps.x);
  }

  DEVICE void store(const Patch& patch, int sample, Point corner, int channel) const {
    const Point size{y.targets_from(corner.y), x.targets_from(corner.x)};
    V cursor = target.at(sample, corner, channel);
    UNROLLED(r, Patch::kRows) {
      if (r >= size.y) continue;
      UNROLLED(i, Patch::kColumns) {
        if (i < size.x) (cursor + Index(i) * target.column_stride).store(patch.sums[r][i]);
      }
      cursor = cursor + target.row_stride;
    }
  }
};

// Partial sums of the weight's and the bias's gradients. A block has one patch of taps, and each of its slots goes
// through its share of the bands of `grad`, which are the stencil's filters. The first patch also sums the bias's.
template <class T, class Patch>
struct ChannelsLastPartials {
  using V = Vectors<T, Patch::kWidth>;
  using S = typename V::Sum;
  using Values = typename V::Values;
  static constexpr int kThreads = 128, kBlocks = sizeof(T) == 2 ? 3 : 2;
  static constexpr int kScratchBytes = kThreads * Patch::kColumns * sizeof(Values);

  Walk y, x;
  Team team;
  Pixels<V> input, grad;
  PartialRows<S> partials;
  bool for_weight, for_bias;
  SmallCount patches_y, patches_x, multiplier;
  int slices, bands;

  DEVICE void operator()(Index task) const {
    int slice = int(task), slot = threadIdx.x;
    const int lane = team.lanes.peel(slot);
    const Point tap{first_tap(y, patches_y.peel(slice), Patch::kRows),
                    first_tap(x, patches_x.peel(slice), Patch::kColumns)};
    const int first_channel = team.groups.peel(slice) * team.lanes * V::kWidth;
    const int channel = first_channel + lane * V::kWidth;
    const bool with_bias = for_bias && tap.y == 0 && tap.x == 0;

    Patch patch{};
    Array<Values, 1> total{};
    if (slot < team.slots && channel < team.channels) {
#pragma unroll 1
      for (int band = slice * team.slots + slot; band < bands; band += slices * team.slots) {
        reread(*this).add_band(patch, total[0], with_bias, band, tap, channel);
      }
    }
    reread(*this).store(patch, total, with_bias, tap, first_channel, slice);
  }

  DEVICE void store(const Patch& patch, const Array<Values, 1>& total, bool with_bias, Point tap, int first_channel,
                    int slice) const {
    UNROLLED(r, Patch::kRows) {
      const int row = tap.y + r * y.stride;
      if (!for_weight || row >= y.kernel) continue;
      add_slots(patch.sums[r], first_channel, [&](int own, int i, S sum) {
        const int column = tap.x + i * x.stride;
        if (column < x.kernel) partials.of_weight(slice)[(Index(own) * y.kernel + row) * x.kernel + column] = sum;
      });
    }
    if (!with_bias) return;
    add_slots(total, first_channel, [&](int own, int, S sum) { partials.of_bias(slice)[own] = sum; });
  }

  static DEVICE int first_tap(const Walk& axis, int patch, int length) {
    const int phase = axis.tap_phases.peel(patch);
    return phase + patch * length * axis.stride;
  }

  DEVICE void add_band(Patch& patch, Values& total, bool with_bias, int band, Point tap, int channel) const {
    int sample = band;
    const Point corner = peel_patch(y, x, sample);
    const Point size{lesser(y.targets_from(corner.y), y.run), lesser(x.targets_from(corner.x), Patch::kTaps)};
    const Point taps{lesser(y.taps_from(tap.y), Patch::kRows), lesser(x.taps_from(tap.x), Patch::kColumns)};
    const Point first{y.source(corner.y, tap.y), x.source(corner.x, tap.x)};
    const Interval rows = y.inside(first.y, size.y + taps.y - 1);
    const Interval columns = x.inside(first.x, for_weight ? greater(size.x + taps.x - 1, 0) : 0);
    const Interval met = with_bias ? Interval{0, size.y} : Patch::rows_that_meet(rows, size.y);
    if (met.begin >= met.end || (columns.begin == columns.end && !with_bias)) return;

    const V origin = input.at(sample, first, multiplier.quotient(channel));
    const Lines<V, Patch::kTaps> grads(grad, grad.at(sample, corner, channel), met.begin, met, {0, size.x});
    patch.add(Lines<V, Patch::kLine>(input, origin, met.begin, rows, columns),
              SummedLines<V, Patch::kTaps>{grads, total}, met.end - met.begin, size.x);
  }

  // Calls put(channel, i, sum) once for the sum of each values[i] over the block's slots.
  template <int N, class Put>
  DEVICE void add_slots(const Array<Values, N>& values, int first_channel, Put put) const {
    UNROLLED(i, N)
      UNROLLED(c, V::kWidth) shared<S>()[(i * V::kWidth + c) * kThreads + threadIdx.x] = values[i][c];
    __syncthreads();
#pragma unroll 1
    for (int item = threadIdx.x; item < N * V::kWidth * team.lanes; item += kThreads) {
      int value = item;
      const int lane = team.lanes.peel(value);
      S sum = 0;
#pragma unroll 2
      for (int slot = 0; slot < team.slots; ++slot) sum += shared<S>()[value * kThreads + slot * team.lanes + lane];
      const int channel = first_channel + lane * V::kWidth + value % V::kWidth;
      if (channel < team.channels) put(channel, value / V::kWidth, sum);
    }
    __syncthreads();  // the next values may take their place
  }
};

}  // namespace accelops::depthwise_conv2d
