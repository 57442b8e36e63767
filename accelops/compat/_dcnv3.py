"""InternImage's `DCNv3`, in its versions 1.0 and 1.1. The second added `remove_center`."""

from typing import Any

from torch import Tensor

from ..ops._dcnv3 import dcnv3
from . import _native

__all__ = ["dcnv3_backward", "dcnv3_forward"]


def options(input: Tensor, geometry: tuple[Any, ...], remove_center: int = 0) -> tuple[Any, ...]:
    """`geometry` is the kernel, stride, pad and dilation as h and w, then group, group_channels and offset_scale."""
    *sizes, group, group_channels, offset_scale = geometry
    if input.dim() == 4 and input.shape[3] != group * group_channels:
        raise ValueError(f"input has shape {tuple(input.shape)}; pass (N, H, W, {group} * {group_channels}) channels")
    return *zip(sizes[::2], sizes[1::2], strict=True), group, offset_scale, remove_center


def dcnv3_forward(input: Tensor, offset: Tensor, mask: Tensor, *rest: Any) -> Tensor:
    """`rest` is the geometry, im2col_step, and perhaps remove_center."""
    return _native.forward("dcnv3", (input, offset, mask), options(input, rest[:11], *rest[12:]))


def dcnv3_backward(input: Tensor, offset: Tensor, mask: Tensor, *rest: Any) -> list[Tensor]:
    """`rest` is the geometry, grad_output, im2col_step, and perhaps remove_center."""
    return _native.backward("dcnv3", rest[11], (input, offset, mask), options(input, rest[:11], *rest[13:]))


class DCNv3Function:
    """InternImage's function. `apply` takes the original's arguments."""

    @staticmethod
    def apply(input: Tensor, offset: Tensor, mask: Tensor, *rest: Any) -> Tensor:
        """As `dcnv3_forward`, with gradients."""
        return dcnv3(input, offset, mask, *options(input, rest[:11], *rest[12:]))


def dcnv3_core_pytorch(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    group_channels: int,
    offset_scale: float,
    remove_center: int = 0,
) -> Tensor:
    """InternImage's PyTorch form of the operator, with its arguments, on `accelops.dcnv3`."""
    sizes = kernel_h, kernel_w, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w
    return dcnv3(input, offset, mask, *options(input, (*sizes, group, group_channels, offset_scale), remove_center))
