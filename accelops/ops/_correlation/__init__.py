"""Correlation: the cost volume of optical-flow and stereo networks."""

import math
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import IntOrPair, Margin, Operand, Pair, Shape, Size, ceil_div, operator, pair

from .._window import window_output

_MAX_DISPLACEMENT = 2**23 - 1  # The patch then stays within the limit of an option.
Map = Annotated[Tensor, Operand("N C H W", fold=0, permuted=(0, 2, 3, 1))]


def correlation(
    input1: Tensor,
    input2: Tensor,
    kernel_size: IntOrPair = 1,
    max_displacement: IntOrPair = 1,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    dilation_patch: IntOrPair = 1,
) -> Tensor:
    """Sum the products of two feature maps over channels and a window, at every displacement of the second.

    With `y = ho*stride - padding + i*dilation`, `x` likewise, and zeros outside the maps:

        out[n, p, q, ho, wo] = sum over c, i, j of
            input1[n, c, y, x] * input2[n, c, y + (p - rh)*dilation_patch, x + (q - rw)*dilation_patch]

    Args:
        input1, input2: `(N, C, H, W)`, of one floating dtype.
        kernel_size, stride, padding, dilation: the window, as in a convolution.
        max_displacement: `(rh, rw)`, the steps searched to each side.
        dilation_patch: the pixels in one step.

    Returns:
        `(N, 2*rh + 1, 2*rw + 1, Ho, Wo)`. It is not divided by `C`.

    >>> ones = torch.ones(1, 8, 5, 6)
    >>> accelops.correlation(ones, ones, max_displacement=2).shape
    torch.Size([1, 5, 5, 5, 6])
    """
    return op(input1, input2, (kernel_size, patch_size(max_displacement), stride, padding, dilation, dilation_patch))


def patch_size(max_displacement: IntOrPair) -> Pair:
    rh, rw = pair("max_displacement", max_displacement, 0, _MAX_DISPLACEMENT)
    return 2 * rh + 1, 2 * rw + 1


class Options(NamedTuple):
    kernel_size: Size = (1, 1)
    patch_size: Size = (3, 3)  # This is the number of displacements, which may be even.
    stride: Size = (1, 1)
    padding: Margin = (0, 0)
    dilation: Size = (1, 1)
    dilation_patch: Size = (1, 1)

    def shifts(self, axis: int) -> list[int]:
        steps = self.patch_size[axis]
        return [(step - (steps - 1) // 2) * self.dilation_patch[axis] for step in range(steps)]


def output_shape(input1: Shape, input2: Shape, options: Options) -> Shape:
    if input1 != input2:
        raise ValueError(f"input2 has shape {tuple(input2)}; give it input1's shape, {tuple(input1)}")
    return (input1[0], *options.patch_size, *window_output(input1[2], input1[3], options.kernel_size, options))


def _operations(input1: Shape, input2: Shape, options: Options) -> int:
    """No kernel needs the products with padding, or those at the pixels that a window of one pixel strides over."""
    overlaps = []
    for axis, size in enumerate(input1[2:]):
        spacing = options.stride[axis] if options.kernel_size[axis] == 1 else 1
        overlaps.append(sum(ceil_div(max(size - abs(shift), 0), spacing) for shift in options.shifts(axis)))
    return 2 * input1[0] * input1[1] * math.prod(overlaps)


def _window_sums(planes: Tensor, options: Options) -> Tensor:
    (kh, kw), _, (sh, sw), (ph, pw), (dh, dw), _ = options
    rows, columns = window_output(planes.shape[2], planes.shape[3], (kh, kw), options)
    volume = F.pad(planes, (pw, pw, ph, ph))
    window = [volume[..., i * dh :: sh, j * dw :: sw][..., :rows, :columns] for i in range(kh) for j in range(kw)]
    return torch.stack(window).sum(0).reshape(planes.shape[0], *options.patch_size, rows, columns)


def _onnx(input1: Tensor, input2: Tensor, options: Options, precision: torch.dtype) -> Tensor:
    """It takes a row of displacements at a time, since the exporter takes long over each node."""
    _, _, height, width = input1.shape
    ys, xs = options.shifts(0), options.shifts(1)
    padded = F.pad(input2.to(precision), (-xs[0], xs[-1], -ys[0], ys[-1]))
    shifted = torch.stack([padded[..., dx - xs[0] : dx - xs[0] + width] for dx in xs], 1)
    rows = [(input1[:, None] * shifted[..., dy - ys[0] : dy - ys[0] + height, :]).sum(2) for dy in ys]
    return _window_sums(torch.cat(rows, 1), options)


@operator(
    "accelops::correlation",
    gradient="bilinear",
    tolerance="sum_of_products",
    shape=output_shape,
    operations=_operations,
    onnx=_onnx,
    package=__name__,
)
def op(input1: Map, input2: Map, options: Options) -> Tensor:
    _, _, height, width = input1.shape

    def shifted(dy: int, dx: int) -> Tensor:
        dy, dx = max(-height, min(dy, height)), max(-width, min(dx, width))
        return F.pad(input2, (-dx, dx, -dy, dy)) if input2.numel() else input2

    planes = [(input1 * shifted(dy, dx)).sum(1) for dy in options.shifts(0) for dx in options.shifts(1)]
    return _window_sums(torch.stack(planes, 1), options)
