"""A convolution's plan, run by the device's own library through ATen."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._arguments import Pair
from ._operator import memory_format
from ._plan import Plan


def convolution(
    plan: Plan, inputs: Sequence[Any], groups: int, transposed: bool = False, output_padding: Pair = (0, 0)
) -> list[Tensor | None]:
    """The plan's results from ATen's convolution and its first-order backward, one call for each."""
    layout = memory_format(plan.options)
    geometry: Any = *plan.options[:3], transposed, output_padding, groups
    if plan.backward:
        return _backward(plan, inputs, layout, geometry)
    return [torch.convolution(*inputs, *geometry).contiguous(memory_format=layout)]


def _backward(plan: Plan, inputs: Sequence[Any], layout: torch.memory_format, geometry: Any) -> list[Tensor | None]:
    grad_output, input, weight, _ = inputs
    grad_output = grad_output.contiguous(memory_format=layout)
    for_input, for_weight, for_bias = (spec is not None for spec in plan.outputs)

    def unread(tensor: Tensor) -> Tensor:
        """ATen reads only the shape and the format, but would copy a tensor that is not dense in that format."""
        return tensor if tensor.is_contiguous(memory_format=layout) else torch.empty_like(tensor, memory_format=layout)

    def backward(input: Tensor, weight: Tensor, *mask: bool) -> Sequence[Tensor]:
        sizes = [grad_output.shape[1]]
        return torch.ops.aten.convolution_backward.default(grad_output, input, weight, sizes, *geometry, mask)  # type: ignore[no-any-return]

    grad_input = grad_weight = grad_bias = None
    if for_input:
        grad_input = backward(unread(input), weight, True, False, False)[0].contiguous(memory_format=layout)
    if for_weight:
        _, grad_weight, grad_bias = backward(input, unread(weight), False, True, for_bias)
        grad_weight = grad_weight.contiguous(memory_format=layout)
    if for_bias and grad_bias is None:
        grad_bias = grad_output.sum((0, 2, 3))
    return [grad_input, grad_weight, grad_bias if for_bias else None]
