"""The deformable convolutions of BasicSR's `deform_conv_ext` and of mmcv, which fill the tensors that they are given.

mmcv passes the numbers by name. DCNv1's are width first, and `d` is the stride. `columns` and `ones` are scratch.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from torch import Tensor

from ..extend import IntOrPair, check_tensor
from ..ops._deform_conv2d import op
from . import _native

__all__ = [
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
]
_V1 = ["kW", "kH", "dW", "dH", "padW", "padH", "dilationW", "dilationH", "group", "deformable_group"]
_V2 = [*(f"{name}_{axis}" for name in ("kernel", "stride", "pad", "dilation") for axis in "hw"), *_V1[-2:]]


class Convolution(NamedTuple):
    """A call as the originals have it, with both counts of groups. Its result is NCHW, and its border is open."""

    input: Tensor
    offset: Tensor
    weight: Tensor
    bias: Tensor | None
    mask: Tensor | None
    stride: IntOrPair
    padding: IntOrPair
    dilation: IntOrPair
    groups: int
    deformable_groups: int

    def _options(self) -> tuple[object, ...]:
        """The operator takes the groups from the shapes, so a wrong shape must not pass for other groups."""
        for name, tensor in ("input", self.input), ("offset", self.offset), ("weight", self.weight):
            check_tensor(name, tensor)
            if tensor.dim() != 4:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}; pass four axes")
        _, channels, rows, columns = self.weight.shape
        for name, tensor, expected, reason in (
            ("input", self.input, channels * self.groups, f"{self.groups} groups"),
            ("offset", self.offset, 2 * rows * columns * self.deformable_groups, "these taps and deformable groups"),
        ):
            if tensor.shape[1] != expected:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}; pass {expected} channels, for {reason}")
        return self.stride, self.padding, self.dilation, False, True  # The flags are channels_last and open_border.

    def output(self) -> Tensor:
        """The originals are blind to autocast, and fail on the mixed dtypes that it makes. For those, we follow it."""
        options = self._options()
        is_mixed = not self.input.dtype == self.offset.dtype == self.weight.dtype
        with nullcontext() if is_mixed else _native.without_autocast(self.input):
            return op(self.input, self.offset, self.weight, self.bias, self.mask, options)

    def gradients(self, grad_output: Tensor, *wanted: str) -> list[Tensor]:
        """Of the tensors that have these names, in this order."""
        tensors = {name: getattr(self, name) for name in self._fields[:5]}
        needs = [name in wanted for name in tensors]
        grads = _native.backward("deform_conv2d", grad_output, list(tensors.values()), self._options(), needs)
        present = [name for name, tensor in tensors.items() if tensor is not None]
        return [grads[present.index(name)] for name in wanted]


def geometry(weight: Tensor, numbers: Sequence[int]) -> tuple[IntOrPair, IntOrPair, IntOrPair, int, int]:
    """From the numbers of `_V2`."""
    kernel, stride, padding, dilation = zip(numbers[:8:2], numbers[1:8:2], strict=True)
    if weight.shape[2:] != kernel:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; pass one for a kernel of {kernel}")
    return stride, padding, dilation, numbers[8], numbers[9]


def _v1(input: Tensor, offset: Tensor, weight: Tensor, numbers: Sequence[int]) -> Convolution:
    height_first = [numbers[index] for index in (1, 0, 3, 2, 5, 4, 7, 6, 8, 9)]
    return Convolution(input, offset, weight, None, None, *geometry(weight, height_first))


def _v2(input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, given: Sequence[int]) -> Convolution:
    *numbers, with_bias = given
    return Convolution(input, offset, weight, bias if with_bias else None, mask, *geometry(weight, numbers))


def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: Tensor,
    ones: Tensor,
    *sizes: int,
    **named: int,
) -> int:
    numbers = _native.in_order([*_V1, "im2col_step"], sizes, named)
    _native.fill([output], [_v1(input, offset, weight, numbers).output()])
    return 1


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    columns: Tensor,
    *sizes: int,
    **named: int,
) -> int:
    call = _v1(input, offset, weight, _native.in_order([*_V1, "im2col_step"], sizes, named))
    _native.fill([grad_input, grad_offset], call.gradients(grad_output, "input", "offset"))
    return 1


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    columns: Tensor,
    ones: Tensor,
    *sizes: int,
    **named: int,
) -> int:
    """It adds to `grad_weight`. That has the weight's shape, and this gradient needs no more of the weight."""
    *numbers, scale, _ = _native.in_order([*_V1, "scale", "im2col_step"], sizes, named)
    (grad,) = _v1(input, offset, grad_weight, numbers).gradients(grad_output, "weight")
    grad_weight.add_(grad, alpha=scale)
    return 1


def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    *sizes: int,
    **named: int,
) -> None:
    call = _v2(input, weight, bias, offset, mask, _native.in_order([*_V2, "with_bias"], sizes, named))
    _native.fill([output], [call.output()])


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    *sizes: int,
    **named: int,
) -> None:
    call = _v2(input, weight, bias, offset, mask, _native.in_order([*_V2, "with_bias"], sizes, named))
    targets = {"input": grad_input, "weight": grad_weight, "offset": grad_offset, "mask": grad_mask}
    if call.bias is not None:
        targets["bias"] = grad_bias
    _native.fill(list(targets.values()), call.gradients(grad_output, *targets))
