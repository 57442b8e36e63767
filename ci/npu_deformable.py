"""The mock NPU's `npu_deformable_conv2d` and its backward, with their signatures and all that they leave to a caller.

On an A2 or A3 they are CANN's `DeformableOffsets` or `DeformableOffsetsGrad`, and a convolution of the columns. Where
CANN would leave its AI core, or promises nothing, the mock raises.
"""

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

calls: list[str] = []
_CORES = 20  # The smallest A2 has this many.
_BUFFER = (192 * 1024 - 160) // 4


def npu_deformable_conv2d(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1, 1, 1, 1),
    groups: int = 1,
    deformable_groups: int = 1,
    modulated: bool = True,
) -> tuple[Tensor, ...]:
    calls.append("forward")
    maps, filters, packed = _on_the_cpu(input, weight, offset)
    _check(maps, filters, kernel_size, deformable_groups, modulated)
    columns = _columns(maps, packed, kernel_size, stride, padding, dilation)
    with torch._C._DisableAutocast():
        output = F.conv2d(columns, filters, None if bias is None else _on_the_cpu(bias)[0], kernel_size, groups=groups)
    return tuple(map(type(input), (output, columns)))


def npu_deformable_conv2dbk(
    input: Tensor,
    grad_output: Tensor,
    offset_out: Tensor,
    weight: Tensor,
    offset: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1, 1, 1, 1),
    groups: int = 1,
    deformable_groups: int = 1,
    modulated: bool = True,
) -> tuple[Tensor, ...]:
    from accelops._core.definition import autograd_on  # The mock is imported before accelops.

    calls.append("backward")
    maps, grad, columns, filters, packed = _on_the_cpu(input, grad_output, offset_out, weight, offset)
    _check(maps, filters, kernel_size, deformable_groups, modulated)
    with autograd_on(), torch._C._DisableAutocast():
        maps, packed, columns, filters = (each.clone().requires_grad_() for each in (maps, packed, columns, filters))
        output = F.conv2d(columns, filters, None, kernel_size, groups=groups)
        grad_columns, grad_weight = torch.autograd.grad(output, (columns, filters), grad)
        sampled = _columns(maps, packed, kernel_size, stride, padding, dilation)
        grad_input, grad_offset = torch.autograd.grad(sampled, (maps, packed), grad_columns)
    return tuple(map(type(input), (grad_input, grad_weight, grad_offset, grad.sum((0, 2, 3)))))


def _require(holds: object, what: str) -> None:
    if not holds:
        raise RuntimeError(f"npu_deformable_conv2d needs {what}")


def _on_the_cpu(*tensors: Tensor) -> list[Tensor]:
    _require(all(each.device.type == "npu" and each.numel() for each in tensors), "tensors with elements on an NPU")
    _require(not torch.npu.is_current_stream_capturing(), "a stream that is not being captured")
    return [each.inner.float() for each in tensors]


def _check(input: Tensor, weight: Tensor, kernel_size: Sequence[int], deformable_groups: int, modulated: bool) -> None:
    channels, taps = input.shape[1], kernel_size[0] * kernel_size[1]
    _require(modulated, "a mask")
    _require(weight.shape[2:] == tuple(kernel_size), "the weight's (kh, kw) as kernel_size")
    _require(taps <= 2048 and taps * weight.shape[1] <= 65535, "at most 2048 taps and 65535 terms")
    _require(deformable_groups == 1, "one group of offsets")
    _require(channels % 8 == 0, "channels in multiples of 8")
    _require(channels * _CORES >= 1024, "enough channels for the AI core")
    fits = (kernel_size[1] + 4) * channels + 3 * taps <= _BUFFER and 12 * channels + 6 * taps <= _BUFFER // 2
    _require(fits, "a pixel that fits the unified buffer")


def _columns(
    input: Tensor,
    offset: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """`(N, C, Ho*kh, Wo*kw)`. `offset` has all dx, all dy and the mask, and `padding` is top, bottom, left, right."""
    _require(len(stride) == len(padding) == len(dilation) == 4, "four strides, paddings and dilations")
    _require([*stride[:2], *dilation[:2]] == [1] * 4, "a stride and a dilation of 1 along N and C")
    anchors = []
    for axis, side in enumerate(input.shape[2:]):
        taps = torch.arange(kernel_size[axis]) * dilation[2 + axis]
        before, after = padding[2 * axis : 2 * axis + 2]
        anchors.append(torch.arange(-before, side + after - int(taps[-1]), stride[2 + axis])[:, None] + taps)
    shape = len(input), 3 * kernel_size[0] * kernel_size[1], *map(len, anchors)
    _require(offset.shape == shape, f"an offset of shape {shape}")
    dx, dy, mask = offset.unflatten(1, (3, *kernel_size)).permute(1, 0, 4, 2, 5, 3)
    y, x = dy + anchors[0][:, :, None, None], dx + anchors[1]
    _require(((y.abs() < 2**31) & (x.abs() < 2**31)).all(), "positions that are finite and fit int32")

    height, width = input.shape[2:]
    counts = (y > -1) & (y < height) & (x > -1) & (x < width)
    top, left = y.detach().floor(), x.detach().floor()
    samples = torch.arange(len(input)).view(-1, 1, 1, 1, 1)
    terms = []
    for (row, along_y), (column, along_x) in product(
        [(top, top + 1 - y), (top + 1, y - top)], [(left, left + 1 - x), (left + 1, x - left)]
    ):
        inside = counts & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        pixels = input[samples, :, row.long() * inside, column.long() * inside].where(inside[..., None], 0)
        terms.append(pixels * (along_y * along_x * mask)[..., None])
    return torch.stack(terms).sum(0).movedim(5, 1).flatten(4).flatten(2, 3).contiguous()
