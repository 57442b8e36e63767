// RAFT's lookup, as small matrix products between a tile of pixels and the cells that their windows cover.
//
// A tile owns its pixels of the output, and of the gradients of `queries` and `coords`. For the pyramid's gradient, a
// task owns a band of one level's rows, and adds in order the tiles that reach it. Workspace is needed only for a
// pyramid whose channels are not adjacent.
#include <limits>

#include "ops/pyramid_lookup/pyramid.h"
#include "pyramid_lookup_products.h"
#include "staging.h"

namespace accelops::pyramid_lookup {
namespace {

// The levels, or their gradients. `coarse` gets a fourth axis, so that both are maps.
template <class T>
struct Pyramid {
  Tensor fine, coarse;
  int height, width;

  Pyramid(const Inputs& inputs, const TensorArgument& first, const TensorArgument& further)
      : fine(first), coarse(further), height(int(inputs.fine.shape[1])), width(int(inputs.fine.shape[2])) {
    if (!coarse) return;
    coarse.rank = 4;
    for (const int axis : {3, 2}) {
      coarse.shape[axis] = coarse.shape[axis - 1];
      coarse.strides[axis] = coarse.strides[axis - 1];
    }
    coarse.shape[1] = 1;
  }

  // Replaces each map that the products cannot read by a copy in the workspace.
  void stage(Launch& launch) {
    const auto elements = [](const Tensor& map) { return map && !bilinear::direct<T>(map) ? map.elements() : 0; };
    T* copy = launch.workspace<T>(elements(fine) + elements(coarse));
    for (Tensor* map : {&fine, &coarse}) {
      if (!elements(*map)) continue;
      const Tensor given = *map;
      *map = bilinear::staging<T>(launch, given);
      map->data = std::exchange(copy, copy + given.elements());
      launch.parallel_runs(given.shape[0] * given.shape[1], [&] {
        return [&](Index n) {
          const Index y = peel(n, given.shape[1]);
          const Tile row{given.at(n, y), given.shape[2], given.strides[2], given.shape[3], given.strides[3]};
          given.read(row, static_cast<T*>(map->data) + map->at(n, y), given.shape[3]);
        };
      });
    }
  }

  Level<T> level(Index n, int number) const {
    const Tensor& map = number ? coarse : fine;
    const Index columns = width >> number;
    T* const data = static_cast<T*>(map.data) + map.at(n, 0, pixels_before(number, height, width));
    const Index y_stride = number ? columns * map.strides[2] : map.strides[1];
    return {data, height >> number, columns, y_stride, map.strides[2], T(1) / (1 << number)};
  }
};

// A thread's tile, and the ways between it and the tensors.
template <class T>
class Worker {
 public:
  explicit Worker(const Inputs& inputs)
      : inputs_(inputs),
        channels_(inputs.queries.shape[3]),
        pitch_(round_up(channels_, kN)),
        planes_((2 * inputs.radius + 1) * (2 * inputs.radius + 1)),
        scale_(T(inputs.scale)),
        patch_(inputs.radius),
        by_pixel_(kN * pitch_),
        by_word_(kN * pitch_, {}),
        samples_(planes_ * kN),
        slopes_(planes_ * kN, {}) {
    for (int lane = 0; lane < kN; ++lane) pixels_[lane] = {by_pixel_ + lane * pitch_, lane};
  }

  static Index tiles_in_a_sample(const Inputs& inputs) {
    return ceil_div(inputs.queries.shape[1], kHeight) * ceil_div(inputs.queries.shape[2], kWidth);
  }

  void move_to(Index tile) {
    columns_ = next_piece(tile, inputs_.queries.shape[2], kWidth);
    rows_ = next_piece(tile, inputs_.queries.shape[1], kHeight);
    n_ = tile;
    std::fill_n(coords_, 2 * kN, std::numeric_limits<T>::quiet_NaN());  // A lane without a pixel reads nothing.
    read_planes(inputs_.coords, 0, 2, coords_);
  }

  void look_up(const Pyramid<T>& pyramid, const Tensor& output) {
    read_queries();
    transpose_words<T>(by_pixel_, pitch_, by_word_);
    for (int number = 0; number < inputs_.num_levels; ++number) {
      look_ahead(inputs_.queries, {number, number + 1}, output, number);
      if (multiply(pyramid.level(n_, number))) {
        patch_.blend(samples_, scale_);
      } else {
        std::fill_n(+samples_, planes_ * kN, T{});
      }
      write_planes(output, number * planes_, planes_, samples_);
    }
  }

  void differentiate_coords(const Pyramid<T>& pyramid, const Tensor& grad, const Tensor& grad_coords) {
    read_queries();
    transpose_words<T>(by_pixel_, pitch_, by_word_);
    T sums[2 * kN] = {};
    for (int number = 0; number < inputs_.num_levels; ++number) {
      look_ahead(inputs_.queries, {number, number + 1}, grad, number);
      if (!multiply(pyramid.level(n_, number))) continue;
      read_samples(grad, number);
      for (int axis = 0; axis < 2; ++axis) {
        patch_.blend(slopes_, scale_, axis);
        Vec<T> sum{};
        for (Index i = 0; i < planes_ * kN; i += kN) sum += load(samples_ + i) * load(slopes_ + i);
        store(sums + axis * kN, load(sums + axis * kN) + keep(patch_.live(), sum));
      }
    }
    write_planes(grad_coords, 0, 2, sums);
  }

  void differentiate_queries(const Pyramid<T>& pyramid, const Tensor& grad, const Tensor& grad_queries) {
    // A lane's weight for a shared cell outside its window is zero, which would still let that cell's NaN through.
    sum_cells(pyramid, grad, grad_queries, /*may_share=*/true);
    if (!all_finite<T>(by_pixel_, kN * pitch_)) sum_cells(pyramid, grad, grad_queries, /*may_share=*/false);
    each_row(grad_queries, [&](const Tile& tile, T* row) { grad_queries.write(tile, row, pitch_); });
  }

  void add_to_band(const Level<T>& sums, int number, Range band, const Tensor& grad) {
    if (!patch_.place(sums, band, coords_, /*may_share=*/true)) return;
    read_queries();
    if (!all_finite<T>(by_pixel_, kN * pitch_)) patch_.place(sums, band, coords_, /*may_share=*/false);
    read_samples(grad, number);
    patch_.spread(samples_, scale_);
    look_ahead(inputs_.queries, {0, kHeight}, grad, number, 1);
    const auto add = [&](Features<T> cells, Features<T> pixels) {
      add_weighted<kTargets>(cells, pixels, cells.from(kTargets), channels_, patch_.values(), lookahead_);
    };
    patch_.each_list([&](Features<T> cells) { add(cells, {pixels_, kN}); },
                     [&](int lane, Features<T> cells) { add(cells, {pixels_ + lane, 1}); });
  }

 private:
  static constexpr int kN = kLanes<T>, kHeight = kTileHeight<T>, kWidth = kTileWidth<T>;
  static constexpr int kTargets = 4;
  static constexpr Index kLookaheadSteps = 12;  // The products take at least as many at RAFT's radius.
  static constexpr Index kCellsAtOnce = kN;     // They stay in the first cache while each block of pixels adds them.

  // Fills the patch with the products of its cells and the queries, if any window reaches the level.
  bool multiply(const Level<T>& level) {
    if (!patch_.place(level, {0, level.height}, coords_, /*may_share=*/true)) return false;
    patch_.clear();
    T* const products = patch_.values();
    patch_.each_list([&](Features<T> cells) { multiply_together<T>(cells, by_word_, channels_, products, lookahead_); },
                     [&](int lane, Features<T> cells) { multiply_alone(cells, pixels_[lane], channels_, products); });
    return true;
  }

  void sum_cells(const Pyramid<T>& pyramid, const Tensor& grad, const Tensor& grad_queries, bool may_share) {
    std::fill_n(+by_pixel_, kN * pitch_, T{});
    for (int number = 0; number < inputs_.num_levels; ++number) {
      const Level<T> level = pyramid.level(n_, number);
      if (!patch_.place(level, {0, level.height}, coords_, may_share)) continue;
      read_samples(grad, number);
      patch_.spread(samples_, scale_);
      const bool last = number + 1 == inputs_.num_levels;
      look_ahead(grad_queries, {number, number + 1}, grad, last ? 0 : number + 1, last);
      const T* const weights = patch_.values();
      const auto together = [&](Features<T> cells) {
        each_piece({0, cells.count}, kCellsAtOnce, [&](Range some) {
          const Features<T> sources{&cells[some.begin], some.size()};
          add_weighted<kTargets, T>({pixels_, kN}, sources, cells.from(some.end), channels_, weights, lookahead_);
        });
      };
      patch_.each_list(together, [&](int lane, Features<T> cells) {
        add_weighted<1, T>({pixels_ + lane, 1}, cells, cells, channels_, weights, lookahead_);
      });
    }
  }

  // Calls body(tile, row of `by_pixel_`) for each row of pixels in a tensor like `queries`.
  template <class Body>
  void each_row(const Tensor& map, Body body) const {
    for (Index row = 0; row < rows_.size(); ++row) {
      const Index origin = map.at(n_, rows_.begin + row, columns_.begin);
      body(Tile{origin, columns_.size(), map.strides[2], channels_, map.strides[3]}, pixels_[row * kWidth].channels);
    }
  }

  void read_queries() {
    const Tensor queries = inputs_.queries;
    if (rows_.size() * columns_.size() < kN) std::fill_n(+by_pixel_, kN * pitch_, T{});
    each_row(queries, [&](const Tile& tile, T* row) { queries.read(tile, row, pitch_); });
  }

  // Prefetches, during the next products, some rows of the next tile's `features` and a level's `planes`. Those are
  // this tile's, or with `tiles` of 1 the next one's.
  void look_ahead(const Tensor& features, Range rows, const Tensor& planes, int number, int tiles = 0) {
    lookahead_.restart(kLookaheadSteps);
    rows = rows.within({0, rows_.size()});
    if (rows.size() && features.strides[2] == channels_) {
      const Index next = features.at(n_, rows_.begin + rows.begin, columns_.end);
      lookahead_.add_abreast(features,
                             {next, rows.size(), features.strides[1], kWidth * channels_, features.strides[3]});
    }
    for (Index y = rows_.begin; y < rows_.end; ++y) {
      const Index first = planes.at(n_, number * planes_, y, columns_.begin + tiles * kWidth);
      lookahead_.add(planes, {first, planes_, planes.strides[1], kWidth, planes.strides[3]});
    }
  }

  // Pairs the tile's elements in some planes of a tensor `(N, planes, H, W)` with the lanes of a vector each.
  template <class Copy>
  ACCELOPS_INLINE void each_run(const Tensor& tensor, Index first, Index count, T* vectors, Copy copy) const {
    const Index rows = rows_.size(), columns = columns_.size();
    const Index plane_step = tensor.strides[1] * sizeof(T), y_step = tensor.strides[2] * sizeof(T);
    const Index x_step = tensor.strides[3] * sizeof(T);
    const bool whole = rows * columns == kN && x_step == sizeof(T);
    char* plane = static_cast<char*>(tensor.address(tensor.at(n_, first, rows_.begin, columns_.begin)));
    for (T* lanes = vectors; lanes < vectors + count * kN; lanes += kN, plane += plane_step) {
      if (whole) {
        unroll<kHeight>([&](int y) ACCELOPS_LAMBDA { copy(plane + y * y_step, lanes + y * kWidth, kWidth); });
        continue;
      }
      for (Index y = 0; y < rows; ++y) {
        for (Index x = 0; x < columns; ++x) copy(plane + y * y_step + x * x_step, lanes + y * kWidth + x, 1);
      }
    }
  }

  void read_planes(const Tensor& tensor, Index first, Index count, T* vectors) const {
    each_run(tensor, first, count, vectors,
             [](char* place, T* lanes, int run) ACCELOPS_LAMBDA { std::memcpy(lanes, place, run * sizeof(T)); });
  }

  void write_planes(const Tensor& tensor, Index first, Index count, T* vectors) const {
    each_run(tensor, first, count, vectors,
             [](char* place, T* lanes, int run) ACCELOPS_LAMBDA { std::memcpy(place, lanes, run * sizeof(T)); });
  }

  void read_samples(const Tensor& grad, int number) { read_planes(grad, number * planes_, planes_, samples_); }

  const Inputs& inputs_;
  const Index channels_, pitch_;
  const Index planes_;  // of one level in the output
  const T scale_;
  Patch<T> patch_;
  Lookahead lookahead_;
  const Buffer<T> by_pixel_, by_word_;  // the queries, or their gradient
  const Buffer<T> samples_, slopes_;
  Feature<T> pixels_[kN];
  T coords_[2 * kN];
  Index n_;
  Range rows_, columns_;
};

template <class T>
Pyramid<T> prepare(Launch& launch, const Inputs& inputs) {
  check_dtypes<T>(inputs);
  const double window = (2 * inputs.radius + 2) * (2 * inputs.radius + 2);
  launch.expect_work(window * inputs.num_levels * inputs.queries.elements());
  Pyramid<T> pyramid(inputs, inputs.fine, inputs.coarse);
  pyramid.stage(launch);
  return pyramid;
}

template <class T, class Body>
void each_tile(Launch& launch, const Inputs& inputs, Body body) {
  launch.parallel_runs(inputs.queries.shape[0] * Worker<T>::tiles_in_a_sample(inputs), [&] {
    return [&, worker = Worker<T>(inputs)](Index tile) mutable {
      worker.move_to(tile);
      body(worker);
    };
  });
}

// A tile is prepared again for each band that it reaches, so a level has only as many as keep the threads busy.
template <class T>
void differentiate_levels(Launch& launch, const BackwardArguments& arguments) {
  const Pyramid<T> grads(arguments, arguments.grad_fine, arguments.grad_coarse);
  const Index batch = arguments.queries.shape[0], tiles = Worker<T>::tiles_in_a_sample(arguments);
  const Range levels{grads.fine ? 0 : 1, grads.coarse ? arguments.num_levels : 1};
  const Index bands = ceil_div(launch.threads(), batch);
  launch.parallel(batch * bands * levels.size(), [&] {
    return [&, worker = Worker<T>(arguments)](Index task) mutable {
      const int number = int(levels.begin + peel(task, levels.size()));
      const Index place = peel(task, bands), n = task;
      const Level<T> sums = grads.level(n, number);
      const Range band = piece(sums.height, bands, place);
      if (!band.size()) return;
      std::fill_n(sums.data + band.begin * sums.y_stride, band.size() * sums.width * arguments.queries.shape[3], T{});
      for (Index tile = n * tiles; tile < (n + 1) * tiles; ++tile) {
        worker.move_to(tile);
        worker.add_to_band(sums, number, band, arguments.grad_output);
      }
    };
  });
}

}  // namespace

template <class T>
const char* forward(Launch& launch, const ForwardArguments& arguments) {
  const Pyramid<T> pyramid = prepare<T>(launch, arguments);
  each_tile<T>(launch, arguments, [&](Worker<T>& worker) { worker.look_up(pyramid, arguments.output); });
  return "pyramid_lookup_tiles";
}

template <class T>
const char* backward(Launch& launch, const BackwardArguments& arguments) {
  const Pyramid<T> pyramid = prepare<T>(launch, arguments);
  const Tensor grad = arguments.grad_output;
  if (arguments.grad_queries || arguments.grad_coords) {
    each_tile<T>(launch, arguments, [&](Worker<T>& worker) {
      if (arguments.grad_queries) worker.differentiate_queries(pyramid, grad, arguments.grad_queries);
      if (arguments.grad_coords) worker.differentiate_coords(pyramid, grad, arguments.grad_coords);
    });
  }
  if (arguments.grad_fine || arguments.grad_coarse) differentiate_levels<T>(launch, arguments);
  return "pyramid_lookup_backward_tiles";
}

}  // namespace accelops::pyramid_lookup

ACCELOPS_ENTRY_POINTS(pyramid_lookup)
