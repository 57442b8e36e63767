// Dynamic convolution's geometry, its inner loops, and the window that each of its passes slides along a sequence.
//
// A task owns a span of steps of one sequence, for as many heads as fit L2, so that it moves through memory in long
// runs. It goes a few steps at a time and head by head, while the next steps are prefetched. The steps in reach are
// copied to a tile, since the time stride would put them all in the same cache sets.
#pragma once

#include "lookahead.h"
#include "ops/dynamic_conv1d/arguments.h"
#include "tensor.h"

namespace accelops::dynamic_conv1d {

constexpr Index kStride = 8;                        // steps at a time: each head's window comes to L1 once for them
constexpr Index kMostTaps = 128, kMostSteps = 128;  // of a tile
constexpr Index kMostChannels = 1024;               // a page of each step
constexpr Index kTileBytes = 320 << 10;             // of the window and its weights
constexpr Index kWays = 8;                          // of a set of L1
constexpr int kVectors = 8;                         // of sums, which hide the latency of a multiply-add

// `Count` vectors of `Lanes` adjacent channels.
template <class T, int Lanes, int Count>
struct Channels {
  using V = Vec<T, Lanes>;

  // sums (+)= the sum of `count` rows, each times its weight.
  static ACCELOPS_INLINE void weigh(const T* row, Index pitch, const T* weight, Index step, Index count, T* sums,
                                    bool add) {
    constexpr int kChains = Count > 4 ? 1 : 2;
    V chains[kChains][Count] = {};
    const auto tap = [&](int chain) ACCELOPS_LAMBDA {
      const T factor = *weight;
      unroll<Count>([&](int v) ACCELOPS_LAMBDA { chains[chain][v] += factor * load_as<V>(row + v * Lanes); });
      row = opaque(row + pitch);
      weight += step;
    };
    for (; count >= kChains; count -= kChains) unroll<kChains>(tap);
    if (count) tap(0);
    unroll<Count>([&](int v) ACCELOPS_LAMBDA {
      V sum = chains[0][v];
      if constexpr (kChains > 1) sum += chains[1][v];
      store(sums + v * Lanes, add ? sum + load_as<V>(sums + v * Lanes) : sum);
    });
  }

  // dots[i] += `grad` times row i, for `count` rows.
  static ACCELOPS_INLINE void dot(const T* row, Index pitch, const T* grad, Index count, T* dots) {
    V grads[Count], sums[4];
    unroll<Count>([&](int v) ACCELOPS_LAMBDA { grads[v] = opaque(load_as<V>(grad + v * Lanes)); });
    const auto four_rows = [&](T* totals, Index rows) ACCELOPS_LAMBDA {
      unroll<4>([&](int i) ACCELOPS_LAMBDA {
        sums[i] = grads[0] * load_as<V>(row);
        unroll<Count - 1>([&](int v) ACCELOPS_LAMBDA { sums[i] += grads[v + 1] * load_as<V>(row + (v + 1) * Lanes); });
        if (i + 1 < rows) row = opaque(row + pitch);
      });
      add_totals<T, Lanes>(totals, sums);
    };
    for (; count >= 4; count -= 4) {
      four_rows(dots, 4);
      row += count > 4 ? pitch : 0;
      dots += 4;
    }
    if (!count) return;
    T rest[4] = {};
    four_rows(rest, count);
    unroll<3>([&](int i) ACCELOPS_LAMBDA {
      if (i < count) dots[i] += rest[i];
    });
  }
};

// Step t of the output reads step t + k + shift of the input.
struct Problem {
  Tensor input, weight, output;  // or their gradients
  Index batch, heads, depth, taps, shift;
  bool shared;

  Problem(const Inputs& arguments, const Tensor& input, const Tensor& weight, const Tensor& output)
      : input(input),
        weight(weight),
        output(output),
        batch(input.shape[1]),
        heads(weight.shape[2]),
        depth(input.shape[2] / heads),
        taps(weight.shape[3]),
        shift(arguments.history - arguments.padding_l),
        shared(arguments.shared) {}
};

// What a task owns.
struct Block {
  Range heads, steps;
  Index b;
};

// The most that a tile holds along each axis. Several heads share a tile only if it holds all of their channels.
template <class T>
struct Split {
  Index length, taps, channels, steps, heads;

  // `length` is the number of steps to be written.
  Split(const Problem& problem, const Launch& launch, Index length)
      : length(length),
        taps(even_size(problem.taps, kMostTaps)),
        channels(std::min(problem.depth, kMostChannels * Index{sizeof(float)} / Index{sizeof(T)})) {
    // A sum that takes several chunks stays in a tile of one stride.
    steps = even_size(length, taps < problem.taps || channels < problem.depth ? kStride : kMostSteps);
    const Index per_head = rows(problem) * (channels + taps) * sizeof(T);
    heads = even_size(problem.heads,
                      channels < problem.depth ? 1 : std::min(kTileBytes / per_head, kMostChannels / channels));
    while (!launch.balanced(tasks(problem)) && heads > 1 && heads * channels > kVectors * kLanes<T>) {
      heads = even_size(problem.heads, heads - 1);
    }
    while (!launch.balanced(tasks(problem)) && steps > kStride) steps = even_size(length, steps - 1);
  }

  Index rows(const Problem& problem) const { return std::min(steps + taps - 1, problem.input.shape[0]); }
  Index runs(const Problem& problem) const { return ceil_div(problem.heads, heads); }
  Index tasks(const Problem& problem) const { return runs(problem) * problem.batch * ceil_div(length, steps); }

  Block block(const Problem& problem, Index task) const {
    const Range run = next_piece(task, problem.heads, heads);
    const Index b = peel(task, problem.batch);
    return {run, {task * steps, std::min((task + 1) * steps, length)}, b};
  }
};

// Prefetches a tile's rows in order, in as many pieces each as there are heads.
class Stream {
 public:
  Stream() = default;
  Stream(const Tensor& tensor, const Tile& tile, Index heads) {
    const Index size = tensor.element_bytes();
    if (tile.column_stride != 1 || tile.columns * size < 8 * heads) return;
    piece_ = ceil_div(tile.columns * size, heads);
    bytes_ = piece_ * heads;
    pitch_ = tile.row_stride * size;
    at_ = reinterpret_cast<uintptr_t>(tensor.data) + tile.origin * size;
    end_ = at_ + bytes_;
  }

  ACCELOPS_INLINE void step() {
    for (Index i = 0; i < piece_; i += kCacheLine) prefetch(at_ + i);
    at_ += piece_;
    if (at_ == end_) {
      end_ += pitch_;
      at_ = end_ - bytes_;
    }
  }

 private:
  uintptr_t at_ = 0, end_ = 0;
  Index piece_ = 0, bytes_ = 0, pitch_ = 0;
};

template <class T>
struct Rows {
  T* data;
  Index pitch;

  // The tile itself instead of this buffer, if it is rows of T.
  Rows or_in_place(const Tensor& tensor, const Tile& tile) const {
    if (!tensor.holds<T>() || tile.column_stride != 1 || !tile.rows) return *this;
    return {static_cast<T*>(tensor.data) + tile.origin, tile.row_stride};
  }
};

// A task's place, with the first tap of step t at step t + lead of the source.
struct Part : Block {
  Range channels, taps;
  Index lead;

  Range reach(const Tensor& source, Range targets) const {
    return Range{targets.begin + lead, targets.end + lead + taps.size() - 1}.within({0, source.shape[0]});
  }
};

template <class T>
class Slider {
 protected:
  Slider(const Problem& problem, const Split<T>& split, Index weight_rows)
      : problem_(problem),
        split_(split),
        pitch_(pitch_for<T>(split.heads * split.channels)),
        weight_pitch_(pitch_for<T>(split.heads * split.taps)),
        own_(std::min(split.steps, kStride) * pitch_, Uncleared{}),
        window_(split.rows(problem) * pitch_, Uncleared{}),
        weights_(weight_rows * weight_pitch_, Uncleared{}) {}

  Tile features(const Tensor& tensor, const Part& part, Range steps) const {
    const Index origin = tensor.at(steps.begin, part.b, part.heads.begin * problem_.depth + part.channels.begin);
    return {origin, steps.size(), tensor.strides[0], part.heads.size() * part.channels.size(), tensor.strides[2]};
  }

  // Calls body(tile, its column in a row of `weights_`) for the weights of these steps, which lie head by head.
  template <class F>
  void each_weight_tile(const Tensor& weight, const Part& part, Range steps, F body) const {
    const Index taps = part.taps.size();
    each_piece(part.heads, weight.strides[2] == taps * weight.strides[3] ? part.heads.size() : 1, [&](Range heads) {
      const Index origin = weight.at(steps.begin, problem_.shared ? 0 : part.b, heads.begin, part.taps.begin);
      body(Tile{origin, steps.size(), weight.strides[0], heads.size() * taps, weight.strides[3]},
           (heads.begin - part.heads.begin) * taps);
    });
  }

  // The steps of a tensor that a stride writes or pairs.
  Rows<T> own_rows(const Tensor& tensor, const Tile& tile) const {
    return Rows<T>{own_, pitch_}.or_in_place(tensor, tile);
  }

  // The steps of the source that a task reads. So few as fit one set of the cache, or are read once, need no copy.
  Rows<T> window_rows(const Tensor& source, const Part& part) const {
    const Rows<T> copy{window_, pitch_};
    if (part.taps.size() > kWays && part.steps.size() > 1) return copy;
    return copy.or_in_place(source, features(source, part, part.reach(source, part.steps)));
  }

  // Calls body(a stride of steps, the source's steps that it is first to reach), with those copied to `window_`.
  // `next` is the block that this thread will probably take after this one.
  template <class F>
  void slide(const Part& part, const Block& next, const Tensor& own, const Tensor& source, bool weights_of_source,
             F body) {
    const Part then{next, part.channels, part.taps, part.lead};
    const Range window = part.reach(source, part.steps);
    const bool staged = window_rows(source, part).data == window_;
    Index copied = window.begin, spilled = then.reach(source, then.steps).begin;
    // Rows that are read in place share their sets, so fewer of them are taken at a time.
    const Index stride = staged || split_.steps <= kStride ? kStride : kStride / 2;
    each_piece(part.steps, stride, [&](Range steps) {
      const Range fresh{copied, std::max(copied, part.reach(source, steps).end)};
      if (fresh.size() && staged)
        source.read(features(source, part, fresh), window_ + (copied - window.begin) * pitch_, pitch_);
      copied = fresh.end;

      const Part &own_part = steps.end < part.steps.end ? part : then, &source_part = copied < window.end ? part : then;
      const Index own_step = &own_part == &part ? steps.end : then.steps.begin;
      const Index source_step = &source_part == &part ? copied : std::exchange(spilled, spilled + stride);
      const Index heads = part.heads.size(), weight_step = weights_of_source ? source_step : own_step;
      streams_[0] = {own, features(own, own_part, {own_step, own_step}), heads};
      streams_[1] = {source, features(source, source_part, {source_step, source_step}), heads};
      const Tensor& weight = problem_.weight;
      const Part& weight_part = weights_of_source ? source_part : own_part;
      const Index origin = weight.at(weight_step, weight_part.b, weight_part.heads.begin);
      if (!problem_.shared)
        streams_[2] = {weight, {origin, 0, weight.strides[0], heads * part.taps.size(), weight.strides[3]}, heads};
      body(steps, fresh);
    });
  }

  // Calls body(width, head, its first column, step, the rows of `window_` that the step reads, their first tap).
  template <class F>
  ACCELOPS_INLINE void each_unit(const Part& part, Range steps, Range window, F body) {
    const Index channels = part.channels.size(), count = part.taps.size(), rows = window.size();
    const Index first = steps.begin + part.lead - window.begin, length = steps.size(), heads = part.heads.size();
    std::array<Stream, 3> streams = streams_;
    for (Index head = 0; head < heads; ++head) {
      each_width<Channels, T, kVectors>(channels, [&](auto width, Index channel) ACCELOPS_LAMBDA {
        for (Index t = 0; t < length; ++t) {
          if (!channel && channels >= 16) unroll<3>([&](int i) ACCELOPS_LAMBDA { streams[i].step(); });
          Range read = Range{first + t, first + t + count}.within({0, rows});
          Index tap = 0;
          if (read.size()) {
            tap = read.begin - first - t;
          } else {
            read = {0, 0};
          }
          body(width, head, head * channels + channel, t, read, tap);
        }
      });
    }
  }

  const Problem& problem_;
  const Split<T>& split_;
  const Index pitch_, weight_pitch_;
  Buffer<T> own_, window_, weights_;
  std::array<Stream, 3> streams_;
};

}  // namespace accelops::dynamic_conv1d
