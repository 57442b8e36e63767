"""An operator's two kernels as an extension has them: for the caller's `autograd.Function`, blind to autocast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..extend._operator import OPERATORS


def forward(name: str, tensors: Sequence[Any], options: Sequence[object]) -> Tensor:
    with torch.autocast(tensors[0].device.type.replace("meta", "cpu"), enabled=False):
        output: Tensor = getattr(torch.ops.accelops, name)(*tensors, *OPERATORS[name].parse(*options))
        return output


def backward(
    name: str, grad_output: Tensor, tensors: Sequence[Any], options: Sequence[object], needs: Sequence[bool] = ()
) -> list[Tensor]:
    """With no `needs`, every gradient is computed."""
    op = getattr(torch.ops.accelops, f"{name}_backward")
    grads = op(grad_output, *tensors, *OPERATORS[name].parse(*options), needs or [True] * len(tensors))
    return [grad for grad, each in zip(grads, tensors, strict=True) if each is not None and each.is_floating_point()]


def fill(targets: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Copying would broadcast a result over a tensor of another shape."""
    for target, result in zip(targets, results, strict=True):
        if target.shape != result.shape:
            raise ValueError(f"a tensor to fill has shape {tuple(target.shape)}; pass {tuple(result.shape)}")
        target.copy_(result)
