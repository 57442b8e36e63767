"""rosinality's extension `upfirdn2d`, which is BasicSR's `upfirdn2d_ext` too."""

from torch import Tensor

from . import _upfirdn2d_plugin

__all__ = ["upfirdn2d"]


def upfirdn2d(
    input: Tensor,
    kernel: Tensor,
    up_x: int,
    up_y: int,
    down_x: int,
    down_y: int,
    pad_x0: int,
    pad_x1: int,
    pad_y0: int,
    pad_y1: int,
) -> Tensor:
    """The input and the result are `(major, H, W, minor)`."""
    if input.dim() != 4 or kernel.dim() != 2:
        raise ValueError(
            f"input has shape {tuple(input.shape)} and kernel {tuple(kernel.shape)}; "
            "pass (major, H, W, minor) and (kh, kw)"
        )
    major, height, width, minor = input.shape
    planes = input.permute(0, 3, 1, 2).contiguous().view(1, major * minor, height, width)
    sides = pad_x0, pad_x1, pad_y0, pad_y1
    output = _upfirdn2d_plugin.upfirdn2d(planes, kernel, up_x, up_y, down_x, down_y, *sides, flip=False, gain=1)
    return output.view(major, minor, *output.shape[2:]).permute(0, 2, 3, 1).contiguous()
