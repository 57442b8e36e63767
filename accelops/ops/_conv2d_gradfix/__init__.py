"""The operator behind `accelops.conv2d_gradfix`: any convolution, under the bilinear gradient rule."""

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import ChannelsLast, Count, Margin, Operand, Plan, Shape, Size, operator

from .. import _convolution

Input = Annotated[Tensor, Operand("N C H W", fold=1, permuted=(0, 2, 3, 1))]
Weight = Annotated[Tensor, Operand("O C/groups kh kw", fold=0, permuted=(0, 2, 3, 1))]
Bias = Annotated[Tensor | None, Operand("O", fold=0)]


class Options(NamedTuple):
    stride: Size = (1, 1)
    padding: Margin = (0, 0)
    dilation: Size = (1, 1)
    channels_last: ChannelsLast = False
    groups: Count = 1
    transposed: bool = False
    output_padding: Margin = (0, 0)


def skips_weights() -> bool:
    """Callers assign this flag of the public module."""
    return bool(sys.modules["accelops.conv2d_gradfix"].weight_gradients_disabled)


def _wanted(needs: Sequence[bool]) -> tuple[bool, ...]:
    for_input, for_weight, for_bias = needs
    return for_input, for_weight and not skips_weights(), for_bias


def is_depthwise(plan: Plan) -> bool:
    weight = plan.inputs[plan.backward + 1]
    assert weight is not None
    return bool(plan.options.groups > 1 and weight.shape[1] == 1)


def may_be_zeros(grad: Tensor) -> bool:
    """A quick test, which the low bytes of the first element settle for most tensors without a call of ATen.

    Only on the CPU can one look without a synchronisation.
    """
    first = grad.is_cpu and grad.data_ptr()
    if not first or any(ctypes.string_at(first, grad.itemsize - 1)):
        return False
    return not grad[0, 0].any()


def output_shape(input: Shape, weight: Shape, bias: Shape | None, options: Options) -> Shape:
    channels, groups = input[1], options.groups
    outputs = weight[1] * groups if options.transposed else weight[0]
    if channels % groups or outputs % groups:
        raise ValueError(f"groups is {groups}; pass a divisor of the {channels} input and {outputs} output channels")
    if (weight[0] if options.transposed else weight[1] * groups) != channels:
        expected = f"{channels}, O/{groups}" if options.transposed else f"O, {channels // groups}"
        raise ValueError(f"weight has shape {tuple(weight)}; pass ({expected}, kh, kw) for input's {channels} channels")
    _convolution.check_shapes(input, weight, bias, outputs)
    if not options.transposed:
        if any(options.output_padding):
            raise ValueError(f"output_padding is {options.output_padding}; pass 0 unless the convolution is transposed")
        return input[0], outputs, *_convolution.output_size(input, weight, options)
    return input[0], outputs, *(_transposed_size(input[2 + axis], weight[2 + axis], options, axis) for axis in (0, 1))


def _transposed_size(size: int, kernel: int, options: Options, axis: int) -> int:
    stride, padding, dilation, extra = (each[axis] for each in (*options[:3], options.output_padding))
    if extra >= max(stride, dilation):
        raise ValueError(f"output_padding is {options.output_padding}; pass less than the stride or the dilation")
    whole: int = (size - 1) * stride + dilation * (kernel - 1) + 1 + extra
    if whole <= 2 * padding:
        raise ValueError(f"padding is {options.padding}, which crops all {whole} pixels of the output; pass less")
    return whole - 2 * options.padding[axis]


def plain(input: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    stride, padding, dilation, _, groups, transposed, output_padding = options
    return torch.convolution(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups)


def _operations(input: Shape, weight: Shape, bias: Shape | None, options: Options) -> int:
    pixels = input[2:] if options.transposed else _convolution.output_size(input, weight, options)
    return 2 * input[0] * math.prod(pixels) * math.prod(weight)


@operator(
    "accelops::conv2d_gradfix",
    gradient="bilinear",
    tolerance="sum_of_products",
    shape=output_shape,
    operations=_operations,
    flops=_convolution.flops,
    onnx=plain,
    wanted=_wanted,
    folded=lambda options, count: options._replace(groups=options.groups * count),
    package=__name__,
)
def op(input: Input, weight: Weight, bias: Bias, options: Options) -> Tensor:
    if not options.transposed:
        return _convolution.reference(input, weight, bias, options, options.groups)
    # Spread the pixels a stride apart, convolve with the mirrored weight wherever it overlaps them, and crop.
    (sh, sw), (ph, pw), (dh, dw) = options[:3]
    _, _, rows, columns = output_shape(input.shape, weight.shape, None, options)
    spread = F.pad(input[:, :, :, None, :, None], (0, sw - 1, 0, 0, 0, sh - 1)).flatten(4).flatten(2, 3)
    mirrored = torch.unflatten(weight, 0, (options.groups, -1)).transpose(1, 2).flatten(0, 1).flip(2, 3)
    overlapping = Options(padding=(dh * (weight.shape[2] - 1), dw * (weight.shape[3] - 1)), dilation=(dh, dw))
    whole = _convolution.reference(F.pad(spread, (0, dw, 0, dh)), mirrored, bias, overlapping, options.groups)
    return whole[:, :, ph : ph + rows, pw : pw + columns]
