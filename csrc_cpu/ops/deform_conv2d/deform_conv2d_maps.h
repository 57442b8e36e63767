// The input, or the sums of its gradient, as a channels-last map of T for each sample and group of offsets.
#pragma once

#include "bilinear.h"
#include "deform_conv2d.h"

namespace accelops::deform_conv2d {

template <class T>
class Maps {
 public:
  // The maps are the tensor's own memory if that will do, and otherwise a copy in workspace. It may be absent.
  Maps(const Problem<T>& problem, const Tensor& tensor)
      : problem_(problem), tensor_(tensor), staged_(tensor && !serves(tensor)), data_(static_cast<T*>(tensor.data)) {
    const Index depth = problem.depth, row = problem.x.size * depth, map = problem.y.size * row;
    if (staged_) {
      strides_ = {problem.offset_groups * map, map, row, depth};
    } else {
      strides_ = {tensor.strides[0], depth * tensor.strides[1], tensor.strides[2], tensor.strides[3]};
    }
  }

  explicit operator bool() const { return bool(tensor_); }
  bool staged() const { return staged_; }
  Index workspace() const { return staged_ ? round_up(tensor_.elements(), kCacheLine) : 0; }
  void lie_at(T* workspace) { data_ = staged_ ? workspace : data_; }

  // One map, cut to `rows`.
  template <class U>
  bilinear::Map<U> of(Index n, Index offset_group, Range rows) const {
    return {data_ + n * strides_[0] + offset_group * strides_[1], strides_[2], strides_[3], rows, problem_.x.whole()};
  }

  // Some rows of one map, as a tile of `memory()`. They may lie outside it.
  Tile tile(Index n, Index offset_group, Range ys, Range xs) const {
    const Index origin = n * strides_[0] + offset_group * strides_[1] + ys.begin * strides_[2] + xs.begin * strides_[3];
    return {origin, ys.size(), strides_[2], xs.size() * problem_.depth, 1};
  }

  Tensor memory() const {
    Tensor memory = tensor_;
    memory.data = data_;
    memory.dtype = kDtype<T>;
    return memory;
  }

  // The maps are copied and cleared in runs of pixels, for all channels.
  static Index runs(const Problem<T>& problem) {
    return problem.batch * problem.y.size * ceil_div(problem.x.size, kRunPixels);
  }

  // These two do nothing unless the maps are staged.
  void read(Index run) const {
    if (staged_)
      each_square<Way::kIn>(run, [&](const Tile& tile, T* to, Index pitch) { tensor_.read(tile, to, pitch); });
  }
  void write(Index run) const {
    if (staged_)
      each_square<Way::kOut>(run, [&](const Tile& tile, T* from, Index pitch) { tensor_.write(tile, from, pitch); });
  }

  // A gradient that is not staged is dense, so its pixels are adjacent too.
  void clear(Index index) const {
    const Run run = run_at(index);
    for (Index channel = 0; channel < problem_.channels; channel += problem_.depth) {
      std::fill_n(pixel(run, channel), run.xs.size() * problem_.depth, 0);
    }
  }

 private:
  static constexpr Index kRunPixels = 64;
  enum class Way { kIn, kOut };

  struct Run {
    Index n, y;
    Range xs;
  };

  bool serves(const Tensor& tensor) const {
    const bool one_map = problem_.depth == problem_.channels && tensor.strides[1] == 1;
    return tensor.holds<T>() && (one_map || problem_.channels == 1);
  }

  Run run_at(Index index) const {
    const Index width = problem_.x.size, count = ceil_div(width, kRunPixels);
    const Range xs = piece(width, count, peel(index, count));
    const Index y = peel(index, problem_.y.size);
    return {index, y, xs};
  }

  // The run's first pixel, in the map of the group that starts at this channel.
  T* pixel(const Run& run, Index channel) const {
    const Index group = channel / problem_.depth;
    const Index place = run.n * strides_[0] + group * strides_[1] + run.y * strides_[2] + run.xs.begin * strides_[3];
    return data_ + place;
  }

  // Calls move(tile, buffer, pitch) for the run's channels. Groups that are thinner than a vector go through a buffer
  // together, since only whole vectors are transposed in registers.
  template <Way way, class F>
  void each_square(Index index, F move) const {
    const Run run = run_at(index);
    const Index depth = problem_.depth;
    const Index together = depth < kLanes<T> ? round_up(kLanes<T>, depth) : depth;
    each_piece({0, problem_.channels}, together, [&](Range channels) {
      const Index origin = tensor_.at(run.n, channels.begin, run.y, run.xs.begin);
      const Tile tile{origin, run.xs.size(), tensor_.strides[3], channels.size(), tensor_.strides[1]};
      if (channels.size() == depth) return move(tile, pixel(run, channels.begin), depth);
      constexpr Index kPitch = 2 * kLanes<T>;
      T buffer[kRunPixels * kPitch];
      buffer[0] = 0;  // GCC cannot see that `copy` fills it.
      if (way == Way::kIn) move(tile, buffer, kPitch);
      for (Index channel = channels.begin; channel < channels.end; channel += depth) {
        T* const in_map = pixel(run, channel);
        T* const in_buffer = buffer + (channel - channels.begin);
        if (way == Way::kIn) copy(in_buffer, kPitch, in_map, depth, run.xs.size());
        if (way == Way::kOut) copy(in_map, depth, in_buffer, kPitch, run.xs.size());
      }
      if (way == Way::kOut) move(tile, buffer, kPitch);
    });
  }

  void copy(const T* from, Index from_pitch, T* to, Index to_pitch, Index pixels) const {
    each_width<bilinear::Channels, T, 1>(problem_.depth, [&](auto width, Index channel) ACCELOPS_LAMBDA {
      using V = typename decltype(width)::V;
      for (Index i = 0; i < pixels; ++i)
        store(to + i * to_pitch + channel, load_as<V>(from + i * from_pitch + channel));
    });
  }

  const Problem<T>& problem_;
  const Tensor tensor_;
  const bool staged_;
  T* data_;
  std::array<Index, 4> strides_;  // These are of a sample, a map, a row and a pixel.
};

}  // namespace accelops::deform_conv2d
