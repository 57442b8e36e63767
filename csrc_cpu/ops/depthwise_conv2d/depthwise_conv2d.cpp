// Depthwise convolution's passes, and its entry points.
//
// Each pass copies a tile to canvases with channels in the lanes (`canvas.h`) and runs the one stencil of `stencil.h`
// on them. A task owns a tile of the output, or of the input's gradient. For the weight's and the bias's gradients it
// owns some rows of the window for a group of channels, in one part of the batch (`partials.h`), which is all that
// needs workspace. Small windows have two quicker variants, in `depthwise_direct.h` and `depthwise_rows.h`.
#include "depthwise_conv2d.h"

#include "depthwise_direct.h"
#include "depthwise_rows.h"
#include "partials.h"

namespace accelops::depthwise_conv2d {

template <class T>
class Pass {
 protected:
  Pass(const Problem& problem, const Tiling<T>& tiling)
      : problem_(problem),
        tiling_(tiling),
        tile_(tiling.y.pixels, tiling.x.pixels, tiling.depth),
        source_(problem.y.source_size(tiling.y.pixels, tiling.y.taps),
                problem.x.source_size(tiling.x.pixels, tiling.x.taps), tiling.depth),
        taps_(tiling.y.taps, tiling.x.taps, tiling.depth),
        bias_(1, 1, tiling.depth) {}

  static Index sheets(const Item& item) { return ceil_div(item.channels.size(), kLanes<T>); }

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

  // Queues an item's pixels, to be fetched over this many steps.
  void look_ahead(const Item& item, Index steps, const Tensor& tile, const Tensor& source) {
    lookahead_.restart(steps);
    prefetch(lookahead_, source, source_patch(item, 0, {0, tiling_.y.taps}, {0, tiling_.x.taps}));
    prefetch(lookahead_, tile, tile_patch(item, 0));
  }

  const Problem& problem_;
  const Tiling<T>& tiling_;
  Canvas<T> tile_, source_, taps_, bias_;  // `bias_` is zero where there is none
  Lookahead lookahead_;
};

// The output, or for a transposed problem the input's gradient.
template <class T>
class Convolve : Pass<T> {
 public:
  Convolve(const Problem& problem, const Tiling<T>& tiling) : Pass<T>(problem, tiling) {}

  void operator()(Index index) {
    const Problem& problem = this->problem_;
    const bool transposed = problem.y.transposed;
    const Tensor &target = problem.target(), &source = problem.source();
    const Item item = index == next_index_ ? next_ : this->tiling_.item(problem, index);
    next_index_ = index + 1;
    next_ = this->tiling_.item(problem, next_index_);
    this->look_ahead(next_, stencil::steps_for(item.ys.size(), item.xs.size()) * this->sheets(item), target, source);

    // Whole vectors of adjacent channels are summed where they belong.
    const bool in_place =
        target.holds<T>() && target.strides[1] == 1 && problem.multiplier == 1 && item.channels.size() % kLanes<T> == 0;
    Sums sums{this->tile_.sheet(0), this->tile_.sheet(1) - this->tile_.sheet(0), this->tile_.pitch, kLanes<T>};
    if (in_place) {
      const Index origin = target.at(item.n, item.channels.begin, item.ys.begin, item.xs.begin);
      sums = {static_cast<T*>(target.data) + origin, kLanes<T>, target.strides[2], target.strides[3]};
    }

    for (Index m = 0; m < problem.multiplier; ++m) {
      if (problem.bias) this->bias_.read(problem.bias, this->of_weight(item, m));
      this->each_chunk({0, problem.y.kernel}, [&](Range is, Range js) {
        const Patch window = this->source_patch(item, m, is, js);
        this->source_.read(source, window);
        this->taps_.read(problem.weight, this->of_weight(item, m, is, js));
        convolve(item, window, is, js, sums, !is.begin && !js.begin && !(transposed && m));
      });
      if (!in_place && (!transposed || m == problem.multiplier - 1))
        this->tile_.write(target, this->tile_patch(item, m));
    }
  }

 private:
  struct Sums {
    T* first;
    Index sheet, row, pixel;  // strides
  };

  void convolve(const Item& item, const Patch& window, Range is, Range js, const Sums& sums, bool first) {
    const Problem& problem = this->problem_;
    const Canvas<T>&source = this->source_, &taps = this->taps_;
    for (Index row = 0; row < problem.y.phases(item.ys); ++row) {
      const Phase y = problem.y.phase(row, item.ys, is, window.ys, sums.row, taps.pitch);
      for (Index column = 0; column < problem.x.phases(item.xs); ++column) {
        const Phase x = problem.x.phase(column, item.xs, js, window.xs, sums.pixel, kLanes<T>);
        for (Index v = 0; v < this->sheets(item); ++v) {
          stencil::apply<T>({y.line, x.line, source.sheet(v), source.pitch, taps.sheet(v) + y.factors + x.factors,
                             sums.first + v * sums.sheet + y.sums + x.sums, first ? this->bias_.sheet(v) : nullptr,
                             this->lookahead_});
        }
      }
    }
  }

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
          this->tile_.read(problem.output, this->tile_patch(item, m));
          if (with_bias) add_to_bias(item);
          if (grad_weight) add_to_taps(item, next, is, js);
          pending += item.ys.size() * item.xs.size();
          if (pending >= kPendingTerms || rank == ranks.end - 1) {
            flush(this->taps_, totals_);
            flush(this->bias_, bias_totals_);
            pending = 0;
          }
          item = next;
        }
        if (grad_weight) write(this->taps_, totals_, grad_weight, this->of_weight(item, m, is, js));
        if (with_bias) write(this->bias_, bias_totals_, grad_bias, this->of_weight(item, m));
      });
    }
  }

 private:
  static constexpr Index kStepTerms = 56;  // between two steps of the lookahead

  void add_to_taps(const Item& item, const Item& next, Range is, Range js) {
    const Problem& problem = this->problem_;
    const Canvas<T>&tile = this->tile_, &source = this->source_, &taps = this->taps_;
    const Patch window = this->source_patch(item, 0, is, js);
    this->source_.read(problem.input, window);
    const auto line = [&](const PassAxis& axis, Range source, Range taps, Range pixels, Index tap_step,
                          Index tile_step) {
      Line line = axis.line_over(source);
      line.targets = taps.size();
      line.target_step = axis.dilation;
      line.sum_step = tap_step;
      line.terms = pixels.size();
      line.term_step = axis.stride;
      line.factor_step = tile_step;
      line.first = pixels.begin * axis.stride;
      return line;
    };
    const Index height = item.ys.size(), width = item.xs.size(), columns = even_size(width, kStepTerms);
    const Index rows = is.size() * js.size() >= stencil::kClippedTerms ? 4 : std::max<Index>(kStepTerms / columns, 1);
    const Index calls = ceil_div(height, rows) * ceil_div(width, columns) * this->sheets(item);
    this->look_ahead(next, calls * stencil::steps_for(is.size(), js.size()), problem.output, problem.input);
    for (Index v = 0; v < this->sheets(item); ++v) {
      each_piece({0, height}, rows, [&](Range ys) {
        each_piece({0, width}, columns, [&](Range xs) {
          stencil::apply<T>({line(problem.y, window.ys, is, ys, taps.pitch, tile.pitch),
                             line(problem.x, window.xs, js, xs, kLanes<T>, kLanes<T>), source.sheet(v), source.pitch,
                             tile.sheet(v) + ys.begin * tile.pitch + xs.begin * kLanes<T>, taps.sheet(v), nullptr,
                             this->lookahead_});
        });
      });
    }
  }

  void add_to_bias(const Item& item) {
    for (Index v = 0; v < this->sheets(item); ++v) {
      Vec<T> total{};
      for (Index y = 0; y < item.ys.size(); ++y) {
        const T *pixel = this->tile_.sheet(v) + y * this->tile_.pitch, *end = pixel + item.xs.size() * kLanes<T>;
        Vec<T> sums[4] = {};
        for (; end - pixel >= 4 * kLanes<T>; pixel += 4 * kLanes<T>) {
          unroll<4>([&](int i) ACCELOPS_LAMBDA { sums[i] += load(pixel + i * kLanes<T>); });
        }
        for (; pixel < end; pixel += kLanes<T>) sums[0] += load(pixel);
        total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
      }
      store(this->bias_.sheet(v), load(this->bias_.sheet(v)) + total);
    }
  }

  static void flush(const Canvas<T>& canvas, double* totals) {
    T* sums = canvas.sheet(0);
    for (Index i = 0, size = canvas.size(); i < size; ++i) totals[i] += std::exchange(sums[i], 0);
  }

  // This leaves the canvas and the totals at zero.
  static void write(const Canvas<T>& canvas, double* totals, const Tensor& gradient, const Patch& patch) {
    for (Index i = 0; i < canvas.size(); ++i) canvas.sheet(0)[i] = T(std::exchange(totals[i], 0));
    canvas.write(gradient, patch);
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
  if (Direct<T>::serves(problem)) {
    launch.parallel_runs(problem.batch * problem.y.length(), [&] { return Direct<T>(problem); });
    return kDirect;
  }
  const Tiling<T> tiling(problem, launch);
  launch.parallel_runs(tiling.items(problem), [&] { return Convolve<T>(problem, tiling); });
  return kStaged;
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
void sum_tiles(Launch& launch, const Problem& problem, const Tensor& weight, const Tensor& bias) {
  constexpr Index kLeastRows = 4;  // of the window: each owner copies the tiles again
  Tiling<T> tiling(problem, launch);
  const Index groups = tiling.groups(problem), ranks = tiling.items(problem) / groups;
  const Index most_parts = std::clamp<Index>(room_for_copies(problem), 1, ranks);
  const auto owners = [&] { return groups * ceil_div(problem.y.kernel, tiling.y.taps); };
  while (owners() * most_parts < launch.threads() && tiling.y.taps > kLeastRows)
    tiling.y.taps = even_size(problem.y.kernel, tiling.y.taps - 1);
  const auto make = [&] { return GradWeight<T>(problem, tiling); };
  sum_parts<T>(launch, problem, owners(), ranks, weight, bias, make);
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
  if (!weight) problem.input.strides[3] = problem.output.strides[3];  // unread, so it has no say in the variant
  Problem transposed = problem;
  transposed.input = arguments.grad_input;
  transposed.bias.data = nullptr;
  transposed.y.transposed = true;
  transposed.x.transposed = true;
  if (weight || bias) {
    const bool rows = Bands::serve(problem), fused = rows && transposed.input && Bands::serve(transposed);
    if (rows) {
      sum_rows(launch, problem, fused ? &transposed : nullptr, weight, bias);
    } else {
      sum_tiles<T>(launch, problem, weight, bias);
    }
    if (fused || !transposed.input) return names[rows ? kRows : kStaged];
  }
  return names[convolve<T>(launch, transposed)];
}

}  // namespace accelops::depthwise_conv2d

ACCELOPS_ENTRY_POINTS(depthwise_conv2d)
