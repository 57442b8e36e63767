from collections.abc import Iterator

import torch
from torch import Tensor

from accelops.extend import Case, operator, sum_dtype


@operator("softgate::soft_gate", tolerance="pointwise", sources=["soft_gate.cu"])
def soft_gate(x: Tensor, bias: Tensor | None = None, *, gain: float = 1.0) -> Tensor:
    """Add a bias to the last axis, gate each element by its own sigmoid, and scale the result."""
    shifted = x if bias is None else x + bias
    return gain * shifted * torch.sigmoid(shifted)


@soft_gate.cases
def cases() -> Iterator[Case]:
    yield Case("ragged", x=(2, 5, 7, 9), bias=(9,), gain=1.7)
    yield Case("no-bias", x=(3, 4))
    yield Case("empty", x=(0, 4), bias=(4,))
    yield Case("transformer", x=(8, 197, 768), bias=(768,)).replace(large=True)


def shifted_copy(x: Tensor, bias: Tensor | None) -> Tensor:
    """`x + bias` as a new tensor, which is float32 for the half types."""
    wide = x.to(sum_dtype(x.dtype))
    return wide.clone() if bias is None else wide + bias


@soft_gate.kernel("cpu", "portable")
def forward(x: Tensor, bias: Tensor | None = None, *, gain: float = 1.0) -> Tensor:
    return torch.nn.functional.silu(shifted_copy(x, bias), inplace=True).mul_(gain)


@soft_gate.kernel("cpu", "portable", backward=True)
def backward(
    grad: Tensor, x: Tensor, bias: Tensor | None = None, *, gain: float = 1.0, needs: tuple[bool, bool]
) -> tuple[Tensor, Tensor | None]:
    shifted = shifted_copy(x, bias)
    for_x = torch.ops.aten.silu_backward(grad.to(shifted.dtype), shifted).mul_(gain)
    for_bias = for_x.sum_to_size(bias.shape) if bias is not None and needs[1] else None
    return for_x, for_bias
