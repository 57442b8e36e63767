"""NVIDIA's `upfirdn2d_plugin`. The parameters have the names that mmcv gives them."""

from torch import Tensor

from ..ops import _upfirdn2d
from . import _native

__all__ = ["upfirdn2d"]


def upfirdn2d(
    input: Tensor,
    filter: Tensor,
    upx: int,
    upy: int,
    downx: int,
    downy: int,
    padx0: int,
    padx1: int,
    pady0: int,
    pady1: int,
    flip: bool,
    gain: float,
) -> Tensor:
    with _native.without_autocast(input):
        padding = padx0, padx1, pady0, pady1
        return _upfirdn2d.upfirdn2d(input, filter, (upx, upy), (downx, downy), padding, bool(flip), gain)
