// DCNv3's passes, and its entry points.
//
// The output and the taps' gradients are gathers, so any thread takes any block. The input's gradient is a scatter:
// there a task owns a band of its rows, for some of the groups, and goes through every block that reaches the band in
// a fixed order. That needs no atomics and no copy per thread, and gives the same bits on every run.
#include "dcnv3_block.h"
#include "ops/dcnv3/arguments.h"
#include "staging.h"

namespace accelops::dcnv3 {

using bilinear::direct;

template <class T>
Map<T> sample_of(const Tensor& map, Index n, Range rows) {
  return {static_cast<T*>(map.data) + map.at(n), map.strides[1], map.strides[2], rows, {0, map.shape[2]}};
}

template <class T>
struct Output {
  Block<T> block;
  const Tensor& input;
  const Part& output;

  void operator()(Index index) {
    if (!block.select(index)) return;
    const Range rows = block.problem.y.whole();
    const Map<const T> map = sample_of<const T>(input, block.n, rows);
    block.read_taps();
    block.look_ahead(input, output);
    T* features = block.target(output, block.feature_buffer);
    gather<false>(map, rows, features);
    if (!block.finite(features)) gather<true>(map, rows, features);
    block.write(output, features);
  }

  template <bool Guarded>
  ACCELOPS_NOINLINE void gather(const Map<const T> map, Range rows, T* features) {
    block.template weigh<Guarded>(map, rows);
    block.each_unit(
        features, [&, taps = block.taps()](auto width, Index channel, Range range, T* sums) ACCELOPS_LAMBDA {
          width.template gather<Guarded>([&](auto body) ACCELOPS_LAMBDA { body(map, range); }, channel, taps, sums);
        });
  }
};

template <class T>
struct GradTaps {
  Block<T> block;
  const Tensor& input;
  const Part &grad_output, &grad_offset, &grad_mask;
  Buffer<T> dots{4 * block.capacity};

  void operator()(Index index) {
    if (!block.select(index)) return;
    const Problem& problem = block.problem;
    const Range rows = problem.y.whole();
    const Map<const T> map = sample_of<const T>(input, block.n, rows);
    block.read_taps();
    block.locate(rows, [&, taps = block.taps()](Index tap, const Cells<T>& ys, const Cells<T>& xs)
                           ACCELOPS_LAMBDA { taps.place(tap, ys, xs, map); });
    block.look_ahead(input, grad_output);
    block.look_ahead(grad_offset);
    block.look_ahead(grad_mask);
    dot(map, block.read(grad_output, block.feature_buffer));

    // In the buffers, each vector's gradients take the place of its offsets and masks.
    T* grad_offsets = block.target(grad_offset, block.offset_buffer);
    T* grad_masks = block.target(grad_mask, block.mask_buffer);
    const T scale = T(problem.scale), *sums = dots, *masks = block.masks;
    block.locate(rows, [&](Index tap, const Cells<T>& ys, const Cells<T>& xs) ACCELOPS_LAMBDA {
      const auto grads = bilinear::tap_gradients<T>(sums + 4 * tap, ys, xs, load(masks + tap) * scale);
      store_zipped(grad_offsets + 2 * tap, grads.x, grads.y);
      store(grad_masks + tap, grads.mask);
    });
    block.write_taps({grad_offset, grad_mask}, grad_offsets, grad_masks);
  }

  ACCELOPS_NOINLINE void dot(const Map<const T> map, const T* features) {
    T* sums = dots;
    std::fill_n(sums, 4 * block.count, 0);
    block.each_unit(features, [&, taps = block.taps()](auto width, Index channel, Range range, const T* grad)
                                  ACCELOPS_LAMBDA { width.dot(map, channel, taps, range, grad, sums); });
  }
};

// The rows of the input that one row of outputs may read. Sides are below 2^24.
struct Reach {
  int32_t first, last;
};

// Bounds each row's Reach from its least and greatest y offset, which costs one pass at the speed of memory.
template <class T>
struct Survey {
  static constexpr Index kRun = 2048;
  const Problem& problem;
  Reach* reaches;
  Buffer<T> offsets{kRun + kLanes<T>};

  void operator()(Index item) {
    const Part& offset = problem.offset;
    const Axis& y = problem.y;
    const Index row = item % y.outputs, n = item / y.outputs;
    Vec<T> low{}, high{};
    each_piece({0, offset.shape[3]}, kRun, [&](Range values) {
      each_piece({0, offset.shape[2]}, kRun / values.size(), [&](Range pixels) {
        const Index origin = offset.at(n, row, pixels.begin, values.begin), count = pixels.size() * values.size();
        offset.read({origin, pixels.size(), offset.strides[2], values.size(), offset.strides[3]}, &offsets[0],
                    values.size());
        store(offsets + count, Vec<T>{});
        for (Index i = 0; i < count; i += kLanes<T>) {
          const Vec<T> pairs = load(offsets + i);
          // A NaN samples nothing, so it is left out.
          low = lesser(pairs, low);
          high = greater(pairs, high);
        }
      });
    });
    T least = 0, most = 0;
    const bool pairs = offset.pitch == offset.count;  // a packed tensor has its y in any lane
    for (int i = pairs; i < kLanes<T>; i += 1 + pairs) {
      least = std::min(least, low[i]);
      most = std::max(most, high[i]);
    }
    // The taps' own arithmetic, which is monotonic.
    const auto position = [&](Index step, T offset) {
      const T distance = (T(step) + offset) * T(problem.scale);
      return y.anchor(row) + (distance == distance ? std::clamp<double>(distance, -0x1p30, 0x1p30) : 0);
    };
    const double top = position(y.from_anchor(0), least), bottom = position(y.from_anchor(y.kernel - 1), most);
    reaches[item] = {int32_t(std::min(top, bottom)) - 1, int32_t(std::max(top, bottom)) + 1};
  }
};

// How the input's gradient is cut into tasks. Neighbouring bands place some of the same taps, so tall bands come
// first, then groups of whole cache lines, and thin bands last.
struct Owners {
  Index groups, bands = 1;

  Owners(const Problem& problem, const Launch& launch) : groups(Blocking(problem, problem.groups).groups) {
    const auto enough = [&] { return launch.balanced(problem.batch * (problem.groups / groups) * bands); };
    const auto fewer = [&] { return divisor(problem.groups, groups - 1); };
    while (!enough() && problem.y.size / (bands + 1) >= 64) ++bands;
    while (!enough() && groups > 1 && fewer() * problem.depth * sizeof(float) >= kCacheLine) groups = fewer();
    while (!enough() && bands < problem.y.size) ++bands;
  }
};

template <class T>
class GradInput {
 public:
  // `sums` is the gradient itself if that holds T, or else workspace of its shape. `reaches` is null for one band.
  GradInput(const Problem& problem, const Blocking& blocking, Index bands, const Reach* reaches,
            const Part& grad_output, const Tensor& grad_input, const Tensor& sums)
      : block_(problem, blocking),
        bands_(bands),
        reaches_(reaches),
        grad_output_(grad_output),
        grad_input_(grad_input),
        sums_(sums),
        lists_(2 * block_.capacity, Uncleared{}),
        units_(block_.capacity, Uncleared{}) {
    const Index taps = problem.taps, groups = blocking.groups, depth = problem.depth;
    for (Index pixel = 0; pixel < blocking.pixels; ++pixel) {
      for (Index group = 0; group < groups; ++group) {
        const Index unit = pixel * groups + group;
        std::fill_n(units_ + unit * taps, taps, Unit{group * depth, unit * depth});
        for (Index tap = 0; tap < taps; ++tap) all_[(pixel * taps + tap) * groups + group] = unit * taps + tap;
      }
    }
  }

  void operator()(Index task) {
    const Problem& problem = block_.problem;
    const Blocking& blocking = block_.blocking;
    const Range band = piece(problem.y.size, bands_, peel(task, bands_));
    const Index blocks = blocking.per_chunk(problem), first = task * blocks;
    const Index width = blocking.groups * problem.depth;
    const Index channel = peel(task, blocking.chunks) * width;
    const Index n = task;
    const Tile owned{sums_.at(n, band.begin, 0, channel), band.size() * problem.x.size, problem.channels(), width, 1};
    sums_.clear(owned);

    const Map<T> map = sample_of<T>(sums_, n, band);
    for (Index index = first; index < first + blocks; ++index) {
      if (!block_.select(index)) continue;
      bool inside = true;  // whether the band holds all the rows that the block reaches
      if (reaches_) {
        const Reach reach = reaches_[n * problem.y.outputs + block_.row];
        if (reach.last < band.begin || reach.first >= band.end) {
          index += blocking.runs - 1;
          continue;
        }
        inside = reach.first >= band.begin && reach.last < band.end;
      }
      block_.read_taps();
      inside ? block_.template weigh<false>(map, band) : block_.template weigh<true>(map, band);
      const Index count = inside ? block_.count : list_live(), *list = inside ? all_ : live_;
      if (!count) continue;
      const T* grad = block_.read(grad_output_, block_.feature_buffer);
      block_.look_ahead(sums_, grad_output_);
      if (!block_.finite(grad) || !all_finite(block_.masks, block_.count)) {
        if (inside) block_.template weigh<true>(map, band);
        scatter<true>(map, channel, grad, list, count);
      } else if (inside && !kGroupsTakeTurns) {
        scatter_in_order(map, grad);
      } else {
        scatter<false>(map, channel, grad, list, count);
      }
    }
    if (sums_.data != grad_input_.data)
      grad_input_.write(owned, static_cast<T*>(sums_.data) + owned.origin, owned.row_stride);
  }

 private:
  struct Unit {
    Index channel, features;  // where a tap's group starts in the block's groups, and in its features
  };

  // With AVX-512 a tap is so quick that the next one of its group would often wait for its stores. With narrower
  // vectors, following a list costs more than that wait.
  static constexpr bool kGroupsTakeTurns = ACCELOPS_VECTOR_BYTES == 64;

  ACCELOPS_NOINLINE void scatter_in_order(const Map<T> map, const T* features) {
    block_.each_unit(features,
                     [&, taps = block_.taps()](auto width, Index channel, Range range, const T* grad) ACCELOPS_LAMBDA {
                       const bilinear::Corners<T> corners(map, channel);
                       for (Index tap = range.begin; tap < range.end; ++tap)
                         width.template scatter<false>(corners, 0, taps, tap, grad);
                     });
  }

  // Lists the taps that touch the band, without a branch.
  Index list_live() {
    const Int<T>* reads = block_.taps().reads;
    Index *live = live_, count = 0;
    for (Index tap = 0, end = block_.count; tap < end; ++tap) {
      live[count] = tap;
      count += reads[tap] != 0;
    }
    return count;
  }

  template <bool Guarded>
  ACCELOPS_NOINLINE void scatter(const Map<T> map, Index first_channel, const T* grad, const Index* list, Index count) {
    const bilinear::Taps<T> taps = block_.taps();
    const Unit* units = units_;
    each_width<bilinear::Channels, T, 4>(block_.problem.depth, [&](auto width, Index channel) ACCELOPS_LAMBDA {
      const T* features = grad + channel;
      const bilinear::Corners<T> corners(map, first_channel + channel);
      each_piece({0, count}, ceil_div(count, block_.blocking.pixels), [&](Range run) ACCELOPS_LAMBDA {
        block_.lookahead.step();
        for (Index i = run.begin; i < run.end; ++i) {
          const Unit unit = units[list[i]];
          width.template scatter<Guarded>(corners, unit.channel, taps, list[i], features + unit.features);
        }
      });
    });
  }

  Block<T> block_;
  const Index bands_;
  const Reach* reaches_;
  const Part& grad_output_;
  const Tensor &grad_input_, &sums_;
  Buffer<Index> lists_;
  // In the list of all taps the groups take turns.
  Index *const all_ = lists_, *const live_ = lists_ + block_.capacity;
  Buffer<Unit> units_;
};

template <class T>
bool sample(Launch& launch, const Problem& problem, const Tensor& result) {
  const bool staged = !direct<T>(problem.input);
  launch.workspace<char>(staged * bilinear::staged_bytes<T>(problem.input));
  launch.expect_work(problem.multiply_adds());
  const Tensor input = staged ? bilinear::staged_copy<T>(launch, problem.input) : problem.input;
  const Part output(result, problem.depth);
  const Blocking blocking(problem, problem.groups);
  launch.parallel_runs(blocking.count(problem), [&] { return Output<T>{{problem, blocking}, input, output}; });
  return staged;
}

template <class T>
bool gradients(Launch& launch, const Problem& problem, const Tensor& grad, const Tensor& grad_input,
               const TapValues& grads) {
  const Part grad_output(grad, problem.depth), &grad_offset = grads.offset, &grad_mask = grads.mask;
  launch.expect_work(problem.multiply_adds());
  const Owners owners(problem, launch);

  // The staged input and the sums of its gradient take turns in one piece of workspace.
  const bool grad_taps = grad_offset || grad_mask;
  const bool staged = (grad_taps && !direct<T>(problem.input)) || (grad_input && !direct<T>(grad_input));
  const Index map_bytes = staged * bilinear::staged_bytes<T>(problem.input);
  const Index surveyed = grad_input && owners.bands > 1 ? problem.batch * problem.y.outputs : 0;
  char* const workspace = launch.workspace<char>(map_bytes + surveyed * sizeof(Reach));

  if (grad_taps) {
    const Tensor input = direct<T>(problem.input) ? problem.input : bilinear::staged_copy<T>(launch, problem.input);
    const Blocking blocking(problem, problem.groups);
    launch.parallel_runs(blocking.count(problem),
                         [&] { return GradTaps<T>{{problem, blocking}, input, grad_output, grad_offset, grad_mask}; });
  }
  if (grad_input) {
    const Tensor sums = direct<T>(grad_input) ? grad_input : bilinear::staging<T>(launch, grad_input);
    const Blocking blocking(problem, owners.groups);
    Reach* reaches = surveyed ? reinterpret_cast<Reach*>(workspace + map_bytes) : nullptr;
    if (surveyed) launch.parallel_runs(surveyed, [&] { return Survey<T>{problem, reaches}; });
    launch.parallel(problem.batch * blocking.chunks * owners.bands, [&] {
      return GradInput<T>(problem, blocking, owners.bands, reaches, grad_output, grad_input, sums);
    });
  }
  return staged;
}

template bool sample<float>(Launch&, const Problem&, const Tensor&);
template bool sample<double>(Launch&, const Problem&, const Tensor&);
template bool gradients<float>(Launch&, const Problem&, const Tensor&, const Tensor&, const TapValues&);
template bool gradients<double>(Launch&, const Problem&, const Tensor&, const Tensor&, const TapValues&);

static TapValues separate(const Inputs& arguments, const Tensor& offset, const Tensor& mask) {
  const Index taps = count_taps(arguments);
  return {{offset, 2 * taps}, {mask, taps}};
}

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Problem problem(arguments, separate(arguments, arguments.offset, arguments.mask));
  return sample<T>(launch, problem, arguments.output) ? "dcnv3_staged" : "dcnv3_direct";
}

template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Problem problem(arguments, separate(arguments, arguments.offset, arguments.mask));
  const TapValues grads = separate(arguments, arguments.grad_offset, arguments.grad_mask);
  const bool staged = gradients<T>(launch, problem, arguments.grad_output, arguments.grad_input, grads);
  return staged ? "dcnv3_backward_staged" : "dcnv3_backward_direct";
}

}  // namespace accelops::dcnv3

ACCELOPS_ENTRY_POINTS(dcnv3)
