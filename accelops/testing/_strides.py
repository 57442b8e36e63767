"""Copies of a tensor with the strides that a case asks for."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..extend import Random

Order = Sequence[int] | None


def laid_out(tensor: Tensor, layout: str, order: Order, index: int, device: torch.device) -> Tensor:
    """`order` is the tensor's other order of axes. `index` is its place in the call, so that the tensors differ."""
    if layout == "permuted" and order:
        return _in_order(tensor, order, device)
    if layout == "sliced" and tensor.dim():
        return _slice_of_nans(tensor, step=2 - index % 2, device=device).copy_(tensor)
    copy = tensor.to(device, memory_format=torch.contiguous_format, copy=True)
    return expanded(copy, index) if layout == "expanded" else copy


def _in_order(tensor: Tensor, order: Sequence[int], device: torch.device) -> Tensor:
    stored = tensor.permute(tuple(order)).contiguous().to(device, copy=True)
    return stored.movedim(tuple(range(len(order))), tuple(order))


def shuffled(tensor: Tensor, permuted: Order, random: Random, device: torch.device) -> Tensor:
    """A dense copy with its axes in the usual order, the other order or any, and any stride on an axis of size 1."""
    rank = tensor.dim()
    orders = [list(range(rank)), list(permuted or range(rank)), np.argsort(random.uniform([rank])).tolist()]
    dense = _in_order(tensor, orders[int(random.integers([], 0, 2))], tensor.device)
    choices = [0, 1, *dense.stride(), tensor.numel()]
    strides = [
        choices[int(random.integers([], 0, len(choices) - 1))] if size == 1 else stride
        for size, stride in zip(dense.shape, dense.stride(), strict=True)
    ]
    return torch.empty_strided(dense.shape, strides, dtype=dense.dtype, device=device).copy_(dense)


def expanded(tensor: Tensor, index: int) -> Tensor:
    if not (tensor.dim() and tensor.numel()):
        return tensor
    return tensor.narrow((index - 1) % tensor.dim(), 0, 1).expand(tensor.shape)


def _slice_of_nans(like: Tensor, step: int, device: torch.device) -> Tensor:
    """A misaligned view whose surroundings spoil any sum that strays into them."""
    *outer, last = like.shape
    filler = math.nan if like.is_floating_point() else -1 if like.is_signed() else 1
    whole = torch.full([*(size + 2 for size in outer), last * step + 3], filler, dtype=like.dtype, device=device)
    return whole[(*[slice(1, -1)] * len(outer), slice(1, 1 + last * step, step))]
