"""rosinality's extension `fused`, which is BasicSR's `fused_act_ext` too."""

import torch
from torch import Tensor

from ._bias_act_plugin import activated, times_slopes

__all__ = ["fused_bias_act"]


def fused_bias_act(
    input: Tensor, bias: Tensor, refer: Tensor, act: int, grad: int, alpha: float, scale: float
) -> Tensor:
    """An absent tensor is an empty one. With `grad` 1, the side of 0 that `refer` is on chooses the slope."""
    if act not in (1, 3) or grad not in (0, 1, 2):
        raise ValueError(f"act is {act} and grad is {grad}; pass 1 (linear) or 3 (leaky ReLU), and 0, 1 or 2")
    input = input.contiguous()
    if grad == 2:
        return torch.zeros_like(input)
    if grad == 1 and act == 3:
        return times_slopes(input, bias, refer, 1, "lrelu", alpha, scale, None)
    return activated(input, bias, 1, "lrelu" if act == 3 else "linear", alpha, scale, None)
