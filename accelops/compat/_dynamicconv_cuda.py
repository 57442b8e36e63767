"""fairseq's `dynamicconv_cuda`, which has time last: `x` is `(B, C, T)` and `weights` `(B, H, K, T)`."""

import torch
from torch import Tensor

from ..ops._dynamic_conv1d import Options, dynamic_conv1d
from . import _native

__all__ = ["backward", "forward"]


def time_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.movedim(-1, 0) for tensor in tensors]


def time_last(*tensors: Tensor) -> list[Tensor]:
    return [tensor.movedim(0, -1).clone(memory_format=torch.contiguous_format) for tensor in tensors]


def forward(x: Tensor, weights: Tensor, padding_l: int) -> list[Tensor]:
    return time_last(_native.forward("dynamic_conv1d", time_first(x, weights), Options(padding_l)))


def backward(grad_output: Tensor, padding_l: int, x: Tensor, weights: Tensor) -> list[Tensor]:
    grad, *tensors = time_first(grad_output, x, weights)
    return time_last(*_native.backward("dynamic_conv1d", grad, tensors, Options(padding_l)))


class dynamicconvFunction:
    """fairseq's function. `apply(x, weights, padding_l)` takes tensors that have time as their last axis."""

    @staticmethod
    def apply(x: Tensor, weights: Tensor, padding_l: int) -> Tensor:
        return time_last(dynamic_conv1d(x.movedim(-1, 0), weights.movedim(-1, 0), padding_l))[0]
