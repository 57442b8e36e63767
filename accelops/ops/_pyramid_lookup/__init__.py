"""The part of `flow_lookup` that runs at each of RAFT's iterations, on features that were prepared once.

The prepared features are channels last, and float32 or float64, so that a half type is rounded only at the end. The
pyramid's first level is `fine`. The pixels of the further ones follow each other in `coarse`; each level has half the
height and the width of the one before, rounded down. Level `l` is read around `coords / 2**l`.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import Kind, Operand, Pair, Precision, Real, Shape, count, operator, sum_dtype

from .. import _sampling
from ._onnx import by_volumes

MAX_LEVELS = 24  # The last of them has one pixel of the widest map.
MAX_RADIUS = 127
Levels = Annotated[int, Kind("int", partial(count, most=MAX_LEVELS))]
Radius = Annotated[int, Kind("int", partial(count, least=0, most=MAX_RADIUS))]
Coords = Annotated[Tensor, Operand("N 2 H W", precise=True, fold=0, permuted=(0, 2, 3, 1))]
_Queries = Annotated[Tensor, Operand("N H W C", fold=0)]
_Fine = Annotated[Tensor, Operand("N H2 W2 C", fold=0)]
_Coarse = Annotated[Tensor | None, Operand("N S C", fold=0)]


class Options(NamedTuple):
    num_levels: Levels = 4
    radius: Radius = 4
    scale: Real = 1.0  # It multiplies every dot product.


def level_sizes(height: int, width: int, num_levels: int) -> list[Pair]:
    return [(height // 2**level, width // 2**level) for level in range(num_levels)]


def prepared(fmap1: Tensor, fmap2: Tensor, num_levels: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """The operands `queries`, `fine` and `coarse`, of two maps `(N, C, H, W)`."""
    queries, fine = (each.permute(0, 2, 3, 1).contiguous().to(sum_dtype(each.dtype)) for each in (fmap1, fmap2))
    level = fine.permute(0, 3, 1, 2)
    coarse = []
    for _ in range(1, num_levels):
        level = F.avg_pool2d(level, 2)
        coarse.append(level.permute(0, 2, 3, 1).flatten(1, 2))
    return queries, fine, torch.cat(coarse, 1) if coarse else None


def levels_of(fine: Tensor, coarse: Tensor | None, num_levels: int) -> list[Tensor]:
    """Views `(N, h, w, C)` of all levels."""
    if coarse is None:
        return [fine]
    sizes = level_sizes(fine.shape[1], fine.shape[2], num_levels)[1:]
    parts = coarse.split([height * width for height, width in sizes], 1)
    return [fine, *(torch.unflatten(part, 1, size) for part, size in zip(parts, sizes, strict=True))]


def check_levels(fmap2: Shape, num_levels: int) -> None:
    for side in fmap2[2:]:
        if isinstance(side, int) and side < 2 ** (num_levels - 1):
            raise ValueError(
                f"num_levels is {num_levels}, but fmap2 of shape {tuple(fmap2)} has no pixel left after "
                f"{side.bit_length()} of them; pass fewer levels or larger images"
            )


def output_shape(queries: Shape, fine: Shape, coarse: Shape | None, coords: Shape, options: Options) -> Shape:
    batch, height, width, channels = queries
    if tuple(coords) != (batch, 2, height, width):
        raise ValueError(
            f"coords has shape {tuple(coords)}; pass {(batch, 2, height, width)}, an (x, y) for each pixel of fmap1"
        )
    if (fine[0], fine[3]) != (batch, channels):
        raise ValueError(f"fine has shape {tuple(fine)}; pass ({batch}, H2, W2, {channels})")
    _sampling.check_sides("queries", (batch, channels, height, width))
    _sampling.check_sides("fine", (batch, channels, fine[1], fine[2]))
    check_levels((batch, channels, fine[1], fine[2]), options.num_levels)
    pixels = sum(rows * columns for rows, columns in level_sizes(fine[1], fine[2], options.num_levels)[1:])
    expected = (batch, pixels, channels) if options.num_levels > 1 else None
    if (found := coarse and tuple(coarse)) != expected:
        raise ValueError(f"coarse has shape {found}; pass {expected} for num_levels {options.num_levels}")
    return batch, options.num_levels * (2 * options.radius + 1) ** 2, height, width


def operations(pixels: int, channels: int, num_levels: int, radius: int) -> int:
    """A pixel's window has one dot product more along each axis than it has samples."""
    return 2 * pixels * channels * num_levels * (2 * radius + 2) ** 2


def looked_up(
    queries: Tensor,
    levels: Sequence[Tensor],
    coords: Tensor,
    options: Options,
    precision: torch.dtype,
    unsigned: bool = False,
) -> Tensor:
    """The definition. Each query has a map of its products with a level, which it samples."""
    batch, height, width, _ = queries.shape
    shifts = torch.arange(-options.radius, options.radius + 1, device=queries.device)
    windows = []
    for number, level in enumerate(levels):
        volume = queries.flatten(1, 2) @ level.flatten(1, 2).mT
        maps = volume.reshape(batch * height * width, level.shape[1], level.shape[2], 1, 1)
        axes = []
        for axis in 0, 1:
            centres = coords[:, 1 - axis].reshape(maps.shape[0], 1, 1, 1, 1)
            anchors = shifts.view(-1, *[1] * (2 + axis))  # The shift along x is the slow index.
            side = level.shape[1 + axis]
            axes.append(
                _sampling.displaced(
                    anchors, centres, side, precision, open_border=False, unsigned=unsigned, scale=0.5**number
                )
            )
        corners = _sampling.corners(axes[0], axes[1], maps.shape, level.shape[2])
        window = _sampling.Sampling(maps, maps.new_ones(()), corners).sample()
        windows.append(window.reshape(batch, height, width, len(shifts) ** 2))
    return torch.cat(windows, 3).permute(0, 3, 1, 2) * options.scale


@operator(
    "accelops::pyramid_lookup",
    shape=output_shape,
    autocast="float32",
    operations=lambda queries, fine, coarse, coords, options: operations(
        math.prod(queries[:3]), queries[3], options.num_levels, options.radius
    ),
    onnx=by_volumes,
    package=__name__,
)
def op(
    queries: _Queries, fine: _Fine, coarse: _Coarse, coords: Coords, options: Options, precision: Precision
) -> Tensor:
    return looked_up(queries, levels_of(fine, coarse, options.num_levels), coords, options, precision)
