"""It has no kernel of its own. Depthwise shapes go to `depthwise_conv2d`'s, and all others to the device's library."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from accelops.extend import Backend, Plan, Tensors

from .. import _vendor
from .._depthwise_conv2d import op as depthwise
from . import is_depthwise, may_be_zeros, op


@op.runner()
def _run(plan: Plan, inputs: Sequence[Any], backend: Backend | None) -> tuple[Tensors, str]:
    options = plan.options
    if plan.backward and _vanishes(*inputs[:3]):
        return plan.zeros(), "zeros"
    if backend is not None and is_depthwise(plan):
        if not options.transposed:
            return depthwise.run(inputs, options[:4], plan.needs if plan.backward else None), ""
        # Otherwise no convolution has this for its input's gradient.
        if all(extra < stride for extra, stride in zip(options.output_padding, options.stride, strict=True)):
            return _transposed_depthwise(plan, inputs)
    outputs = backend.convolve(_library, plan, inputs) if backend else _library(plan, inputs)
    return outputs, "vendor_convolution_backward" if plan.backward else "vendor_convolution"


def _library(plan: Plan, inputs: Tensors) -> Tensors:
    return _vendor.convolution(plan, inputs, *plan.options[4:])


def _vanishes(grad_output: Tensor, input: Tensor, weight: Tensor) -> bool:
    """Whether every gradient is zero.

    The second derivative of a piecewise linear activation is a tensor of zeros, which a gradient penalty then sends
    back through every layer: a third of its convolutions.
    """
    if not may_be_zeros(grad_output):
        return False
    return not any(grad_output.aminmax()) and all(math.isfinite(tensor.sum()) for tensor in (input, weight))


def _transposed_depthwise(plan: Plan, inputs: Sequence[Any]) -> tuple[Tensors, str]:
    """A transposed convolution is the input's gradient of a plain one, whose input and output have changed places."""
    options = plan.options[:4]
    if not plan.backward:
        input, weight, bias = inputs
        if bias is not None:  # Half types then round once.
            input, weight = input.to(plan.precision), weight.to(plan.precision)
        unread = input.new_empty(()).expand(plan.outputs[0].shape)  # type: ignore[union-attr]
        output: Any = depthwise.run((input, unread, weight, None), options, (True, False, False))[0]
        return [output if bias is None else output.add_(bias[:, None, None]).to(plan.dtype)], ""
    grad_output, input, weight, _ = inputs
    for_input, for_weight, for_bias = plan.needs
    return [
        depthwise.run((grad_output, weight, None), options)[0] if for_input else None,
        depthwise.run((input, grad_output, weight, None), options, (False, True, False))[1] if for_weight else None,
        grad_output.to(plan.precision).sum((0, 2, 3)).to(plan.dtype) if for_bias else None,
    ], "" if for_input or for_weight else "sum"
