"""DCNv2 by torch-npu's own operator, which samples all columns into a map and then convolves that.

It takes float32, and one tensor with all dx, then all dy, and then the mask. It adds each offset to its anchor in
float32, and gives a tap at exactly -1 no gradient.
"""

import math
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor

from accelops.extend import Plan, Shape, Tensors

from . import Options, op

op.load("kernels")  # The kernel there serves every backend, and the latest one comes first.

# With other channels, or with several groups of offsets, CANN does not sample on the AI core.
_CHANNEL_UNIT, _LEAST_CHANNELS = 8, 64
_BUFFER = 24_000  # This many numbers fit into half of a core's unified buffer.
_MOST_TAPS, _MOST_TERMS = 2048, 65535
_MOST_KERNEL_SIDE = 63  # It is the stride of the convolution.
_MOST_SIDE = 1023  # A padded side. Positions are then rounded by at most 2**-14 pixels.
_MOST_COLUMNS = 2**29  # The backward call holds four copies of them.
_FAR = 4096.0  # This offset leaves any such map.


def _within_limits(plan: Plan) -> bool:
    """The vendor sums the input's gradient by atomics, in no fixed order."""
    input, offset, weight = (spec.shape for spec in plan.inputs[plan.backward :][:3] if spec)
    channels, taps = input[1], weight[2] * weight[3]
    return (
        offset[1] == 2 * taps
        and channels % _CHANNEL_UNIT == 0
        and channels >= _LEAST_CHANNELS
        and channels * max(12, weight[3] + 4) + 6 * taps <= _BUFFER
        and taps <= _MOST_TAPS
        and taps * weight[1] <= _MOST_TERMS
        and max(weight[2:]) <= _MOST_KERNEL_SIDE
        and max(_padded_side(input, plan.options), *plan.options.stride, *plan.options.dilation) <= _MOST_SIDE
        and offset[0] * math.prod(offset[2:]) * taps * channels <= _MOST_COLUMNS
        and not (plan.backward and plan.needs[1] and not plan.options.open_border)
        and not (plan.backward and torch.are_deterministic_algorithms_enabled())
    )


def _padded_side(input: Shape, options: Options) -> int:
    return max(side + 2 * margin for side, margin in zip(input[2:], options.padding, strict=True))


class _Geometry(NamedTuple):
    kernel_size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    deformable_groups: int = 1
    modulated: bool = True


def _geometry(input: Tensor, weight: Tensor, options: Options) -> _Geometry:
    top, left = options.padding
    return _Geometry(
        kernel_size=[*weight.shape[2:]],
        stride=[1, 1, *options.stride],
        padding=[top, top, left, left],
        dilation=[1, 1, *options.dilation],
        groups=input.shape[1] // weight.shape[1],
    )


def _finite(offset: Tensor) -> Tensor:
    """The vendor converts each position to int32."""
    return offset.float().nan_to_num(_FAR).clamp_(-_FAR, _FAR)


def _kept_in_cells(offset: Tensor, side: int) -> Tensor:
    """Rounded to a whole pixel, a position would get the slope of the next cell, or at -1 none."""
    step = 2.0 ** (side.bit_length() - 24)
    cells = offset.floor()
    return offset.clamp(torch.where(offset == cells, cells, cells + step), cells + (1 - step))


def _packed(offset: Tensor, mask: Tensor | None) -> Tensor:
    dy, dx = offset[:, 0::2], offset[:, 1::2]
    factors = torch.ones_like(dx) if mask is None else mask.float()
    return torch.cat([dx, dy, factors], 1).contiguous()


@op.kernel("torch_npu", when=_within_limits)
def forward(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, options: Options
) -> Tensor:
    operands = input.float().contiguous(), weight.float().contiguous(), _packed(_finite(offset), mask)
    bias = None if bias is None else bias.float().contiguous()
    convolve = import_module("torch_npu").npu_deformable_conv2d
    output: Tensor = convolve(*operands, bias, *_geometry(input, weight, options))[0]
    return output


@op.kernel("torch_npu", backward=True, when=_within_limits)
def backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    options: Options,
) -> Tensors:
    """The columns are sampled again. A model that kept them would hold `K` times each layer's input."""
    vendor, geometry = import_module("torch_npu"), _geometry(input, weight, options)
    packed = _packed(_kept_in_cells(_finite(offset), _padded_side(input.shape, options)), mask)
    grad, input, weight = (each.float().contiguous() for each in (grad, input, weight))
    _, columns = vendor.npu_deformable_conv2d(input, weight, packed, None, *geometry)
    grad_input, grad_weight, grad_packed, grad_bias = vendor.npu_deformable_conv2dbk(
        input, grad, columns, weight, packed, *geometry
    )
    grad_dx, grad_dy, grad_mask = grad_packed.chunk(3, 1)
    return grad_input, torch.stack([grad_dy, grad_dx], 2).flatten(1, 2), grad_weight, grad_bias, grad_mask
