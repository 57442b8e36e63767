"""The part of `deform_conv2d` that samples: the columns of some output pixels, which a GEMM then multiplies.

`input` has a channels-last map for each group of offsets. `offset` and `mask` are `deform_conv2d`'s, or a box of them.
Tap `(i, j)` of the box's pixel `(u, v)` lies at `origin + (u, v)*stride + (i, j)*dilation`, before its offset. The
result is `(N, Ho*Wo, Gd, K, D)`.
"""

import math
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from accelops.extend import ChannelsLast, Kind, Operand, Pair, Precision, Shape, Size, operator, pair

from .. import _sampling

Offset = Annotated[Tensor, Operand("N 2*Gd*K Ho Wo", precise=True, fold=0, permuted=(0, 2, 3, 1))]
Mask = Annotated[Tensor | None, Operand("N Gd*K Ho Wo", precise=True, fold=0, permuted=(0, 2, 3, 1))]
_Input = Annotated[Tensor, Operand("N Gd H W D", fold=0)]


def _origin(name: str, value: object) -> Pair:
    return pair(name, value, -_sampling.MAX_SIDE, _sampling.MAX_SIDE)


class Options(NamedTuple):
    kernel_size: Size = (3, 3)
    stride: Size = (1, 1)
    origin: Annotated[Pair, Kind("int[2]", _origin)] = (0, 0)
    dilation: Size = (1, 1)
    channels_last: ChannelsLast = False  # This is the format of the gradients of `offset` and `mask`.
    open_border: bool = False


def check_taps(batch: int, channels: int, offset: Shape, mask: Shape | None, kernel_size: Pair, size: Pair) -> None:
    """`size` is the output's."""
    taps = kernel_size[0] * kernel_size[1]
    groups = offset[1] // (2 * taps)
    if groups == 0 or channels % groups or tuple(offset) != (batch, 2 * groups * taps, *size):
        raise ValueError(
            f"offset has shape {tuple(offset)}; pass ({batch}, {2 * taps}*Gd, {size[0]}, {size[1]}): a (dy, dx) for "
            f"each of {taps} taps at each pixel of the output, in Gd groups that divide input's {channels} channels"
        )
    if mask is not None and tuple(mask) != (expected := (batch, groups * taps, *size)):
        raise ValueError(f"mask has shape {tuple(mask)}; pass {expected}, one for each (dy, dx) of offset")


def output_shape(input: Shape, offset: Shape, mask: Shape | None, options: Options) -> Shape:
    batch, groups, height, width, depth = input
    taps = math.prod(options.kernel_size)
    check_taps(batch, groups, offset, mask, options.kernel_size, (offset[2], offset[3]))
    if offset[1] != 2 * groups * taps:
        raise ValueError(f"offset has shape {tuple(offset)}; pass {2 * taps} channels for each of {groups} groups")
    _sampling.check_sides("input", (batch, groups * depth, height, width))
    for axis, count in enumerate(offset[2:]):
        span = (count - 1) * options.stride[axis] + (options.kernel_size[axis] - 1) * options.dilation[axis]
        if isinstance(span, int) and options.origin[axis] + span > _sampling.MAX_SIDE:
            raise ValueError(f"offset has shape {tuple(offset)}; split it: its taps lie beyond {_sampling.MAX_SIDE}")
    return batch, offset[2] * offset[3], groups, taps, depth


def columns(
    input: Tensor, offset: Tensor, mask: Tensor | None, options: Options, precision: torch.dtype, unsigned: bool = False
) -> Tensor:
    """The definition. To the sampler, each tap is an output pixel of its own."""
    batch, groups, height, width, _ = input.shape
    _, _, rows, places = offset.shape
    taps = math.prod(options.kernel_size)
    pairs = offset.reshape(batch, groups, taps, 2, rows * places).permute(0, 4, 2, 1, 3)
    pixel = torch.arange(rows * places, device=input.device).view(-1, 1, 1, 1)
    tap = torch.arange(taps, device=input.device).view(-1, 1, 1)
    outputs, steps = (pixel // places, pixel % places), (tap // options.kernel_size[1], tap % options.kernel_size[1])
    axes = []
    for axis, side in enumerate((height, width)):
        anchors = options.origin[axis] + outputs[axis] * options.stride[axis] + steps[axis] * options.dilation[axis]
        along = pairs[..., axis, None]
        axes.append(
            _sampling.displaced(anchors, along, side, precision, open_border=options.open_border, unsigned=unsigned)
        )
    maps = input.permute(0, 2, 3, 1, 4)
    factors = (
        input.new_ones(()) if mask is None else mask.reshape(batch, groups, taps, rows * places, 1).transpose(1, 3)
    )
    samples = _sampling.Sampling(maps, factors, _sampling.corners(axes[0], axes[1], maps.shape, width)).sample()
    return samples.transpose(2, 3)


@operator(
    "accelops::deform_columns",
    shape=output_shape,
    operations=lambda input, offset, mask, options: 8 * math.prod(output_shape(input, offset, mask, options)),
    package=__name__,
)
def op(input: _Input, offset: Offset, mask: Mask, options: Options, precision: Precision) -> Tensor:
    return columns(input, offset, mask, options, precision)
