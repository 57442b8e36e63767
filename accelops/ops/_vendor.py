"""A convolution's plan, run by the device's own library through ATen, and kept away from that library's faults."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from accelops.extend import Pair, Plan, Shape, converted

_convolution_backward = torch.ops.aten.convolution_backward.default


def convolution(
    plan: Plan, inputs: Sequence[Any], groups: int, transposed: bool = False, output_padding: Pair = (0, 0)
) -> list[Tensor | None]:
    """The plan's results from ATen's convolution or its first-order backward."""
    layout = _layout_of(plan)
    geometry: Any = *plan.options[:3], transposed, output_padding, groups
    dtype = _sound_dtype(plan, groups, for_weight=plan.backward and plan.needs[1])
    if dtype != plan.dtype:
        inputs = converted(inputs, dtype)
    if plan.backward:
        results = _backward(plan, inputs, layout, geometry)
    else:
        input, weight, bias = inputs
        output = torch.convolution(canonical(input, layout), canonical(weight, layout), _dense(bias), *geometry)
        results = [output.contiguous(memory_format=layout)]
    return results if dtype == plan.dtype else converted(results, plan.dtype)


def depthwise(plan: Plan, inputs: Sequence[Any]) -> list[Tensor | None]:
    return convolution(plan, inputs, groups=inputs[plan.backward].shape[1])


def _layout_of(plan: Plan) -> torch.memory_format:
    return torch.channels_last if plan.options.channels_last else torch.contiguous_format


def is_sound_as_given(plan: Plan, groups: int) -> bool:
    """Whether `convolution` would take a forward call's input and bias as they are, and so would its backward."""
    layout = _layout_of(plan)
    input, _, bias = plan.inputs
    assert input is not None
    dense = input.strides == usual_strides(input.shape, layout) and (bias is None or bias.strides == (1,))
    return dense and _sound_dtype(plan, groups, for_weight=True) == plan.dtype


@lru_cache(maxsize=1024)
def _sound_dtype(plan: Plan, groups: int, for_weight: bool) -> torch.dtype:
    """The narrowest dtype in which PyTorch's convolution gets this call right, and has a fast kernel for it.

    oneDNN's AVX-512 kernels give garbage, or crash, on a narrow map that is strided along its width. They also get the
    half types' weight gradient wrong when it is dilated and channels last. It has no float64 kernels.
    """
    if plan.device.type != "cpu":
        return plan.dtype
    input = plan.inputs[plan.backward]
    output = plan.inputs[0] if plan.backward else plan.outputs[0]
    assert input is not None
    assert output is not None
    width = min(input.shape[3], output.shape[3])
    strided = plan.options.stride[1] > 1
    if strided and width == 1:
        return torch.float64
    if plan.dtype == plan.precision or _lacks_instructions(plan.dtype):
        return plan.precision
    dilated = for_weight and plan.options.channels_last and plan.options.dilation != (1, 1)
    depthwise = groups == input.shape[1] > 1  # PyTorch's own gradients round at every tap.
    return plan.precision if (strided and width == 2) or dilated or depthwise else plan.dtype


def _lacks_instructions(half_type: torch.dtype) -> bool:
    """Such an x86 processor gets no kernel from oneDNN, and PyTorch's own takes up to 100 times as long as float32."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512" and half_type == torch.float16:
        features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
        return not features.get("avx512_fp16")
    return capability == "AVX2"


def usual_strides(shape: Shape, layout: torch.memory_format) -> tuple[int, ...]:
    _, channels, height, width = shape
    if layout == torch.channels_last:
        return height * width * channels, 1, width * channels, channels
    return channels * height * width, height * width, width, 1


def canonical(tensor: Tensor, layout: torch.memory_format) -> Tensor:
    """Dense in the format, with the usual stride on an axis of size 1 too.

    `contiguous` leaves such a stride as it is. ATen then guesses the format from it in one place and not in another,
    and reads the tensor in the wrong order. A view of a flat tensor has the usual ones, on an NPU too, whose
    `as_strided` takes no half types.
    """
    if tensor.stride() == usual_strides(tensor.shape, layout):
        return tensor
    stored = tensor.movedim(1, 3) if layout == torch.channels_last else tensor
    dense = stored.contiguous().view(-1).view(stored.shape)
    return dense.movedim(3, 1) if layout == torch.channels_last else dense


def _dense(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias.contiguous()


def _backward(plan: Plan, inputs: Sequence[Any], layout: torch.memory_format, geometry: Any) -> list[Tensor | None]:
    grad_output, input, weight, _ = inputs
    grad_output = canonical(grad_output, layout)
    for_input, for_weight, for_bias = plan.needs

    def unread(tensor: Tensor) -> Tensor:
        """ATen reads only the shape and the format, so the values need no copy."""
        strides = usual_strides(tensor.shape, layout)
        return tensor if tensor.stride() == strides else tensor.new_empty_strided(tensor.shape, strides)

    grad_input = grad_weight = grad_bias = None
    if for_input or for_weight:
        grad_input, grad_weight, grad_bias = _convolution_backward(
            grad_output,
            canonical(input, layout) if for_weight else unread(input),
            canonical(weight, layout) if for_input else unread(weight),
            [grad_output.shape[1]],
            *geometry,
            (for_input, for_weight, for_weight and for_bias),
        )
    if for_bias and not for_weight:
        grad_bias = grad_output.sum((0, 2, 3))
    return [
        grad_input.contiguous(memory_format=layout) if for_input and grad_input is not None else None,
        grad_weight.contiguous(memory_format=layout) if for_weight and grad_weight is not None else None,
        grad_bias if for_bias else None,
    ]
