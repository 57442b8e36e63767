// Depthwise convolution's passes, and its entry points.
//
// Each pass runs the one stencil of `stencil.h`, with channels in the lanes. Channels-last maps are used where they
// lie, and others are copied to canvases (`canvas.h`), a tile at a time. A task owns a tile of the output, or of the
// input's gradient. For the weight's and the bias's gradients it owns some rows of the window for a group of channels,
// in one part of the batch (`partials.h`), which is all that needs workspace. Small windows have two quicker variants,
// in `depthwise_rows.h` and `depthwise_direct.h`.
#include "depthwise_conv2d.h"

#include "depthwise_direct.h"
#include "depthwise_rows.h"
#include "partials.h"

namespace accelops::depthwise_conv2d {

template <class T>
class Pass {
 protected:
  Pass(const Problem& problem, const Tiling<T>& tiling, bool streams = false)
      : problem_(problem),
        tiling_(tiling),
        streams_(streams),
        tile_(staging(tiling.y.pixels, tiling.x.pixels)),
        source_(staging(problem.y.source_size(tiling.y.pixels, tiling.y.taps),
                        problem.x.source_size(tiling.x.pixels, tiling.x.taps))),
        taps_(tiling.y.taps, tiling.x.taps, tiling.depth, tiling.direct),
        bias_(1, 1, tiling.depth, tiling.direct) {}

  static Patch of_input(const Item& item, Range ys, Range xs) {
    return {item.n, item.channels.begin, item.channels.size(), 1, ys, xs};
  }
  // The m'th output of each of the item's channels.
  Patch of_output(const Item& item, Index m, Range ys, Range xs) const {
    return {item.n, item.channels.begin * problem_.multiplier + m, item.channels.size(), problem_.multiplier, ys, xs};
  }
  Patch of_weight(Item item, Index m, Range is = {0, 1}, Range js = {0, 1}) const {
    item.n = 0;
    return of_output(item, m, is, js);
  }

  Patch tile_patch(const Item& item, Index m) const {
    return problem_.y.transposed ? of_input(item, item.ys, item.xs) : of_output(item, m, item.ys, item.xs);
  }
  Patch source_patch(const Item& item, Index m, Range is, Range js) const {
    const Range ys = problem_.y.source(item.ys, is), xs = problem_.x.source(item.xs, js);
    return problem_.y.transposed ? of_output(item, m, ys, xs) : of_input(item, ys, xs);
  }

  // Calls body(rows, columns) for each chunk of these rows of the window; there is one, unless it is huge.
  template <class F>
  void each_chunk(Range rows, F body) const {
    each_piece(rows, tiling_.y.taps,
               [&](Range is) { each_piece({0, problem_.x.kernel}, tiling_.x.taps, [&](Range js) { body(is, js); }); });
  }

  // Queues the next item's pixels, to be fetched during this one. Rows that this one reads are in the cache by then.
  void look_ahead(const Item& item, const Item& next) {
    const Range is{0, tiling_.y.taps}, js{0, tiling_.x.taps};
    Patch fresh = source_patch(next, 0, is, js);
    if (next.n == item.n && next.channels == item.channels && next.xs == item.xs)
      fresh.ys.begin = std::max(fresh.ys.begin, problem_.y.source(item.ys, is).end);
    const Index work = item.ys.size() * item.xs.size() * ceil_div(item.channels.size(), kLanes<T>);
    walker_.ahead.restart(Lines(problem_.source(), fresh),
                          streams_ ? Lines{} : Lines(problem_.target(), tile_patch(next, 0)), work);
  }

  // Calls body(format, stencil) for each phase of an item, under one chunk of the window.
  template <class F>
  void each_phase(const Item& item, Range is, Range js, bool adds, F body) const {
    const PassAxis &y = problem_.y, &x = problem_.x;
    [[maybe_unused]] const Index dtype = tiling_.direct ? problem_.output.dtype : kDtype<T>;
    const Index lanes = round_up(item.channels.size(), kLanes<T>);
    stencil::Stencil stencil{{}, {}, map(source_), map(tile_), map(taps_), map(bias_), lanes, adds, streams_};
    if (tiling_.direct) {
      stencil.channels = item.channels.size();
      stencil.source = map(problem_.source(), source_patch(item, 0, is, js));
      stencil.target = map(problem_.target(), tile_patch(item, 0));
    }
    for (Index row = 0; row < y.phases(item.ys); ++row) {
      stencil.y = y.phase(row, item.ys, is);
      for (Index column = 0; column < x.phases(item.xs); ++column) {
        stencil.x = x.phase(column, item.xs, js);
        if constexpr (kConvertsHalves) {
          with_format<T>(dtype, [&](auto format) { body(format, stencil); });
        } else {
          body(Plain<T>{}, stencil);
        }
      }
    }
  }

  const Problem& problem_;
  const Tiling<T>& tiling_;
  const bool streams_;
  Canvas<T> tile_, source_, taps_, bias_;  // `bias_` is zero where there is none
  stencil::Walker<T> walker_;

 private:
  Canvas<T> staging(Index rows, Index columns) const {
    return tiling_.direct ? Canvas<T>(0, 0, 0) : Canvas<T>(rows, columns, tiling_.depth);
  }

  static stencil::Map map(const Canvas<T>& canvas) {
    const Index size = sizeof(T);
    return {reinterpret_cast<uintptr_t>(canvas.sheet(0)), canvas.pitch * size, kLanes<T> * size,
            canvas.sheet_size() * size, canvas.size() * size};
  }

  static stencil::Map map(const Tensor& tensor, const Patch& patch) {
    const Index size = tensor.element_bytes();
    const Index origin = tensor.at(patch.n, patch.channel, patch.ys.begin, patch.xs.begin);
    return {reinterpret_cast<uintptr_t>(tensor.data) + origin * size, tensor.strides[2] * size,
            tensor.strides[3] * size, kLanes<T> * size, std::max<Index>(patch.channels - kLanes<T>, 0) * size};
  }
};

// The output, or for a transposed problem the input's gradient.
template <class T>
class Convolve : Pass<T> {
 public:
  Convolve(const Problem& problem, const Tiling<T>& tiling) : Pass<T>(problem, tiling, tiling.streams(problem)) {}
  ~Convolve() { finish_streaming(); }

  void operator()(Index index) {
    const Problem& problem = this->problem_;
    const bool transposed = problem.y.transposed, staged = !this->tiling_.direct;
    const Tensor &target = problem.target(), &source = problem.source();
    const Item item = index == next_index_ ? next_ : this->tiling_.item(problem, index);
    next_index_ = index + 1;
    next_ = this->tiling_.item(problem, next_index_);
    this->look_ahead(item, next_);

    for (Index m = 0; m < problem.multiplier; ++m) {
      if (problem.bias) this->bias_.read(problem.bias, this->of_weight(item, m));
      this->each_chunk({0, problem.y.kernel}, [&](Range is, Range js) {
        if (staged) this->source_.read(source, this->source_patch(item, m, is, js));
        this->taps_.read(problem.weight, this->of_weight(item, m, is, js));
        this->each_phase(
            item, is, js, is.begin || js.begin || (transposed && m),
            [&](auto format, const auto& stencil) { this->walker_.template convolve<decltype(format)>(stencil); });
      });
      if (staged && (!transposed || m == problem.multiplier - 1)) this->tile_.write(target, this->tile_patch(item, m));
    }
  }

 private:
  Item next_{};
  Index next_index_ = -1;
};

// The gradients of the weight and of the bias.
template <class T>
class GradWeight : Pass<T> {
 public:
  GradWeight(const Problem& problem, const Tiling<T>& tiling)
      : Pass<T>(problem, tiling), totals_(this->taps_.size()), bias_totals_(this->bias_.size()) {}

  // For one owner's rows of the window, from the items of its group of channels that have these ranks.
  void operator()(Index owner, Range ranks, const Tensor& grad_weight, const Tensor& grad_bias) {
    const Problem& problem = this->problem_;
    const Range rows = next_piece(owner, problem.y.kernel, this->tiling_.y.taps);
    const Index group = owner;
    const auto item_at = [&](Index rank) {
      return this->tiling_.item(problem, this->tiling_.index_of(problem, group, rank));
    };
    for (Index m = 0; m < problem.multiplier; ++m) {
      this->each_chunk(rows, [&](Range is, Range js) {
        const bool with_bias = grad_bias && !is.begin && !js.begin;
        if (!grad_weight && !with_bias) return;
        Item item = item_at(ranks.begin);
        for (Index rank = ranks.begin, pending = 0; rank < ranks.end; ++rank) {
          const Item next = item_at(rank + 1);
          this->look_ahead(item, next);
          add(item, m, is, grad_weight ? js : Range{});
          pending += item.ys.size() * item.xs.size();
          if (pending >= kPendingTerms || rank == ranks.end - 1) {
            flush(this->taps_, totals_);
            flush(this->bias_, bias_totals_);
            pending = 0;
          }
          item = next;
        }
        if (grad_weight) write(this->taps_, totals_, &grad_weight, this->of_weight(item, m, is, js));
        write(this->bias_, bias_totals_, with_bias ? &grad_bias : nullptr, this->of_weight(item, m));
      });
    }
  }

 private:
  // Without any columns of the window, it adds only to the bias.
  void add(const Item& item, Index m, Range is, Range js) {
    if (!this->tiling_.direct) {
      this->tile_.read(this->problem_.output, this->tile_patch(item, m));
      if (js.size()) this->source_.read(this->problem_.input, this->source_patch(item, m, is, js));
    }
    this->each_phase(item, is, js, false, [&](auto format, const auto& stencil) {
      this->walker_.template correlate<decltype(format)>(stencil);
    });
  }

  static void flush(const Canvas<T>& canvas, double* totals) {
    T* sums = canvas.sheet(0);
    for (Index i = 0, size = canvas.size(); i < size; ++i) totals[i] += std::exchange(sums[i], 0);
  }

  // This leaves the canvas and the totals at zero.
  static void write(const Canvas<T>& canvas, double* totals, const Tensor* gradient, const Patch& patch) {
    for (Index i = 0; i < canvas.size(); ++i) canvas.sheet(0)[i] = T(std::exchange(totals[i], 0));
    if (gradient) canvas.write(*gradient, patch);
    std::fill_n(canvas.sheet(0), canvas.size(), 0);
  }
  Buffer<double> totals_, bias_totals_;
};

enum Variant { kStaged, kDirect, kRows };

template <class F>
auto with_stride(const Problem& problem, F body) {
  return problem.y.stride == 1 ? body(Constant<1>{}) : body(Constant<2>{});
}

template <class T>
Variant convolve(Launch& launch, const Problem& problem) {
  if (Bands::serve(problem)) {
    const Bands bands(problem, launch);
    with_stride(problem, [&](auto stride) {
      launch.parallel_runs(bands.items(problem), [&] { return Rows<stride>(problem, bands); });
    });
    return kRows;
  }
  if constexpr (!kMasks && sizeof(T) == 4) {
    if (Direct<T>::serves(problem)) {
      launch.parallel_runs(problem.batch * problem.y.length(), [&] { return Direct<T>(problem); });
      return kDirect;
    }
  }
  const Tiling<T> tiling(problem, launch);
  launch.parallel_runs(tiling.items(problem), [&] { return Convolve<T>(problem, tiling); });
  return tiling.direct ? kDirect : kStaged;
}

// How many copies of the weight and the bias are no larger than the input.
inline Index room_for_copies(const Problem& problem) {
  const Index taps = problem.y.kernel * problem.x.kernel;
  return problem.batch * problem.y.size * problem.x.size / (problem.multiplier * (taps + 1));
}

// Sums the `ranks` items of each of the `owners`.
template <class T, class MakeWorker>
void sum_parts(Launch& launch, const Problem& problem, Index owners, Index ranks, const Tensor& grad_weight,
               const Tensor& grad_bias, MakeWorker make_worker) {
  const Index outputs = problem.output.shape[1], taps = problem.y.kernel * problem.x.kernel;
  const Index parts = parts_for(launch, owners, ranks, room_for_copies(problem));
  const Partials<T> weights(launch, grad_weight, outputs * taps, parts);
  const Partials<T> biases(launch, grad_bias, outputs, parts, weights.bytes());
  launch.workspace<char>(weights.bytes() + biases.bytes());
  launch.parallel(owners * parts, [&] {
    return [&, worker = make_worker()](Index task) mutable {
      const Index part = task / owners;
      worker(task % owners, piece(ranks, parts, part), weights.part(part), biases.part(part));
    };
  });
  weights.add_up();
  biases.add_up();
}

// It makes the input's gradient on the way, if there is a `transposed` problem.
inline void sum_rows(Launch& launch, const Problem& problem, const Problem* transposed, const Tensor& weight,
                     const Tensor& bias) {
  const Bands bands(problem, launch);
  with_stride(problem, [&](auto stride) {
    using Worker = Rows<stride>;
    sum_parts<float>(launch, problem, bands.groups(problem), problem.batch * bands.count, weight, bias, [&] {
      return [&, sums = Worker(problem, bands), inputs = Worker(transposed ? *transposed : problem, bands)](
                 auto... part) mutable { sums(part..., transposed ? &inputs : nullptr); };
    });
  });
}

template <class T>
Variant sum_tiles(Launch& launch, const Problem& problem, const Tensor& weight, const Tensor& bias) {
  constexpr Index kLeastRows = 4;  // of the window: each owner copies the tiles again
  Tiling<T> tiling(problem, launch, room_for_copies(problem));
  const Index groups = tiling.groups(problem), ranks = tiling.items(problem) / groups;
  const Index most_parts = std::clamp<Index>(room_for_copies(problem), 1, ranks);
  const auto owners = [&] { return groups * ceil_div(problem.y.kernel, tiling.y.taps); };
  while (owners() * most_parts < launch.threads() && tiling.y.taps > kLeastRows)
    tiling.y.taps = even_size(problem.y.kernel, tiling.y.taps - 1);
  const auto make = [&] { return GradWeight<T>(problem, tiling); };
  sum_parts<T>(launch, problem, owners(), ranks, weight, bias, make);
  return tiling.direct ? kDirect : kStaged;
}

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  static const char* names[] = {"depthwise_conv2d_staged", "depthwise_conv2d_direct", "depthwise_conv2d_rows"};
  const Problem problem(arguments, arguments.output);
  launch.expect_work(problem.multiply_adds());
  return names[convolve<T>(launch, problem)];
}

// It is named after its last pass.
template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  static const char* names[] = {"depthwise_conv2d_backward_staged", "depthwise_conv2d_backward_direct",
                                "depthwise_conv2d_backward_rows"};
  Problem problem(arguments, arguments.grad_output);
  launch.expect_work(problem.multiply_adds());
  const Tensor weight = as_map(arguments.grad_weight), bias = as_map(arguments.grad_bias);
  if (!weight)
    std::copy_n(problem.output.strides, 4, problem.input.strides);  // unread, so it has no say in the variant
  Problem transposed = problem;
  transposed.input = arguments.grad_input;
  transposed.bias.data = nullptr;
  transposed.y.transposed = true;
  transposed.x.transposed = true;
  if (weight || bias) {
    const bool rows = Bands::serve(problem), fused = rows && transposed.input && Bands::serve(transposed);
    if (rows) sum_rows(launch, problem, fused ? &transposed : nullptr, weight, bias);
    const Variant variant = rows ? kRows : sum_tiles<T>(launch, problem, weight, bias);
    if (fused || !transposed.input) return names[variant];
  }
  return names[convolve<T>(launch, transposed)];
}

}  // namespace accelops::depthwise_conv2d

ACCELOPS_ENTRY_POINTS(depthwise_conv2d)
