"""fairseq's `lightconv_cuda`: `x` is `(B, C, T)` and `weights` `(H, K)`."""

from torch import Tensor

from . import _native
from ._dynamicconv_cuda import time_first, time_last

__all__ = ["backward", "forward"]


def forward(x: Tensor, weights: Tensor, padding_l: int) -> list[Tensor]:
    return time_last(_native.forward("dynamic_conv1d", [*time_first(x), weights[None, None]], (padding_l, 0, True)))


def backward(grad_output: Tensor, padding_l: int, x: Tensor, weights: Tensor) -> list[Tensor]:
    grad, x = time_first(grad_output, x)
    grad_x, grad_weights = _native.backward("dynamic_conv1d", grad, [x, weights[None, None]], (padding_l, 0, True))
    return [*time_last(grad_x), grad_weights[0, 0]]
