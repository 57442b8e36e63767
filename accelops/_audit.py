"""Watching calls: which kernels ran, and whether they wrote all of their outputs and nothing else."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor

_FENCE = 64  # elements on each side of an output; this keeps the allocator's alignment
_SENTINEL = -1024.0


@dataclass
class Audit:
    kernels: list[str] = field(default_factory=list)  # each as "backend:kernel"
    fences: list[Tensor] = field(default_factory=list)

    def overran(self) -> bool:
        return any(bool((fence != _SENTINEL).any()) for fence in self.fences)


current: ContextVar[Audit | None] = ContextVar("accelops_audit", default=None)


@contextmanager
def audit() -> Iterator[Audit]:
    token = current.set(record := Audit())
    try:
        yield record
    finally:
        current.reset(token)


def dense(shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format, device: torch.device) -> Tensor:
    """By its strides, since not every device takes a memory format."""
    if layout == torch.contiguous_format:
        return torch.empty(*shape, dtype=dtype, device=device)
    _, channels, height, width = shape
    strides = height * width * channels, 1, width * channels, channels
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def empty(shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format, device: torch.device) -> Tensor:
    """An output for a kernel to fill. Under audit it starts as NaN, between two fences."""
    record = current.get()
    if record is None:
        return dense(shape, dtype, layout, device)
    memory = torch.full((math.prod(shape) + 2 * _FENCE,), _SENTINEL, dtype=dtype, device=device)
    record.fences += memory[:_FENCE], memory[-_FENCE:]
    inner = memory[_FENCE:-_FENCE].fill_(math.nan)
    if layout == torch.contiguous_format:
        return inner.view(shape).detach()
    return inner.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2).detach()
