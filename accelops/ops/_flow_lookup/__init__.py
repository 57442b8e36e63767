"""RAFT's lookup in a pyramid of correlations. `_pyramid_lookup` has the part that is not preparation."""

import math
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from accelops.extend import Operand, Precision, Shape, Terms, operator

from .. import _pyramid_lookup as lookup
from .. import _sampling
from .._pyramid_lookup import Coords, Levels, Radius
from .._pyramid_lookup._onnx import by_volumes

First = Annotated[Tensor, Operand("N C H W", fold=0, permuted=(0, 2, 3, 1))]
Second = Annotated[Tensor, Operand("N C H2 W2", fold=0, permuted=(0, 2, 3, 1))]


def flow_lookup(fmap1: Tensor, fmap2: Tensor, coords: Tensor, num_levels: int = 4, radius: int = 4) -> Tensor:
    """Correlate each pixel of `fmap1` with a window of `fmap2` at each of its scales, without the all-pairs volume.

    Level `l` is `fmap2` after `l` mean poolings of 2 by 2, which drop an odd row or column. With `D = 2*radius + 1`,
    channel `l*D*D + i*D + j` is the pixel's dot product with the bilinear sample of level `l` at
    `(x/2**l + i - radius, y/2**l + j - radius)`, divided by the root of `C`. Everything outside a level is zero.

    For several lookups in the same maps, `accelops.nn.CorrBlock` prepares the levels once.

    Args:
        fmap1: `(N, C, H, W)`.
        fmap2: `(N, C, H2, W2)`.
        coords: `(N, 2, H, W)`, as (x, y) in pixels of `fmap2`. It may be float32 beside half maps.
        num_levels: The last one must still have a pixel.
        radius: From 0 to 127.

    Returns:
        `(N, num_levels*D*D, H, W)`, in the maps' dtype.

    >>> ramp = torch.arange(4.0).view(1, 1, 1, 4)
    >>> coords = torch.tensor([1.5, 0.0]).view(1, 2, 1, 1)
    >>> accelops.flow_lookup(torch.ones(1, 1, 1, 1), ramp, coords, num_levels=1, radius=1).view(3, 3)
    tensor([[0.0000, 0.5000, 0.0000],
            [0.0000, 1.5000, 0.0000],
            [0.0000, 2.5000, 0.0000]])
    """
    return op(fmap1, fmap2, coords, (num_levels, radius))


class Options(NamedTuple):
    num_levels: Levels = 4
    radius: Radius = 4

    def of_lookup(self, channels: int) -> lookup.Options:
        return lookup.Options(self.num_levels, self.radius, scale=1 / math.sqrt(channels))


def output_shape(fmap1: Shape, fmap2: Shape, coords: Shape, options: Options) -> Shape:
    batch, channels, height, width = fmap1
    for name, shape in ("fmap1", fmap1), ("fmap2", fmap2):
        if any(size == 0 for size in shape[1:]):
            raise ValueError(f"{name} has shape {tuple(shape)}; only the batch may be empty")
        _sampling.check_sides(name, shape)
    if (fmap2[0], fmap2[1]) != (batch, channels):
        raise ValueError(f"fmap2 has shape {tuple(fmap2)}; pass ({batch}, {channels}, H2, W2), as fmap1 has")
    lookup.check_levels(fmap2, options.num_levels)
    if tuple(coords) != (batch, 2, height, width):
        raise ValueError(
            f"coords has shape {tuple(coords)}; pass {(batch, 2, height, width)}, an (x, y) for each pixel of fmap1"
        )
    return batch, options.num_levels * (2 * options.radius + 1) ** 2, height, width


def _looked_up(
    fmap1: Tensor, fmap2: Tensor, coords: Tensor, options: Options, precision: torch.dtype, unsigned: bool = False
) -> Tensor:
    queries, fine, coarse = lookup.prepared(fmap1, fmap2, options.num_levels)
    levels = lookup.levels_of(fine, coarse, options.num_levels)
    return lookup.looked_up(queries, levels, coords, options.of_lookup(fmap1.shape[1]), precision, unsigned)


def _terms(
    grad: Tensor, fmap1: Tensor, fmap2: Tensor, coords: Tensor, options: Options, precision: Precision
) -> list[Terms]:
    def unsigned(fmap1: Tensor, fmap2: Tensor, coords: Tensor) -> Tensor:
        return _looked_up(fmap1, fmap2, coords, options, precision, unsigned=True)

    magnitudes = _sampling.magnitudes(unsigned, grad, fmap1.abs(), fmap2.abs(), coords)
    _, channels, height, width = fmap1.shape
    window = options.num_levels * (2 * options.radius + 2) ** 2
    numbers = 4 * channels, window, options.num_levels * height * width, window * channels
    return [Terms(magnitude, number) for magnitude, number in zip(magnitudes, numbers, strict=True)]


def _onnx(fmap1: Tensor, fmap2: Tensor, coords: Tensor, options: Options, precision: Precision) -> Tensor:
    features = lookup.prepared(fmap1, fmap2, options.num_levels)
    return by_volumes(*features, coords, options.of_lookup(fmap1.shape[1]), precision)


@operator(
    "accelops::flow_lookup",
    tolerance=_terms,
    shape=output_shape,
    onnx=_onnx,
    operations=lambda fmap1, fmap2, coords, options: lookup.operations(math.prod(coords) // 2, fmap1[1], *options),
    parts=[lookup.op],
    package=__name__,
)
def op(fmap1: First, fmap2: Second, coords: Coords, options: Options, precision: Precision) -> Tensor:
    return _looked_up(fmap1, fmap2, coords, options, precision)
