"""FlowNet2's `correlation_cuda`. It resizes and fills the tensors that it is given, and always multiplies."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .._core.options import count
from ..extend import converted, sum_dtype
from ..ops._correlation import Options, op, output_shape
from . import _native

__all__ = ["backward", "forward"]


class _Call(NamedTuple):
    inputs: list[Tensor]  # They are widened, since a sum may overflow a half type where its mean does not.
    options: Options
    margins: list[int]  # Our output has these around FlowNet2's, in the order of F.pad.
    terms: int


def _translate(
    input1: Tensor,
    input2: Tensor,
    pad_size: int,
    kernel_size: int,
    displacement: int,
    stride1: int,
    stride2: int,
    corr_multiply: object,
) -> _Call:
    window = (count("kernel_size", kernel_size) - 1) // 2 * 2 + 1
    patch = count("max_displacement", displacement, 0) // count("stride2", stride2) * 2 + 1
    excess = count("pad_size", pad_size, 0) - displacement
    padding = excess % count("stride1", stride1) if excess < 0 else excess  # The rest is cropped from the output.
    options = op.parse(window, patch, stride1, padding, 1, stride2)
    if input1.dim() != 4 or min(input1.shape[2:]) + 2 * excess < window:
        least = window - 2 * excess
        raise ValueError(f"input1 has shape {tuple(input1.shape)}; pass (N, C, H, W) with sides from {least} up")
    margins: list[int] = []
    before = (padding - excess) // stride1
    for axis in -1, -2:
        kept = (input1.shape[axis] + 2 * excess - window) // stride1 + 1
        margins += before, output_shape(input1.shape, input2.shape, options)[axis] - before - kept
    inputs = converted((input1, input2), sum_dtype(input1.dtype))
    return _Call(inputs, options, margins, kernel_size**2 * input1.shape[1])


def forward(input1: Tensor, input2: Tensor, rbot1: Tensor, rbot2: Tensor, output: Tensor, *settings: int) -> int:
    """`settings` are pad_size, kernel_size, max_displacement, stride1, stride2 and corr_multiply."""
    call = _translate(input1, input2, *settings)
    volume = _native.forward("correlation", call.inputs, call.options).flatten(1, 2)
    volume = F.pad(volume, [-margin for margin in call.margins]) if any(call.margins) else volume
    output.resize_(volume.shape).copy_(volume.div_(call.terms))
    return 1


def backward(
    input1: Tensor,
    input2: Tensor,
    rbot1: Tensor,
    rbot2: Tensor,
    grad_output: Tensor,
    grad_input1: Tensor,
    grad_input2: Tensor,
    *settings: int,
) -> int:
    call = _translate(input1, input2, *settings)
    grad = F.pad(grad_output.to(call.inputs[0].dtype), call.margins).div_(call.terms)
    grads = _native.backward("correlation", grad.unflatten(1, call.options.patch_size), call.inputs, call.options)
    _native.fill([grad_input1.resize_(input1.shape), grad_input2.resize_(input2.shape)], grads)
    return 1
