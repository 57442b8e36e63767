"""Multi-scale deformable attention: bilinear samples of a pyramid of maps, summed with attention weights."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from accelops.extend import Counts, Operand, Pair, Precision, Shape, check_tensor, is_tracing, operator, readable

from .. import _sampling

MAX_PIXELS = 2**31 - 1  # This is for all levels together.
Value = Annotated[Tensor, Operand("N S M D", fold=0, permuted=(0, 2, 1, 3))]
Locations = Annotated[Tensor, Operand("N Q M L*P 2", precise=True, fold=0, permuted=(0, 2, 1, 3, 4))]
Weights = Annotated[Tensor, Operand("N Q M L*P", precise=True, fold=0, permuted=(0, 2, 1, 3))]
Shapes = Annotated[Tensor | None, Operand("L 2", dtype=torch.int64)]


def ms_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
    points_per_level: Sequence[int] | None = None,
) -> Tensor:
    """For each query and head, sum bilinear samples of every level, each times its weight.

    A point samples at `location * size - 0.5`. It counts only if `-1 < x < W` and `-1 < y < H`; everything outside a
    level is zero.

    Args:
        value: `(N, S, M, D)`, with the pixels of the levels one after another.
        spatial_shapes: `L` pairs `(H, W)`. A tensor on a device is not read by the host, so if its sizes do not add up
            to `S` the results are NaN rather than an error.
        sampling_locations: `(N, Q, M, L, P, 2)`, as (x, y) from 0 to 1. It may be float32 beside a half `value`.
        attention_weights: `(N, Q, M, L, P)`, used as they are. They may be float32 beside a half `value`.
        points_per_level: `L` counts. With them, the axes `L, P` are one axis of their sum.

    Returns:
        `(N, Q, M*D)`, in `value`'s dtype.

    >>> locations, weights = torch.rand(1, 5, 2, 2, 4, 2), torch.rand(1, 5, 2, 2, 4)
    >>> accelops.ms_deform_attn(torch.ones(1, 20, 2, 8), [(4, 4), (2, 2)], locations, weights).shape
    torch.Size([1, 5, 16])
    """
    return op(*arguments(value, spatial_shapes, sampling_locations, attention_weights, points_per_level))


def arguments(value: Tensor, shapes: Any, locations: Tensor, weights: Tensor, points: object = None) -> tuple[Any, ...]:
    """The operator's four tensors, and then its options."""
    if isinstance(shapes, np.ndarray) or readable(shapes):
        shapes = shapes.tolist()
    if not isinstance(shapes, Tensor) and not (
        isinstance(shapes, (list, tuple)) and all(hasattr(pair, "__len__") and len(pair) == 2 for pair in shapes)
    ):
        raise ValueError(f"spatial_shapes is {shapes!r}; pass an (H, W) pair for each level")
    if not isinstance(shapes, Tensor) and is_tracing():
        shapes = _as_traced(shapes)
    if points is None:
        check_tensor("sampling_locations", locations)
        check_tensor("attention_weights", weights)
        if locations.dim() != 6 or locations.shape[3] != len(shapes):
            raise ValueError(
                f"sampling_locations has shape {tuple(locations.shape)}; pass (N, Q, M, {len(shapes)}, P, 2)"
            )
        if weights.shape != locations.shape[:5]:
            raise ValueError(f"attention_weights has shape {tuple(weights.shape)}; pass {tuple(locations.shape[:5])}")
        points = [int(locations.shape[4])] * int(locations.shape[3])
        locations, weights = locations.flatten(3, 4), weights.flatten(3)
    if isinstance(shapes, Tensor):
        check_tensor("value", value)
        shapes = shapes.long() if shapes.dtype == torch.int32 else shapes
        return value, locations, weights, shapes.to(value.device) if shapes.is_cpu else shapes, (points, ())
    sides = [int(side) if isinstance(side, Tensor) else side for pair in shapes for side in pair]
    return value, locations, weights, None, (points, sides)


def _as_traced(shapes: Sequence[Sequence[int | Tensor]]) -> Tensor | Sequence[Sequence[int | Tensor]]:
    """`torch.jit.trace` makes each size a tensor. As an option it would freeze, so they all go in as an operand."""
    sides = [side for pair in shapes for side in pair]
    traced = next((side for side in sides if isinstance(side, Tensor)), None)
    if traced is None:
        return shapes
    return torch.stack([side if isinstance(side, Tensor) else traced.new_full((), side) for side in sides]).view(-1, 2)


def check_starts(shapes: Any, starts: Any) -> None:
    """The originals take each level's first pixel too. Where the host can see them, they must be the shapes'."""
    if readable(shapes) and readable(starts) and shapes.dim() == 2:
        areas = shapes.prod(1)
        if starts.tolist() != (expected := (areas.cumsum(0) - areas).tolist()):
            raise ValueError(
                f"level_start_index is {starts.tolist()}; pass {expected}, as the levels follow one another"
            )


class Options(NamedTuple):
    points_per_level: Counts = ()
    spatial_shapes: Counts = ()  # These are each level's H and W in turn, unless `shapes` has them.

    def levels(self) -> list[Pair]:
        return list(zip(self.spatial_shapes[::2], self.spatial_shapes[1::2], strict=True))


def output_shape(value: Shape, locations: Shape, weights: Shape, shapes: Shape | None, options: Options) -> Shape:
    (batch, pixels, heads, depth), points = value, options.points_per_level
    given = (len(options.spatial_shapes) / 2, 2) if shapes is None else tuple(shapes)
    if not points or given != (len(points), 2) or (shapes is not None and options.spatial_shapes):
        found = f"is {options.spatial_shapes}" if shapes is None else f"has shape {given}"
        raise ValueError(f"spatial_shapes {found}; pass an (H, W) pair for each level of points_per_level, {points}")
    if isinstance(pixels, int) and pixels > MAX_PIXELS:
        raise ValueError(f"value has shape {tuple(value)}; split it: its levels have at most {MAX_PIXELS} pixels")
    if shapes is None and (total := sum(height * width for height, width in options.levels())) != pixels:
        raise ValueError(f"value has shape {tuple(value)}; pass {total} pixels for spatial_shapes {options.levels()}")
    if any(isinstance(side, int) and side > _sampling.MAX_SIDE for side in options.spatial_shapes):
        raise ValueError(f"spatial_shapes is {options.levels()}; a side is at most {_sampling.MAX_SIDE}")
    taps = batch, locations[1], heads, sum(points)
    for name, shape, expected in ("sampling_locations", locations, (*taps, 2)), ("attention_weights", weights, taps):
        if tuple(shape) != expected:
            raise ValueError(f"{name} has shape {tuple(shape)}; pass {expected}, for points_per_level {points}")
    return batch, locations[1], heads * depth


def fit(shapes: Tensor, pixels: int) -> Tensor:
    """Whether these are the sizes of levels with that many pixels in all. The answer stays on the device."""
    return ((shapes > 0) & (shapes <= _sampling.MAX_SIDE)).all() & ((shapes[:, 0] * shapes[:, 1]).sum() == pixels)


def _per_tap(shapes: Tensor, pixels: int, options: Options, unchecked: bool) -> tuple[Sequence[Tensor], Tensor | None]:
    """Each tap's level as its height, width and first pixel; and whether sizes that are `unchecked` are the value's."""
    fits = None
    if unchecked:
        fits = fit(shapes, pixels)
        shapes = shapes * fits
    areas = shapes[:, 0] * shapes[:, 1]
    levels = torch.cat([shapes, (areas.cumsum(0) - areas)[:, None]], 1)
    return torch.cat([levels[i].expand(count, 3) for i, count in enumerate(options.points_per_level)]).unbind(1), fits


def _sampled(
    precision: Precision, value: Tensor, locations: Tensor, weights: Tensor, shapes: Tensor | None, options: Options
) -> tuple[_sampling.Sampling, Tensor | None]:
    """The pyramid is a map of one row."""
    sizes = torch.tensor(options.levels(), device=value.device) if shapes is None else shapes
    (*sides, starts), fits = _per_tap(sizes, value.shape[1], options, unchecked=shapes is not None)
    value, locations, weights = (spoiled(each, fits)[:, None] for each in (value, locations, weights))
    axes = []
    for axis, side in enumerate(sides):
        along = locations[..., 1 - axis]
        rounded = along.detach().to(precision) * side.to(precision) - 0.5
        axes.append(_sampling.locate(0, rounded, along, side.to(along.dtype), side))
    return _sampling.Sampling(value, weights, _sampling.corners(axes[0], axes[1], value.shape, sides[1], starts)), fits


def spoiled(tensor: Tensor, fits: Tensor | None) -> Tensor:
    """Wrong sizes make every result and every gradient NaN."""
    return tensor if fits is None else tensor * torch.where(fits, 1, torch.nan)


def _gradients(
    grad: Tensor,
    value: Tensor,
    locations: Tensor,
    weights: Tensor,
    shapes: Tensor | None,
    options: Options,
    precision: Precision,
) -> list[Tensor]:
    sampling, fits = _sampled(precision, value, locations, weights, shapes, options)
    return [spoiled(each, fits) for each in sampling.gradients(grad, value, locations, weights)]


def _onnx(
    value: Tensor, locations: Tensor, weights: Tensor, shapes: Tensor | None, options: Options, precision: Precision
) -> object:
    """Only known sizes can cut the value into maps for GridSample."""
    value, locations, weights = value.to(precision), locations.to(precision), weights.to(precision)
    if shapes is not None:
        return op.function(value, locations, weights, shapes, options, precision)
    maps = value.split([height * width for height, width in options.levels()], 1)
    parts = (each.split(list(options.points_per_level), 3) for each in (locations[..., 1], locations[..., 0], weights))
    sums = [
        _sampling.grid_sampled(map.reshape(-1, *size, *value.shape[2:]), *taps)
        for map, size, *taps in zip(maps, options.levels(), *parts, strict=True)
    ]
    return sum(sums[1:], sums[0])


@operator(
    "accelops::ms_deform_attn",
    gradient=_gradients,
    tolerance=lambda grad, *args, precision: _sampled(precision, *args)[0].terms(grad, *args[:3]),
    shape=output_shape,
    operations=lambda value, locations, weights, shapes, options: 8 * math.prod(weights) * value[3],
    onnx=_onnx,
    package=__name__,
)
def op(
    value: Value,
    sampling_locations: Locations,
    attention_weights: Weights,
    shapes: Shapes,
    options: Options,
    precision: Precision,
) -> Tensor:
    sampling, fits = _sampled(precision, value, sampling_locations, attention_weights, shapes, options)
    return spoiled(sampling.sample()[:, 0].flatten(2), fits)
