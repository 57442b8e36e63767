"""fairseq's `lightconv_cuda`: `x` is `(B, C, T)` and `weights` `(H, K)`."""

from torch import Tensor

from ..ops._dynamic_conv1d import Options
from . import _native
from ._dynamicconv_cuda import time_first, time_last

__all__ = ["backward", "forward"]


def forward(x: Tensor, weights: Tensor, padding_l: int) -> list[Tensor]:
    options = Options(padding_l, shared=True)
    return time_last(_native.forward("dynamic_conv1d", [*time_first(x), weights[None, None]], options))


def backward(grad_output: Tensor, padding_l: int, x: Tensor, weights: Tensor) -> list[Tensor]:
    options = Options(padding_l, shared=True)
    grad, x = time_first(grad_output, x)
    grad_x, grad_weights = _native.backward("dynamic_conv1d", grad, [x, weights[None, None]], options)
    return [*time_last(grad_x), grad_weights[0, 0]]
