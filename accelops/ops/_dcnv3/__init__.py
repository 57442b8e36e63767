"""DCNv3: InternImage's deformable convolution."""

import math
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from accelops.extend import Count, IntOrPair, Margin, Operand, Pair, Precision, Real, Shape, Size, operator, sum_dtype

from .. import _sampling
from .._window import window_output

Map = Annotated[Tensor, Operand("N H W G*D", fold=0, permuted=(0, 3, 1, 2))]
Offset = Annotated[Tensor, Operand("N Ho Wo G*P*2", precise=True, fold=0, permuted=(0, 3, 1, 2))]
Mask = Annotated[Tensor, Operand("N Ho Wo G*P", precise=True, fold=0, permuted=(0, 3, 1, 2))]


def dcnv3(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: IntOrPair = 3,
    stride: IntOrPair = 1,
    padding: IntOrPair = 1,
    dilation: IntOrPair = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Tensor:
    """Sum bilinear samples of each group of channels, taken at displaced taps and weighted by a mask.

    There are `P = kh*kw - remove_center` taps, in x-major order. With `c = (dilation*(kw - 1)) // 2`, a tap of column
    `i` samples at `x = (wo*stride - padding + c) + (i*dilation - c + offset_x)*offset_scale`, and `y` likewise. A tap
    counts only if `-1 < x < W` and `-1 < y < H`; everything outside the map is zero.

    Args:
        input: `(N, H, W, G*D)`.
        offset: `(N, Ho, Wo, G*P*2)`, as (x, y) pairs. It may be float32 beside a half `input`.
        mask: `(N, Ho, Wo, G*P)`, used as it is. It may be float32 beside a half `input`.
        kernel_size, stride, padding, dilation: the taps' grid, as in a convolution.
        groups: `G`.
        offset_scale: stretches the grid and the offsets about the grid's centre.
        remove_center: drops the centre tap of an odd kernel.

    Returns:
        `(N, Ho, Wo, G*D)`, in `input`'s dtype.

    >>> accelops.dcnv3(torch.ones(1, 5, 6, 8), torch.zeros(1, 5, 6, 36), torch.ones(1, 5, 6, 18), groups=2).shape
    torch.Size([1, 5, 6, 8])
    """
    return op(input, offset, mask, (kernel_size, stride, padding, dilation, groups, offset_scale, remove_center))


class Options(NamedTuple):
    kernel_size: Size = (3, 3)
    stride: Size = (1, 1)
    padding: Margin = (1, 1)
    dilation: Size = (1, 1)
    groups: Count = 1
    offset_scale: Real = 1.0
    remove_center: bool = False

    def tap_count(self) -> int:
        kh, kw = self.kernel_size
        if self.remove_center and not (kh % 2 and kw % 2):
            raise ValueError(f"kernel_size is {self.kernel_size}, which has no centre; remove_center needs odd sizes")
        return kh * kw - self.remove_center

    def centre(self, axis: int) -> int:
        return self.dilation[axis] * (self.kernel_size[axis] - 1) // 2

    def steps(self) -> list[Pair]:
        """Each tap's (y, x) from the centre."""
        (kh, kw), (dh, dw) = self.kernel_size, self.dilation
        grid = [(j * dh - self.centre(0), i * dw - self.centre(1)) for i in range(kw) for j in range(kh)]
        return [step for step in grid if not (self.remove_center and step == (0, 0))]

    def counted_steps(self, like: Tensor) -> list[Tensor]:
        """`steps` as a tensor for each axis, made on the device: a copy from the host would wait."""
        (kh, kw), (dh, dw) = self.kernel_size, self.dilation
        taps = torch.arange(self.tap_count(), device=like.device)
        if self.remove_center:
            taps = taps + (taps >= kh * kw // 2).long()
        steps = taps % kh * dh - self.centre(0), taps // kh * dw - self.centre(1)
        return [each.to(sum_dtype(like.dtype)) for each in steps]

    def anchors(self, axis: int, outputs: int, device: torch.device | None = None) -> Tensor:
        """The centre of each output's taps, shaped to broadcast against `(N, Ho, Wo, G, P)`."""
        centres = torch.arange(outputs, device=device) * self.stride[axis] - self.padding[axis] + self.centre(axis)
        return centres.view(outputs, *[1] * (3 - axis))

    def by_group(self, tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 3, (self.groups, tensor.shape[3] // self.groups))


def sampled_shape(input: Shape, options: Options) -> Shape:
    batch, height, width, channels = input
    if channels % options.groups:
        raise ValueError(
            f"groups is {options.groups}; pass a divisor of input's {channels} channels, which are its last axis"
        )
    for side, padding in zip((height, width), options.padding, strict=True):
        if isinstance(side, int) and side + 2 * padding > _sampling.MAX_SIDE:
            raise ValueError(f"input has shape {tuple(input)}; split it: a padded side is at most {_sampling.MAX_SIDE}")
    return batch, *window_output(height, width, options.kernel_size, options), channels


def output_shape(input: Shape, offset: Shape, mask: Shape, options: Options) -> Shape:
    groups, taps, output = options.groups, options.tap_count(), sampled_shape(input, options)
    for name, shape, per_tap in ("offset", offset, 2), ("mask", mask, 1):
        if tuple(shape) != (expected := (*output[:3], groups * taps * per_tap)):
            raise ValueError(
                f"{name} has shape {tuple(shape)}; pass {expected}: "
                f"{per_tap} for each of {taps} taps and {groups} groups at each pixel of the output"
            )
    return output


def sampling(precision: Precision, input: Tensor, offset: Tensor, mask: Tensor, options: Options) -> _sampling.Sampling:
    offset = offset.unflatten(3, (options.groups, options.tap_count(), 2))
    steps = torch.tensor(options.steps(), dtype=precision, device=input.device).reshape(options.tap_count(), 2)
    axes = []
    for axis in 0, 1:
        along = offset[..., 1 - axis]
        rounded = (steps[:, axis] + along.detach().to(precision)) * options.offset_scale
        anchors = options.anchors(axis, offset.shape[1 + axis], input.device)
        axes.append(_sampling.locate(anchors, rounded, along, options.offset_scale, input.shape[1 + axis]))
    corners = _sampling.corners(axes[0], axes[1], options.by_group(input).shape, input.shape[2])
    return _sampling.Sampling(options.by_group(input), options.by_group(mask), corners)


def onnx(input: Tensor, offset: Tensor, mask: Tensor, options: Options, precision: Precision) -> Tensor:
    (_, height, width, channels), (_, rows, columns, _) = input.shape, offset.shape
    groups, taps = options.groups, options.tap_count()
    pairs = offset.to(precision).reshape(-1, rows, columns, groups, taps, 2)
    places = []
    for axis, steps in enumerate(options.counted_steps(input)):
        anchors = options.anchors(axis, offset.shape[1 + axis], input.device).to(precision)
        position = anchors + 0.5 + (steps + pairs[..., 1 - axis]) * options.offset_scale
        places.append((position / input.shape[1 + axis]).reshape(-1, rows * columns, groups, taps))
    map = input.to(precision).reshape(-1, height, width, groups, channels // groups)
    weights = mask.to(precision).reshape(-1, rows * columns, groups, taps)
    return _sampling.grid_sampled(map, places[0], places[1], weights).reshape(-1, rows, columns, channels)


@operator(
    "accelops::dcnv3",
    gradient=lambda grad, *args, precision: sampling(precision, *args).gradients(grad, *args[:3]),
    tolerance=lambda grad, *args, precision: sampling(precision, *args).terms(grad, *args[:3]),
    shape=output_shape,
    operations=lambda input, offset, mask, options: 8 * math.prod(mask) * (input[3] // options.groups),
    onnx=onnx,
    package=__name__,
)
def op(input: Map, offset: Offset, mask: Mask, options: Options, precision: Precision) -> Tensor:
    return sampling(precision, input, offset, mask, options).sample().flatten(3)
