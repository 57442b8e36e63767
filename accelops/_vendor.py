"""A convolution's plan, run by the device's own library through ATen."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._arguments import Pair
from ._operator import memory_format
from ._plan import Plan

_POINTWISE = (1, 1), (0, 0), (1, 1), False, (0, 0), 1  # the geometry, as ATen takes it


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
    if for_weight and geometry == _POINTWISE and _matmul_is_faster(plan, input, weight):
        grad_weight = weight.new_empty(weight.shape)
        torch.sum(grad_output.flatten(2) @ input.flatten(2).mT, 0, out=grad_weight[:, :, 0, 0])
    elif for_weight:
        _, grad_weight, grad_bias = backward(input, unread(weight), False, True, for_bias)
        grad_weight = grad_weight.contiguous(memory_format=layout)
    if for_bias and grad_bias is None:
        grad_bias = grad_output.sum((0, 2, 3))
    return [grad_input, grad_weight, grad_bias if for_bias else None]


def _matmul_is_faster(plan: Plan, input: Tensor, weight: Tensor) -> bool:
    """For a 1x1 weight's gradient. oneDNN first reorders NCHW, which takes longer than the product of large maps."""
    large = input.shape[2] * input.shape[3] >= max(1024, *weight.shape[:2])
    if not (large and weight.shape[2:] == (1, 1) and input.is_cpu and plan.dtype == torch.float32):
        return False
    onednn: Any = torch.backends.mkldnn  # the user may have lowered matmul's precision, but not convolution's
    precision = onednn.matmul.fp32_precision if hasattr(onednn, "matmul") else torch.get_float32_matmul_precision()
    return not plan.options.channels_last and precision in ("none", "ieee", "highest")
