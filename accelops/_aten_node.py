"""First-order training through `conv2d_gradfix`, on the autograd node of PyTorch's own convolution.

Between two large kernels the caches are cold, and a node in Python then costs a small layer 5% of its time. So where
the operator would only call ATen, ATen is called with autograd on, and its node gets two short hooks. They leave an
ordinary backward pass alone. Any other is *diverted*: the first hook hides the gradient in a tensor on which the node
computes nothing, and the second one replaces the node's results with the operator's.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ._core import audit, backends, torch_private
from ._core.checks import direct_plan, plan_for
from ._core.protocol import Backend, Declaration, Plan
from ._core.signature import Call, Tensors
from .ops import _vendor
from .ops._conv2d_gradfix import is_depthwise, may_be_zeros, op, skips_weights
from .ops._convolution import window_options

_autograd = op._registration.autograd


def directly(input: Tensor, weight: Tensor, bias: Tensor | None, arguments: tuple[object, ...]) -> Tensor | None:
    """The output of a usual call that nothing observes, and None for any other.

    `arguments` is `(stride, padding, dilation, groups, transposed, output_padding)`, as the user gave them.
    """
    forward = Call((input, weight, bias), arguments)
    plan = direct_plan(op, forward, _plan_of_arguments)
    if plan is None:
        return None
    convolution = _convolution_of(plan, backends.serving(plan, _needs_no_backend))
    if convolution is not None and audit.current.get() is None:
        recording = torch.is_grad_enabled()
        # ATen's node keeps both factors, and the operator's keeps each only for the other's gradient. So a frozen layer
        # stays with the operator's, and a first layer gives ATen a copy of its weight, which may then still be edited.
        if recording and weight.requires_grad:
            return convolution.record(input, weight if input.requires_grad else weight.clone(), bias)
        if not (recording and (input.requires_grad or (bias is not None and bias.requires_grad))):
            return convolution.run(input, weight, bias)
    return _autograd.directly(forward, plan)[0]


def _plan_of_arguments(operator: Declaration, call: Call) -> Plan | None:
    input, weight, _ = call.tensors
    stride, padding, dilation, *rest = call.options
    if input is None or weight is None or input.dim() != 4 or isinstance(padding, str):
        return None
    return plan_for(operator, Call(call.tensors, (*window_options(input, weight, stride, padding, dilation), *rest)))


def _needs_no_backend(plan: Plan) -> bool:
    return False


@lru_cache(maxsize=1024)
def _convolution_of(plan: Plan, backend: Backend | None) -> "_Convolution | None":
    """None unless the operator's kernel would hand this very input to ATen, forward and backward."""
    converts = backend is not None and (
        type(backend).convolve is not Backend.convolve or plan.dtype not in backend.dtypes
    )
    if plan.empty or is_depthwise(plan) or converts or torch_private.make_wrapper is None:
        return None
    return _Convolution(plan) if _vendor.is_sound_as_given(plan, plan.options.groups) else None


class _Convolution:
    def __init__(self, plan: Plan) -> None:
        weight, output = plan.inputs[1], plan.outputs[0]
        assert weight is not None
        assert output is not None
        self.options = stride, padding, dilation, _, groups, transposed, output_padding = plan.options
        self.geometry = stride, padding, dilation, transposed, output_padding, groups
        self.layout = output.memory_format
        self.strides = _vendor.usual_strides(output.shape, self.layout)
        # A contiguous weight of one tap has the same order in both formats, so ATen cannot misread it.
        pointwise = weight.strides == (weight.shape[1], 1, 1, 1) and tuple(weight.shape[2:]) == (1, 1)
        self.rearranges_weight = not pointwise and weight.strides != _vendor.usual_strides(weight.shape, self.layout)

    def run(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._convolved(input, weight, bias).contiguous(memory_format=self.layout)

    def _convolved(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.rearranges_weight:  # A channels-last model often has contiguous weights.
            weight = _vendor.canonical(weight, self.layout)
        return torch.convolution(input, weight, bias, *self.geometry)

    def record(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = self._convolved(input, weight, bias)
        node = output.grad_fn
        assert node is not None
        node.register_prehook(self._before)
        node.register_hook(partial(self._after, bias, backends.override.get()))
        return output.contiguous(memory_format=self.layout)

    def _before(self, grads: Tensors) -> Tensors | None:
        (grad,) = grads
        # ATen's node serves a compiler, a mode or a transform as it is.
        if grad is None or not torch_private.unobserved(grads, but_for_the_profiler=True):
            return None
        if torch.is_grad_enabled() or skips_weights() or audit.current.get() is not None or may_be_zeros(grad):
            return (_Diverted(grad),)
        return None if grad.stride() == self.strides else (_vendor.canonical(grad, self.layout),)

    def _after(
        self, bias: Tensor | None, forward_backend: Backend | None, found: Tensors, grads: Tensors
    ) -> Tensors | None:
        (grad,) = grads
        if type(grad) is _Diverted:
            backend = backends.override.get() or forward_backend
            with backends.using(backend) if backend else nullcontext():
                return grad.gradients(bias, self.options, needs=[each is not None for each in found])
        grad_input, grad_weight, grad_bias = found
        if grad_weight is None or not skips_weights():
            return None
        return grad_input, torch.zeros_like(grad_weight) if torch_private.tracing() else None, grad_bias


class _Diverted(Tensor):
    """A gradient for which ATen's backward convolution notes its factors, and returns blanks."""

    hidden: Tensor
    factors: tuple[Tensor, Tensor]

    def __new__(cls, grad: Tensor) -> "_Diverted":
        diverted: _Diverted = torch_private.make_wrapper(cls, grad.shape, dtype=grad.dtype, device=grad.device)
        diverted.hidden = grad
        return diverted

    def __init__(self, grad: Tensor) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        if operator is not torch.ops.aten.convolution_backward.default:  # A hook for saved tensors may copy it.
            return operator(*[each.hidden if type(each) is cls else each for each in args], **kwargs or {})
        diverted, input, weight, *_, needs = args
        diverted.factors = input, weight
        blank = input.new_empty(())
        shapes = input.shape, weight.shape, diverted.shape[1:2]
        return tuple(blank.expand(shape) if need else None for shape, need in zip(shapes, needs, strict=True))

    def gradients(self, bias: Tensor | None, options: Sequence[object], needs: Sequence[bool]) -> Tensors:
        """As the operator's own node gives them."""
        if not any(needs):
            return None, None, None
        with torch_private.without_autocast(self.device.type):
            backward = Call([self.hidden, *self.factors, bias], options, needs=tuple(needs))
            return tuple(_autograd.rule.gradients(backward))
