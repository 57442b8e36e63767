"""DCNv4: DCNv3 with its offsets and weights in one tensor."""

import math
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import IntOrPair, Operand, Precision, Shape, Terms, ceil_div, operator

from .. import _dcnv3
from .._dcnv3 import Map, Options

Packed = Annotated[Tensor, Operand("N Ho Wo G*3*P", precise=True, fold=0, permuted=(0, 3, 1, 2))]


def dcnv4(
    input: Tensor,
    offset_mask: Tensor,
    kernel_size: IntOrPair = 3,
    stride: IntOrPair = 1,
    padding: IntOrPair = 1,
    dilation: IntOrPair = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Tensor:
    """`accelops.dcnv3`, with one tensor that is read in place for both its offset and its mask.

    Args:
        input: `(N, H, W, G*D)`.
        offset_mask: `(N, Ho, Wo, G*3*P)`: for each group `2*P` offsets and then `P` weights, which are used as they
            are. It may be padded at the very end to a multiple of 8, and may be float32 beside a half `input`.

    Returns:
        `(N, Ho, Wo, G*D)`, in `input`'s dtype.

    >>> accelops.dcnv4(torch.ones(1, 5, 6, 8), torch.zeros(1, 5, 6, 56), groups=2).shape
    torch.Size([1, 5, 6, 8])
    """
    return op(input, offset_mask, (kernel_size, stride, padding, dilation, groups, offset_scale, remove_center))


def padded_width(options: Options) -> int:
    return ceil_div(3 * options.groups * options.tap_count(), 8) * 8


def output_shape(input: Shape, offset_mask: Shape, options: Options) -> Shape:
    *pixels, channels = _dcnv3.sampled_shape(input, options)
    widths = 3 * options.groups * options.tap_count(), padded_width(options)
    if list(offset_mask[:3]) != pixels or offset_mask[3] not in widths:
        raise ValueError(
            f"offset_mask has shape {tuple(offset_mask)}; pass {(*pixels, widths[0])}, or pad that to {widths[1]}: "
            f"3 for each of {options.tap_count()} taps and {options.groups} groups at each pixel of the output"
        )
    return (*pixels, channels)


def unpacked(offset_mask: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    pixels, groups, taps = offset_mask.shape[:3], options.groups, options.tap_count()
    parts = offset_mask.narrow(3, 0, 3 * groups * taps).reshape(*pixels, groups, 3 * taps).split([2 * taps, taps], 4)
    return parts[0].reshape(*pixels, groups * 2 * taps), parts[1].reshape(*pixels, groups * taps)


def _packed(offset: Tensor, mask: Tensor, like: Tensor, options: Options) -> Tensor:
    pixels, groups, taps = like.shape[:3], options.groups, options.tap_count()
    parts = torch.cat([offset.reshape(*pixels, groups, 2 * taps), mask.reshape(*pixels, groups, taps)], 4)
    return F.pad(parts.reshape(*pixels, 3 * groups * taps), (0, like.shape[3] - 3 * groups * taps))


def _gradients(grad: Tensor, input: Tensor, packed: Tensor, options: Options, precision: Precision) -> list[Tensor]:
    grad_input, *parts = _dcnv3.sampling(precision, input, *unpacked(packed, options), options).gradients(grad)
    return [grad_input.flatten(3), _packed(parts[0], parts[1], packed, options)]


def _terms(grad: Tensor, input: Tensor, packed: Tensor, options: Options, precision: Precision) -> list[Terms]:
    operands = input, *unpacked(packed, options)
    *maps, offset, mask = _dcnv3.sampling(precision, *operands, options).terms(grad, *operands)
    magnitude = _packed(offset.magnitude, mask.magnitude, packed, options)
    number = _packed(torch.as_tensor(offset.number), torch.as_tensor(mask.number), packed, options)
    return [*maps, Terms(magnitude, number)]


@operator(
    "accelops::dcnv4",
    gradient=_gradients,
    tolerance=_terms,
    shape=output_shape,
    operations=lambda input, packed, options: 8 * math.prod(packed[:3]) * options.tap_count() * input[3],
    onnx=lambda input, packed, options, precision: _dcnv3.onnx(input, *unpacked(packed, options), options, precision),
    package=__name__,
)
def op(input: Map, offset_mask: Packed, options: Options, precision: Precision) -> Tensor:
    return _dcnv3.sampling(precision, input, *unpacked(offset_mask, options), options).sample().flatten(3)
