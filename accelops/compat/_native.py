"""An operator's two kernels as an extension has them: for the caller's `autograd.Function`, blind to autocast."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .._core import torch_private
from .._core.entry import outputs_of
from ..extend._operator import OPERATORS


def is_autocast_enabled(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled(tensor.device.type.replace("meta", "cpu"))


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    device = tensor.device.type.replace("meta", "cpu")
    return torch_private.without_autocast(device) if torch.is_autocast_enabled(device) else nullcontext()


def present(tensor: Tensor) -> Tensor | None:
    """Some extensions take an empty tensor for an absent one."""
    return tensor if tensor.numel() else None


def in_order(names: Sequence[str], sizes: Sequence[int], named: Mapping[str, int]) -> list[int]:
    """The numbers at the end of an entry's arguments, which mmcv passes by name and others by position."""
    given = [*names[: len(sizes)], *named]
    if len(sizes) > len(names) or sorted(given) != sorted(names):
        raise TypeError(f"there are {len(sizes) + len(named)} sizes, for {', '.join(given)}; pass {', '.join(names)}")
    return [*sizes, *(named[name] for name in names[len(sizes) :])]


def results(name: str, tensors: Sequence[Any], options: Sequence[object]) -> Sequence[Tensor]:
    """The output, and then those that only backward reads."""
    with without_autocast(tensors[0]):
        return outputs_of(getattr(torch.ops.accelops, name)(*tensors, *OPERATORS[name].parse(*options)))


def forward(name: str, tensors: Sequence[Any], options: Sequence[object]) -> Tensor:
    return results(name, tensors, options)[0]


def backward(
    name: str,
    grad_output: Tensor,
    tensors: Sequence[Any],
    options: Sequence[object],
    needs: Sequence[bool] = (),
    saved: Sequence[Tensor | None] = (),
) -> list[Tensor]:
    """With no `needs`, every gradient is computed."""
    op = getattr(torch.ops.accelops, f"{name}_backward")
    grads = op(grad_output, *tensors, *OPERATORS[name].parse(*options), *saved, needs or [True] * len(tensors))
    return [grad for grad, each in zip(grads, tensors, strict=True) if each is not None and each.is_floating_point()]


def fill(targets: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Copying would broadcast a result over a tensor of another shape."""
    for target, result in zip(targets, results, strict=True):
        if target.shape != result.shape:
            raise ValueError(f"a tensor to fill has shape {tuple(target.shape)}; pass {tuple(result.shape)}")
        target.copy_(result)
