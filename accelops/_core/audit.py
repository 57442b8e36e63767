"""Watching calls: which kernels ran, and whether they wrote all of their outputs and nothing else."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from . import torch_private

_FENCE = 64  # elements on each side of an output; this keeps the allocator's alignment


@dataclass
class Audit:
    kernels: list[str] = field(default_factory=list)  # each as "backend:kernel"
    plans: list[object] = field(default_factory=list)  # Each call's Plan is here.
    fences: list[Tensor] = field(default_factory=list)
    chunked: bool = False  # A kernel has asked for chunks.
    halving: bool = False  # Chunks are made small, so that a small call takes the paths of a large one.

    def fenced(
        self, shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format, device: torch.device
    ) -> Tensor:
        """An output that starts as NaN, between two fences."""
        memory = torch.full((math.prod(shape) + 2 * _FENCE,), _sentinel(dtype), dtype=dtype, device=device)
        self.fences += memory[:_FENCE], memory[-_FENCE:]
        inner = memory[_FENCE:-_FENCE]
        if dtype.is_floating_point:
            inner.fill_(math.nan)
        if layout == torch.contiguous_format:
            return inner.view(shape).detach()
        return inner.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2).detach()

    def overran(self) -> bool:
        return any(bool((fence != _sentinel(fence.dtype)).any()) for fence in self.fences)


def _sentinel(dtype: torch.dtype) -> float:
    return -1024.0 if dtype.is_floating_point else 1 if dtype == torch.bool else 93


current: ContextVar[Audit | None] = ContextVar("accelops_audit", default=None)


@contextmanager
def audit(halving: bool = False) -> Iterator[Audit]:
    token = current.set(record := Audit(halving=halving))
    try:
        yield record
    finally:
        current.reset(token)


def allocator(
    shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format, device: torch.device
) -> Callable[[], Tensor]:
    """It makes a dense tensor by its strides, since not every device takes a memory format."""
    if layout == torch.contiguous_format:
        sizes: Sequence[object] = shape or [()]  # They are parsed sooner one by one than as a tuple.
        return partial(torch.empty, *sizes, dtype=dtype, device=device)
    _, channels, height, width = shape
    strides = height * width * channels, 1, width * channels, channels
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def strides_of(shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format) -> tuple[int, ...]:
    """Those of what `allocator` makes."""
    return allocator(shape, dtype, layout, torch.device("meta"))().stride()


def real_allocator(
    shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format, device: torch.device
) -> Callable[[], Tensor]:
    """As `allocator`, for real outputs. The CPU's take a way that is three times as quick, and that no mode sees."""
    if device.type != "cpu" or torch_private.empty_on_the_cpu is None:
        return allocator(shape, dtype, layout, device)
    return partial(torch_private.empty_on_the_cpu, tuple(shape), strides_of(shape, dtype, layout), dtype)
