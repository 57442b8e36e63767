"""DCNv1 and DCNv2: a convolution whose taps are displaced. `_deform_columns` has the part that samples."""

import math
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from accelops.extend import (
    ChannelsLast,
    IntOrPair,
    Margin,
    Operand,
    Precision,
    Shape,
    Size,
    Terms,
    check_tensor,
    operator,
)

from .. import _convolution, _deform_columns, _sampling
from .._deform_columns import Mask, Offset

Input = Annotated[Tensor, Operand("N C H W", fold=0, permuted=(0, 2, 3, 1))]
Weight = Annotated[Tensor, Operand("O C/groups kh kw", permuted=(0, 2, 3, 1))]
Bias = Annotated[Tensor | None, Operand("O")]


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    mask: Tensor | None = None,
    *,
    open_border: bool = False,
) -> Tensor:
    """A convolution in which each tap is a bilinear sample at its own offset, times its mask.

    The arguments are those of `torchvision.ops.deform_conv2d`. There are `K = kh*kw` taps, in row-major order. The
    shapes give the convolution's groups, and the `Gd` groups of channels that share their offsets.

    Args:
        input: `(N, C, H, W)`.
        offset: `(N, Gd*K*2, Ho, Wo)`, as (dy, dx) pairs. It may be float32 beside a half `input`.
        weight: `(O, C/groups, kh, kw)`.
        bias: `(O,)`.
        stride, padding, dilation: The taps' grid, as in a convolution.
        mask: `(N, Gd*K, Ho, Wo)`, used as it is. It may be float32 beside a half `input`. DCNv1 has none.
        open_border: A tap at exactly -1 gives its offset no gradient, as in mmcv, BasicSR and CharlesShang's DCNv2.
            Otherwise it gives the one from the right, as in torchvision. A new padded layer has such taps.

    Returns:
        `(N, O, Ho, Wo)`, in `input`'s dtype and in the memory format that `F.conv2d` would give.

    >>> ramp = torch.arange(4.0).view(1, 1, 1, 4)
    >>> half_a_pixel_right = torch.tensor([0.0, 0.5]).view(1, 2, 1, 1).expand(1, 2, 1, 4)
    >>> accelops.deform_conv2d(ramp, half_a_pixel_right, torch.ones(1, 1, 1, 1))
    tensor([[[[0.5000, 1.5000, 2.5000, 1.5000]]]])
    """
    check_tensor("input", input)
    channels_last = _convolution.gives_channels_last(input, weight)
    return op(input, offset, weight, bias, mask, (stride, padding, dilation, channels_last, open_border))


class Options(NamedTuple):
    stride: Size = (1, 1)
    padding: Margin = (0, 0)
    dilation: Size = (1, 1)
    channels_last: ChannelsLast = False
    open_border: bool = False

    def of_columns(self, weight: Shape) -> _deform_columns.Options:
        """For all of the output's pixels."""
        return _deform_columns.Options(
            kernel_size=(weight[2], weight[3]),
            stride=self.stride,
            origin=(-self.padding[0], -self.padding[1]),
            dilation=self.dilation,
            channels_last=self.channels_last,
            open_border=self.open_border,
        )


def by_group(input: Tensor, offset: Tensor, weight: Tensor) -> Tensor:
    """The view `(N, Gd, H, W, D)` of the input, with a map for each group of offsets."""
    groups = offset.shape[1] // (2 * weight.shape[2] * weight.shape[3])
    return torch.unflatten(input, 1, (groups, -1)).movedim(2, 4)


def output_shape(
    input: Shape, offset: Shape, weight: Shape, bias: Shape | None, mask: Shape | None, options: Options
) -> Shape:
    batch, channels = input[:2]
    _convolution.check_shapes(input, weight, bias, outputs=weight[0])
    if channels % weight[1] or weight[0] % (channels // weight[1]):
        raise ValueError(
            f"weight has shape {tuple(weight)}; pass (O, {channels}/groups, kh, kw) for input's {channels} channels, "
            "with groups that divide O too"
        )
    _sampling.check_sides("input", input, options.padding)
    size = _convolution.output_size(input, weight, options)
    _deform_columns.check_taps(batch, channels, offset, mask, (weight[2], weight[3]), size)
    return batch, weight[0], *size


def _operations(
    input: Shape, offset: Shape, weight: Shape, bias: Shape | None, mask: Shape | None, options: Options
) -> int:
    """Those of a dense convolution. The sampling is left out, as the limit of its speed is not arithmetic."""
    return 2 * offset[0] * offset[2] * offset[3] * math.prod(weight)


def _convolved(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    options: Options,
    precision: torch.dtype,
    unsigned: bool = False,
) -> Tensor:
    maps, groups = by_group(input, offset, weight), input.shape[1] // weight.shape[1]
    columns = _deform_columns.columns(maps, offset, mask, options.of_columns(weight.shape), precision, unsigned)
    rows = torch.unflatten(columns.permute(0, 2, 4, 3, 1).flatten(1, 3), 1, (groups, -1))
    products = torch.unflatten(weight.flatten(1), 0, (groups, -1)) @ rows
    output = products.reshape(offset.shape[0], weight.shape[0], offset.shape[2], offset.shape[3])
    return output if bias is None else output + bias[:, None, None]


def _terms(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    options: Options,
    precision: Precision,
) -> list[Terms]:
    def unsigned(input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None) -> Tensor:
        return _convolved(input, offset, weight, bias, mask, options, precision, unsigned=True)

    bias, mask = (None if each is None else each.abs() for each in (bias, mask))
    magnitudes = _sampling.magnitudes(unsigned, grad, input.abs(), offset, weight.abs(), bias, mask)
    outputs, pixels, taps = weight.shape[0], math.prod(offset.shape[2:]), math.prod(weight.shape[2:])
    of_a_tap = outputs + 4 * input.shape[1]
    numbers = [math.prod(weight.shape[1:]), outputs + pixels * taps, of_a_tap, len(input) * pixels]
    numbers += [len(input) * pixels] * (bias is not None) + [of_a_tap] * (mask is not None)
    return [Terms(magnitude, number) for magnitude, number in zip(magnitudes, numbers, strict=True)]


def _onnx(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    options: Options,
    precision: Precision,
) -> Tensor:
    """GridSample and MatMul. DeformConv needs opset 19, and an operator is not told which opset it is exported to."""
    (_, channels, height, width), (_, _, rows, columns) = input.shape, offset.shape
    outputs, depth, kh, kw = map(int, weight.shape)
    groups, offset_groups = int(channels) // depth, int(offset.shape[1]) // (2 * kh * kw)
    pairs = offset.to(precision).reshape(-1, kh, kw, 2, rows, columns)
    places = []
    for axis, (taps, pixels, side) in enumerate([(kh, rows, height), (kw, columns, width)]):
        steps = torch.arange(taps, device=input.device).reshape(-1, *[1] * (3 - axis)) * options.dilation[axis]
        starts = torch.arange(pixels, device=input.device).reshape(-1, *[1] * (1 - axis)) * options.stride[axis]
        anchors = (steps + starts - options.padding[axis]).to(precision) + 0.5
        places.append(((anchors + pairs[:, :, :, axis]) / side).reshape(-1, kh * kw, rows * columns))
    planes = input.to(precision).reshape(-1, groups * depth // offset_groups, height, width)
    samples = _sampling.grid_samples(planes, places[0], places[1])
    if mask is not None:
        samples = samples * mask.to(precision).reshape(-1, 1, kh * kw, rows * columns)
    filters = weight.to(precision).reshape(groups, outputs // groups, -1)
    output = (filters @ samples.reshape(-1, groups, depth * kh * kw, rows * columns)).reshape(
        -1, outputs, rows, columns
    )
    return output if bias is None else output + bias.to(precision)[:, None, None]


@operator(
    "accelops::deform_conv2d",
    tolerance=_terms,
    shape=output_shape,
    onnx=_onnx,
    operations=_operations,
    parts=[_deform_columns.op],
    package=__name__,
)
def op(
    input: Input, offset: Offset, weight: Weight, bias: Bias, mask: Mask, options: Options, precision: Precision
) -> Tensor:
    return _convolved(input, offset, weight, bias, mask, options, precision)
