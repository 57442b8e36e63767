"""FlowNet2's `channelnorm_cuda`: the length of each pixel's channels. As in the original, `norm_deg` is ignored."""

import torch
from torch import Tensor

from ..extend import sum_dtype
from . import _native

__all__ = ["backward", "forward"]
_EPS = 1e-9


def channel_norm(input1: Tensor, norm_deg: int = 2) -> Tensor:
    """The whole function, with gradients. That of a pixel of zeros is zero."""
    if input1.dim() != 4:
        raise ValueError(f"input1 has shape {tuple(input1.shape)}; pass (N, C, H, W)")
    squares = input1.to(sum_dtype(input1.dtype)).square().sum(1, keepdim=True)
    is_zero = squares == 0
    return torch.where(is_zero, 0, torch.where(is_zero, 1, squares).sqrt()).to(input1.dtype)


def forward(input1: Tensor, output: Tensor, norm_deg: int = 2) -> int:
    _native.fill([output], [channel_norm(input1)])
    return 1


def backward(input1: Tensor, output: Tensor, grad_output: Tensor, grad_input1: Tensor, norm_deg: int = 2) -> int:
    _native.fill([grad_input1], [input1 / (output.to(sum_dtype(output.dtype)) + _EPS) * grad_output])
    return 1
