"""What the benchmarks' peers share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from accelops.extend import sum_dtype

compiled = partial(torch.compile, dynamic=False, fullgraph=True)


class _Extension(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Tensor], backward: object, *inputs: Tensor) -> Tensor:
        ctx.gradients = backward
        ctx.save_for_backward(*inputs)
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(grads[0].contiguous(), *ctx.saved_tensors)


def extension(forward: Callable[..., Tensor], backward: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> Tensor:
    """Call an original extension's two entry points as one differentiable function, on contiguous inputs."""
    apply: Callable[..., Tensor] = _Extension.apply
    return apply(forward, backward, *(tensor.contiguous() for tensor in inputs))


def for_grid_sample(map: Tensor) -> Tensor:
    """A peer's map. The CPU's half kernels are slower than float32's, and their 16-bit offsets overrun a large one."""
    return map.to(sum_dtype(map.dtype)) if map.device.type == "cpu" else map
