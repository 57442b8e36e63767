"""Depthwise convolution: each channel has filters of its own."""

from typing import Annotated, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from accelops.extend import ChannelsLast, IntOrPair, Margin, Operand, Shape, Size, operator

from .. import _convolution, _vendor

Input = Annotated[Tensor, Operand("N C H W", fold=1, permuted=(0, 2, 3, 1))]
Weight = Annotated[Tensor, Operand("C*M 1 kh kw", fold=0)]
Bias = Annotated[Tensor | None, Operand("C*M", fold=0)]


def depthwise_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair | str = 0,
    dilation: IntOrPair = 1,
) -> Tensor:
    """`F.conv2d(input, weight, bias, stride, padding, dilation, groups=C)`.

    Args:
        input: `(N, C, H, W)` or `(C, H, W)`.
        weight: `(C*M, 1, kh, kw)`, for a multiplier of `M`.
        bias: `(C*M,)`.
        padding: in pixels, or "same" or "valid".

    Returns:
        `(N, C*M, Ho, Wo)`, in `input`'s memory format.

    >>> accelops.depthwise_conv2d(torch.ones(1, 4, 8, 8), torch.ones(4, 1, 3, 3), padding="same").shape
    torch.Size([1, 4, 8, 8])
    """
    return _convolution.convolve(op, input, weight, bias, stride, padding, dilation)


class Options(NamedTuple):
    stride: Size = (1, 1)
    padding: Margin = (0, 0)
    dilation: Size = (1, 1)
    channels_last: ChannelsLast = False


def output_shape(input: Shape, weight: Shape, bias: Shape | None, options: Options) -> Shape:
    _convolution.check_shapes(input, weight, bias, weight[0])
    if weight[1] != 1 or weight[0] % input[1]:
        raise ValueError(f"weight has shape {tuple(weight)}; pass (C*M, 1, kh, kw) for input's C = {input[1]} channels")
    return input[0], weight[0], *_convolution.output_size(input, weight, options)


def conv2d(input: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    return F.conv2d(input, weight, bias, *options[:3], int(input.shape[1]))


def _operations(input: Shape, weight: Shape, bias: Shape | None, options: Options) -> int:
    """Products with padding are not counted."""
    products = 2 * input[0] * weight[0]
    for axis, outputs in enumerate(_convolution.output_size(input, weight, options)):
        starts = [k * options.dilation[axis] - options.padding[axis] for k in range(weight[2 + axis])]
        products *= sum(0 <= at + i * options.stride[axis] < input[2 + axis] for at in starts for i in range(outputs))
    return products


@operator(
    "accelops::depthwise_conv2d",
    gradient="bilinear",
    tolerance="sum_of_products",
    shape=output_shape,
    operations=_operations,
    flops=_convolution.flops,
    onnx=conv2d,
    vendor=_vendor.depthwise,
    package=__name__,
)
def op(input: Input, weight: Weight, bias: Bias, options: Options) -> Tensor:
    return _convolution.reference(input, weight, bias, options, input.shape[1])
