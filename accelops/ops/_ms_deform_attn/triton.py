"""Deformable attention: where its taps are, for the Triton sampler.

One program first writes each tap's level into a table. Known sizes reach it as arguments, as a copy from the host would
wait, and a constant would need a compile for each size of image.
"""

from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from accelops.extend import Plan, Tensors

from .. import _sampling, _triton, _triton_sampler
from . import Options, op

_LEVELS = 4  # One launch has arguments for so many, which is all that most models have.
_TAPS = tl.constexpr(64)  # A level's taps are written so many at a time.
_MAX_SIDE = tl.constexpr(_sampling.MAX_SIDE)


@triton.jit
def _write_level(
    table: tl.tensor,
    taps: tl.tensor,
    sizes: tl.tensor,
    fits: tl.tensor,
    first_tap: tl.tensor,
    end_tap: tl.tensor,
    start: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    level: tl.tensor,
) -> tl.tensor:
    """Give the next level's first pixel. If there are `sizes` they count, and wrong ones leave the level empty."""
    if sizes is not None:
        height = tl.where(fits, tl.load(sizes + 2 * level), 0).to(tl.int32)
        width = tl.where(fits, tl.load(sizes + 2 * level + 1), 0).to(tl.int32)
    for first in range(first_tap, end_tap, _TAPS):
        tap = first + tl.arange(0, _TAPS)
        tl.store(table + tap, height, mask=tap < end_tap)
        tl.store(table + taps + tap, width, mask=tap < end_tap)
        tl.store(table + 2 * taps + tap, start, mask=tap < end_tap)
    return start + height * width


@triton.jit
def _check(sizes: tl.tensor, levels: tl.tensor, pixels: tl.tensor, first_level: tl.tensor) -> tuple[tl.tensor, ...]:
    """Whether the sizes are those of so many pixels, and the first pixel of `first_level`."""
    total = tl.full((), 0, tl.int64)
    start = total
    for level in range(levels):
        height = tl.load(sizes + 2 * level)
        width = tl.load(sizes + 2 * level + 1)
        is_sane = (total <= pixels) & (height > 0) & (height <= _MAX_SIDE) & (width > 0) & (width <= _MAX_SIDE)
        start = tl.where(level == first_level, total, start)
        total = tl.where(is_sane, total + height * width, pixels + 1)
    return total == pixels, tl.where(total == pixels, start, 0).to(tl.int32)


_BY_LEVEL = [f"{name}{level}" for name in ("end", "height", "width") for level in range(_LEVELS)]


@triton.jit(do_not_specialize=["sizes", "levels", "pixels", "taps", "first_level", "first_tap", "start", *_BY_LEVEL])
def tabulate(
    first_task: tl.tensor,
    table: tl.tensor,
    blank: tl.tensor,
    sizes: tl.tensor,
    levels: tl.tensor,
    pixels: tl.tensor,
    taps: tl.tensor,
    first_level: tl.tensor,
    first_tap: tl.tensor,
    start: tl.tensor,
    end0: tl.tensor,
    height0: tl.tensor,
    width0: tl.tensor,
    end1: tl.tensor,
    height1: tl.tensor,
    width1: tl.tensor,
    end2: tl.tensor,
    height2: tl.tensor,
    width2: tl.tensor,
    end3: tl.tensor,
    height3: tl.tensor,
    width3: tl.tensor,
) -> None:
    """Write four levels, whose taps stop at their ends. Any past the last level repeat its end."""
    fits = True
    if sizes is not None:
        fits, start = _check(sizes, levels, pixels, first_level)
        tl.store(blank, tl.where(fits, 0.0, float("nan")))
    last = levels - 1
    start = _write_level(table, taps, sizes, fits, first_tap, end0, start, height0, width0, first_level)
    start = _write_level(
        table, taps, sizes, fits, end0, end1, start, height1, width1, tl.minimum(first_level + 1, last)
    )
    start = _write_level(
        table, taps, sizes, fits, end1, end2, start, height2, width2, tl.minimum(first_level + 2, last)
    )
    _write_level(table, taps, sizes, fits, end2, end3, start, height3, width3, tl.minimum(first_level + 3, last))


def _levels(value: Tensor, shapes: Tensor | None, options: Options) -> _triton_sampler.Levels:
    count = len(options.points_per_level)
    sides = [*(options.levels() or [(0, 0)] * count), *[(0, 0)] * _LEVELS]
    first_taps = [0, *accumulate([*options.points_per_level, *[0] * _LEVELS])]
    starts = [0, *accumulate(height * width for height, width in sides)]
    table = value.new_empty((3, first_taps[-1]), dtype=torch.int32)
    blank = None if shapes is None else value.new_empty(1, dtype=torch.float32)
    for first in range(0, count, _LEVELS):
        by_level = {}
        for level in range(_LEVELS):
            by_level[f"end{level}"] = first_taps[first + level + 1]
            by_level[f"height{level}"], by_level[f"width{level}"] = sides[first + level]
        _triton.launch(
            tabulate,
            1,
            value,
            table=table,
            blank=blank,
            sizes=None if shapes is None else shapes.contiguous(),
            levels=count,
            pixels=value.shape[1],
            taps=first_taps[-1],
            first_level=first,
            first_tap=first_taps[first],
            start=starts[first],
            **by_level,
            num_warps=1,
        )
    return _triton_sampler.Levels(table, blank)


def _as_one_row(
    value: Tensor, points: Tensor, weights: Tensor, shapes: Tensor | None, options: Options
) -> _triton_sampler.Sampling:
    """The pixels of all levels are a map of one row, and the queries are an output of one row."""
    coordinates = [each.flatten(2).unsqueeze(1) for each in (points, weights)]
    levels = _levels(value, shapes, options)
    return _triton_sampler.Sampling(value.unsqueeze(1), coordinates, taps=weights.shape[3], levels=levels)


def _serves(plan: Plan) -> bool:
    value = plan.inputs[plan.backward]  # The output's gradient comes before it.
    assert value is not None
    return _triton_sampler.serves(plan, depth=value.shape[3])


@op.kernel("triton", when=_serves)
def forward(
    value: Tensor, points: Tensor, weights: Tensor, shapes: Tensor | None, options: Options, out: Tensor
) -> None:
    _triton_sampler.sample(_as_one_row(value, points, weights, shapes, options), out)


@op.kernel("triton", backward=True, when=_serves)
def backward(
    grad: Tensor, value: Tensor, points: Tensor, weights: Tensor, shapes: Tensor | None, options: Options, out: Tensors
) -> None:
    _triton_sampler.gradients(_as_one_row(value, points, weights, shapes, options), grad, out[:3])
