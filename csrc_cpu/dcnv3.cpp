// DCNv3. A block is a few neighbouring outputs of one row, for some of the groups: its taps are placed a vector at a
// time (`bilinear.h`), and then walked across the channels.
//
// The output and the taps' gradients are gathers, so any thread takes any block. The input's gradient is a scatter:
// there a task owns a band of its rows, for some of the groups, and goes through every block that reaches the band in
// a fixed order. That needs no atomics and no copy per thread, and gives the same bits on every run.
#include <limits>

#include "bilinear.h"
#include "tensor.h"

namespace accelops::dcnv3 {

using bilinear::Cells;
using bilinear::Map;

constexpr Index kBlockTaps = 288;  // a block's arrays then leave most of L1 to the map

struct Axis {
  Index size, outputs, kernel, stride, padding, dilation;

  Range whole() const { return {0, size}; }
  Index centre() const { return dilation * (kernel - 1) / 2; }
  Index anchor(Index output) const { return output * stride - padding + centre(); }
};

struct Problem {
  Tensor input, offset, mask;
  Axis y, x;
  Index batch, groups, depth, taps;
  bool remove_center;
  double scale;

  Problem(const accelops_call& call, int first)
      : input(call, first),
        offset(call, first + 1),
        mask(call, first + 2),
        y(axis(call, 0)),
        x(axis(call, 1)),
        batch(input.shape[0]),
        groups(call.integers[8]),
        depth(input.shape[3] / groups),
        taps(mask.shape[3] / groups),
        remove_center(call.integers[9]),
        scale(call.reals[0]) {}

  Index channels() const { return groups * depth; }
  Index sample_size() const { return y.size * x.size * channels(); }
  double multiply_adds() const {
    return 4.0 * batch * y.outputs * x.outputs * groups * taps * std::max<Index>(depth, 8);
  }

 private:
  Axis axis(const accelops_call& call, int i) const {
    const int64_t* option = call.integers + i;
    return {input.shape[1 + i], offset.shape[1 + i], option[0], option[2], option[4], option[6]};
  }
};

// The largest divisor of `whole` up to `most`, or 1.
inline Index divisor(Index whole, Index most) {
  for (Index size = std::min(whole, most); size > 1; --size) {
    if (whole % size == 0) return size;
  }
  return 1;
}

// The shape of the blocks.
struct Blocking {
  Index groups, pixels;  // in a block
  Index chunks, runs;    // blocks across the groups, and along a row

  Blocking(const Problem& problem, Index most_groups)
      : groups(divisor(problem.groups, std::min(most_groups, kBlockTaps / problem.taps))),
        chunks(problem.groups / groups) {
    const Index fitting = std::min(kBlockTaps / (groups * problem.taps), 4096 / (groups * problem.depth));
    runs = ceil_div(problem.x.outputs, std::max<Index>(fitting, 1));
    pixels = ceil_div(problem.x.outputs, runs);
  }
};

template <class T>
class Block {
 public:
  Block(const Problem& problem, const Blocking& blocking)
      : problem_(problem),
        blocking_(blocking),
        capacity_(round_up(blocking.pixels * blocking.groups * problem.taps, kLanes<T>)),
        taps_(capacity_),
        steps_(2 * capacity_),
        columns_(capacity_),
        offsets_(2 * capacity_),
        masks_(capacity_),
        features_(blocking.pixels * blocking.groups * problem.depth) {
    const Axis &y = problem.y, &x = problem.x;
    Index tap = 0;
    for (Index i = 0; i < x.kernel; ++i) {
      for (Index j = 0; j < y.kernel; ++j) {
        if (problem.remove_center && i == x.kernel / 2 && j == y.kernel / 2) continue;
        steps_[tap] = T(j * y.dilation - y.centre()), steps_[capacity_ + tap++] = T(i * x.dilation - x.centre());
      }
    }
    for (; tap < capacity_; ++tap) {
      steps_[tap] = steps_[tap - problem.taps], steps_[capacity_ + tap] = steps_[capacity_ + tap - problem.taps];
    }
    const Index per_pixel = blocking.groups * problem.taps;
    for (Index i = 0; i < blocking.pixels; ++i) std::fill_n(columns_ + i * per_pixel, per_pixel, i * x.stride);
  }

  static Index count(const Problem& problem, const Blocking& blocking) {
    return problem.batch * problem.y.outputs * blocking.runs * blocking.chunks;
  }

  void select(Index index) {
    const Index chunk = peel(index, blocking_.chunks), run = peel(index, blocking_.runs);
    const Index row = peel(index, problem_.y.outputs);
    select(index, row, run, chunk);
  }

  void select(Index n, Index row, Index run, Index chunk) {
    n_ = n, row_ = row, column_ = run * blocking_.pixels, group_ = chunk * blocking_.groups;
    pixels_ = std::min(blocking_.pixels, problem_.x.outputs - column_);
    count_ = pixels_ * blocking_.groups * problem_.taps;
    read(problem_.offset, 2 * problem_.taps, offsets_);
  }

 protected:
  // The block's part of a tensor with `per_group` values for each pixel and group.
  Tile tile(const Tensor& tensor, Index per_group) const {
    const Index origin = tensor.at(n_, row_, column_, group_ * per_group);
    return {origin, pixels_, tensor.strides[2], blocking_.groups * per_group, tensor.strides[3]};
  }
  void read(const Tensor& tensor, Index per_group, T* buffer) const {
    tensor.read(tile(tensor, per_group), buffer, blocking_.groups * per_group);
  }
  void write(const Tensor& tensor, Index per_group, const T* buffer) const {
    tensor.write(tile(tensor, per_group), buffer, blocking_.groups * per_group);
  }

  // Calls body(tap, ys, xs) for each vector of taps, on a map cut to `rows`.
  template <class F>
  ACCELOPS_INLINE void locate(Range rows, F body) const {
    const T scale = T(problem_.scale), *offsets = offsets_, *steps = steps_;
    const Int<T>*columns = columns_, top = problem_.y.anchor(row_), left = problem_.x.anchor(column_);
    const Range width = problem_.x.whole();
    for (Index tap = 0, count = count_, capacity = capacity_; tap < count; tap += kLanes<T>) {
      const Vec<T> low = load(offsets + 2 * tap), high = load(offsets + 2 * tap + kLanes<T>);
      const Vec<T> dy = rounded((load(steps + tap) + shuffle<Unzip<1>>(low, high)) * scale);
      const Vec<T> dx = rounded((load(steps + capacity + tap) + shuffle<Unzip<0>>(low, high)) * scale);
      body(tap, bilinear::locate<T>(IntVec<T>{} + top, dy, rows),
           bilinear::locate<T>(load(columns + tap) + left, dx, width));
    }
  }

  void weigh(Range rows) {
    read(problem_.mask, problem_.taps, masks_);
    const bilinear::Taps<T> taps = taps_.view();
    const T* masks = masks_;
    locate(rows, [&](Index tap, const Cells<T>& ys, const Cells<T>& xs) ACCELOPS_LAMBDA {
      taps.place(tap, ys, xs);
      taps.weigh(tap, ys, xs, load(masks + tap));
    });
  }

  // Calls body(width, the map's channel, the first tap, the features) for each pixel, group and run of channels.
  template <class F>
  ACCELOPS_INLINE void each_unit(F body) const {
    const Index depth = problem_.depth, taps = problem_.taps, groups = blocking_.groups, count = count_;
    const Index first = group_ * depth;
    bilinear::each_width<T>(depth, [&](auto width, Index channel) ACCELOPS_LAMBDA {
      T* features = features_ + channel;
      for (Index tap = 0, group = 0; tap < count; tap += taps, features += depth) {
        body(width, first + group * depth + channel, tap, features);
        if (++group == groups) group = 0;
      }
    });
  }

  bool features_finite() const { return all_finite(&features_[0], pixels_ * blocking_.groups * problem_.depth); }

  const Problem& problem_;
  const Blocking& blocking_;
  const Index capacity_;
  bilinear::TapBuffer<T> taps_;
  Buffer<T> steps_;         // each tap's y from the centre, then each one's x
  Buffer<Int<T>> columns_;  // each tap's anchor, from the block's first
  Buffer<T> offsets_, masks_, features_;
  Index n_ = 0, row_ = 0, column_ = 0, group_ = 0, pixels_ = 0, count_ = 0;
};

// The input with channels of T side by side: the tensor itself where it is that already, or else a copy in workspace.
// Each pixel is read 4 * taps times, so converting it once is cheaper than converting on the way.
template <class T>
class Source {
 public:
  static bool in_place(const Problem& problem) { return problem.input.as<T>() && problem.input.strides[3] == 1; }
  static Index workspace(const Problem& problem) { return problem.batch * problem.sample_size() * sizeof(T); }

  Source(Launch& launch, const Problem& problem) : problem_(problem) {
    const Tensor& input = problem.input;
    if (in_place(problem)) {
      data_ = input.as<T>(), std::copy_n(input.strides, 3, strides_);
      return;
    }
    T* copy = static_cast<T*>(launch.call.workspace);
    const Index channels = problem.channels(), width = problem.x.size, runs = ceil_div(width, 64);
    data_ = copy, strides_[0] = problem.sample_size(), strides_[1] = width * channels, strides_[2] = channels;
    launch.parallel_runs(problem.batch * problem.y.size * runs, [&] {
      return [&](Index item) {
        const Range run = piece(width, runs, peel(item, runs));
        const Index origin = input.at(item / problem.y.size, item % problem.y.size, run.begin);
        const Tile tile{origin, run.size(), input.strides[2], channels, input.strides[3]};
        input.read(tile, copy + (item * width + run.begin) * channels, channels);
      };
    });
  }

  Map<const T> sample(Index n) const {
    return {data_ + n * strides_[0], strides_[1], strides_[2], problem_.y.whole(), problem_.x.whole()};
  }

 private:
  const Problem& problem_;
  const T* data_;
  Index strides_[3];
};

template <class T>
class Output : Block<T> {
 public:
  Output(const Problem& problem, const Blocking& blocking, const Source<T>& source, const Tensor& output)
      : Block<T>(problem, blocking), source_(source), output_(output) {}

  void operator()(Index index) {
    this->select(index);
    this->weigh(this->problem_.y.whole());
    gather<false>();
    if (!this->features_finite()) gather<true>();
    this->write(output_, this->problem_.depth, this->features_);
  }

 private:
  template <bool Guarded>
  __attribute__((noinline)) void gather() {
    const Map<const T> map = source_.sample(this->n_);
    const auto taps = this->taps_.view();
    const Index count = this->problem_.taps;
    this->each_unit([&](auto width, Index channel, Index tap, T* output)
                        ACCELOPS_LAMBDA { width.template gather<Guarded>(map, channel, taps, tap, count, output); });
  }

  const Source<T>& source_;
  const Tensor& output_;
};

template <class T>
class GradTaps : Block<T> {
 public:
  GradTaps(const Problem& problem, const Blocking& blocking, const Source<T>& source, const Tensor& grad_output,
           const Tensor& grad_offset, const Tensor& grad_mask)
      : Block<T>(problem, blocking),
        source_(source),
        grad_output_(grad_output),
        grad_offset_(grad_offset),
        grad_mask_(grad_mask),
        dots_(4 * this->capacity_) {}

  void operator()(Index index) {
    const Problem& problem = this->problem_;
    this->select(index);
    this->read(grad_output_, problem.depth, this->features_);
    this->read(problem.mask, problem.taps, this->masks_);
    const auto taps = this->taps_.view();
    this->locate(problem.y.whole(),
                 [&](Index tap, const Cells<T>& ys, const Cells<T>& xs) ACCELOPS_LAMBDA { taps.place(tap, ys, xs); });
    dot();
    // Each vector's gradients take the place of its offsets and masks.
    T *offsets = this->offsets_, *masks = this->masks_, *dots = dots_;
    const T scale = T(problem.scale);
    this->locate(problem.y.whole(), [&](Index tap, const Cells<T>& ys, const Cells<T>& xs) ACCELOPS_LAMBDA {
      const auto grads = bilinear::tap_gradients<T>(dots + 4 * tap, ys, xs, load(masks + tap) * scale);
      store(offsets + 2 * tap, shuffle<Zip<0>>(grads.x, grads.y));
      store(offsets + 2 * tap + kLanes<T>, shuffle<Zip<1>>(grads.x, grads.y));
      store(masks + tap, grads.mask);
    });
    if (grad_offset_) this->write(grad_offset_, 2 * problem.taps, offsets);
    if (grad_mask_) this->write(grad_mask_, problem.taps, masks);
  }

 private:
  __attribute__((noinline)) void dot() {
    const Map<const T> map = source_.sample(this->n_);
    const auto taps = this->taps_.view();
    const Index count = this->problem_.taps;
    T* dots = dots_;
    std::fill_n(dots, 4 * this->count_, 0);
    this->each_unit([&](auto width, Index channel, Index tap, const T* grad)
                        ACCELOPS_LAMBDA { width.dot(map, channel, taps, tap, count, grad, dots); });
  }

  const Source<T>& source_;
  const Tensor &grad_output_, &grad_offset_, &grad_mask_;
  Buffer<T> dots_;
};

// The rows of the input that one row of outputs reads. Sides are below 2^29.
struct Reach {
  int32_t first, last;
};

template <class T>
class Survey : Block<T> {
 public:
  Survey(const Problem& problem, const Blocking& blocking, Reach* reaches)
      : Block<T>(problem, blocking), reaches_(reaches) {}

  void operator()(Index row) {
    const Index blocks = this->blocking_.runs * this->blocking_.chunks;
    const IntVec<T> none = IntVec<T>{} + std::numeric_limits<int32_t>::max();
    IntVec<T> first = none, last = -none;
    for (Index block = 0; block < blocks; ++block) {
      this->select(row * blocks + block);
      // Lanes past the block's end hold older offsets. They can widen the reach, which changes no sum.
      this->locate(this->problem_.y.whole(), [&](Index, const Cells<T>& ys, const Cells<T>&) ACCELOPS_LAMBDA {
        const IntVec<T> read = ys.read[0] | ys.read[1];
        first = read & (ys.first < first) ? ys.first : first, last = read & (ys.first > last) ? ys.first : last;
      });
    }
    Reach reach{int32_t(first[0]), int32_t(last[0] + 1)};
    for (int i = 1; i < kLanes<T>; ++i) {
      reach = {std::min<int32_t>(reach.first, first[i]), std::max<int32_t>(reach.last, last[i] + 1)};
    }
    reaches_[row] = reach;
  }

 private:
  Reach* reaches_;
};

// How the input's gradient is cut into tasks. Neighbouring bands place some of the same taps, so tall bands come
// first, then groups of whole cache lines, and thin bands last.
struct Owners {
  Index groups, bands = 1;

  Owners(const Problem& problem, const Launch& launch) : groups(Blocking(problem, problem.groups).groups) {
    const auto tasks = [&] { return problem.batch * (problem.groups / groups) * bands; };
    while (!launch.balanced(tasks()) && problem.y.size / (bands + 1) >= 64) ++bands;
    while (!launch.balanced(tasks()) && groups > 1 && divisor(problem.groups, groups - 1) * problem.depth >= 16) {
      groups = divisor(problem.groups, groups - 1);
    }
    while (!launch.balanced(tasks()) && bands < problem.y.size) ++bands;
  }
};

template <class T>
class GradInput : Block<T> {
 public:
  // `sums` is the gradient itself if that holds T, or else workspace of its shape.
  GradInput(const Problem& problem, const Blocking& blocking, Index bands, const Reach* reaches,
            const Tensor& grad_output, const Tensor& grad_input, T* sums)
      : Block<T>(problem, blocking),
        bands_(bands),
        reaches_(reaches),
        grad_output_(grad_output),
        grad_input_(grad_input),
        sums_(sums),
        live_(this->capacity_),
        features_at_(this->capacity_),
        channel_at_(this->capacity_) {
    for (Index unit = 0; unit < blocking.pixels * blocking.groups; ++unit) {
      std::fill_n(features_at_ + unit * problem.taps, problem.taps, unit * problem.depth);
      std::fill_n(channel_at_ + unit * problem.taps, problem.taps, unit % blocking.groups * problem.depth);
    }
  }

  void operator()(Index task) {
    const Problem& problem = this->problem_;
    const Index chunk = peel(task, this->blocking_.chunks);
    const Range band = piece(problem.y.size, bands_, peel(task, bands_));
    const Index n = task, channels = problem.channels(), width = this->blocking_.groups * problem.depth;
    const Index origin = n * problem.sample_size() + chunk * width, row_stride = problem.x.size * channels;
    const Tile owned{origin + band.begin * row_stride, band.size() * problem.x.size, channels, width, 1};
    for (Index pixel = 0; pixel < owned.rows; ++pixel) std::fill_n(sums_ + owned.origin + pixel * channels, width, 0);

    const Map<T> map(sums_ + origin, row_stride, channels, band, problem.x.whole());
    for (Index row = 0; row < problem.y.outputs; ++row) {
      if (bands_ > 1) {
        const Reach reach = reaches_[n * problem.y.outputs + row];
        if (reach.last < band.begin || reach.first >= band.end) continue;
      }
      for (Index run = 0; run < this->blocking_.runs; ++run) {
        this->select(n, row, run, chunk);
        this->weigh(band);
        const Index count = list_live();
        if (!count) continue;
        this->read(grad_output_, problem.depth, this->features_);
        this->features_finite() ? scatter<false>(map, count) : scatter<true>(map, count);
      }
    }
    if (sums_ != grad_input_.data) grad_input_.write(owned, sums_ + owned.origin, channels);
  }

 private:
  // Lists the taps that touch the band, without a branch.
  Index list_live() {
    const Int<T>* reads = this->taps_.view().reads;
    Index *live = live_, count = 0;
    for (Index tap = 0, end = this->count_; tap < end; ++tap) live[count] = tap, count += reads[tap] != 0;
    return count;
  }

  template <bool Guarded>
  __attribute__((noinline)) void scatter(const Map<T> map, Index count) {
    const auto taps = this->taps_.view();
    const Index *live = live_, *features_at = features_at_, *channel_at = channel_at_;
    const T* features = this->features_;
    bilinear::each_width<T>(this->problem_.depth, [&](auto width, Index channel) ACCELOPS_LAMBDA {
      for (Index i = 0; i < count; ++i) {
        const Index tap = live[i];
        width.template scatter<Guarded>(map, channel_at[tap] + channel, taps, tap,
                                        features + features_at[tap] + channel);
      }
    });
  }

  const Index bands_;
  const Reach* reaches_;
  const Tensor &grad_output_, &grad_input_;
  T* sums_;
  Buffer<Index> live_, features_at_, channel_at_;
};

template <class T>
const char* forward(Launch& launch) {
  const Problem problem(launch.call, 0);
  const Tensor output(launch.call, 3);
  const bool in_place = Source<T>::in_place(problem);
  if (!launch.has_workspace(in_place ? 0 : Source<T>::workspace(problem))) return nullptr;
  launch.expect_work(problem.multiply_adds());
  const Source<T> source(launch, problem);
  const Blocking blocking(problem, problem.groups);
  launch.parallel_runs(Block<T>::count(problem, blocking),
                       [&] { return Output<T>(problem, blocking, source, output); });
  return in_place ? "dcnv3_direct" : "dcnv3_staged";
}

template <class T>
const char* backward(Launch& launch) {
  const Problem problem(launch.call, 1);
  const Tensor grad_output(launch.call, 0), grad_input(launch.call, 4), grad_offset(launch.call, 5),
      grad_mask(launch.call, 6);
  launch.expect_work(problem.multiply_adds());
  const Owners owners(problem, launch);
  const Blocking blocking(problem, problem.groups), owned(problem, owners.groups);

  // The staged input and the sums of its gradient take turns in one piece of workspace.
  const bool staged =
      ((grad_offset || grad_mask) && !Source<T>::in_place(problem)) || (grad_input && !grad_input.as<T>());
  const Index map_bytes = staged ? Source<T>::workspace(problem) : 0;
  const Index surveyed = grad_input && owners.bands > 1 ? problem.batch * problem.y.outputs : 0;
  if (!launch.has_workspace(map_bytes + surveyed * sizeof(Reach))) return nullptr;
  char* workspace = static_cast<char*>(launch.call.workspace);

  if (grad_offset || grad_mask) {
    const Source<T> source(launch, problem);
    launch.parallel_runs(Block<T>::count(problem, blocking),
                         [&] { return GradTaps<T>(problem, blocking, source, grad_output, grad_offset, grad_mask); });
  }
  if (grad_input) {
    Reach* reaches = reinterpret_cast<Reach*>(workspace + map_bytes);
    T* sums = grad_input.as<T>() ? grad_input.as<T>() : reinterpret_cast<T*>(workspace);
    if (surveyed) launch.parallel_runs(surveyed, [&] { return Survey<T>(problem, blocking, reaches); });
    launch.parallel(problem.batch * owned.chunks * owners.bands,
                    [&] { return GradInput<T>(problem, owned, owners.bands, reaches, grad_output, grad_input, sums); });
  }
  return staged ? "dcnv3_backward_staged" : "dcnv3_backward_direct";
}

ACCELOPS_EXPORT int accelops_dcnv3(accelops_call* call) {
  return run(call, [](Launch& launch, auto zero) { return forward<decltype(zero)>(launch); });
}

ACCELOPS_EXPORT int accelops_dcnv3_backward(accelops_call* call) {
  return run(call, [](Launch& launch, auto zero) { return backward<decltype(zero)>(launch); });
}

}  // namespace accelops::dcnv3
