"""What the two-dimensional convolutions share: their arguments, and the definition.

Their options have `stride`, `padding`, `dilation` and `channels_last`. The bias may be None.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import Pair, Plan, Shape, check_tensor, pair

from ._window import Window, window_output


def convolve(
    op: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: object,
    padding: object,
    dilation: object,
    rest: tuple[object, ...] = (),
) -> Tensor:
    """Call an operator with arguments as `F.conv2d` takes them. The output gets the memory format that it would."""
    check_tensor("input", input)
    if input.dim() == 3:
        return convolve(op, input[None], weight, bias, stride, padding, dilation, rest).squeeze(0)
    stride, padding, dilation, channels_last = window_options(input, weight, stride, padding, dilation)
    if isinstance(padding, str):
        input, padding = _named_padding(input, weight, stride, padding, dilation)
    return op(input, weight, bias, (stride, padding, dilation, channels_last, *rest))


def window_options(
    input: Tensor, weight: Tensor, stride: object, padding: object, dilation: object
) -> tuple[object, ...]:
    """The first four options of a convolution, from `F.conv2d`'s arguments."""
    if not type(stride) is type(padding) is type(dilation) is int:
        stride, padding, dilation = _single(stride), _single(padding), _single(dilation)
    return stride, padding, dilation, gives_channels_last(input, weight)


def gives_channels_last(input: Tensor, weight: object) -> bool:
    """The memory format of `F.conv2d`'s output."""
    by_weight = isinstance(weight, Tensor) and weight.dim() == 4 and weight.shape[1] > 1 and is_channels_last(weight)
    return True if by_weight else is_channels_last(input)


def _single(size: object) -> object:
    return size[0] if isinstance(size, (tuple, list)) and len(size) == 1 else size


def is_channels_last(input: Tensor) -> bool:
    """By the order of the strides, so that a slice or a crop keeps its format."""
    strides = input.stride() if input.layout is torch.strided else ()
    if len(strides) == 4 and 0 < strides[1] < strides[2] and (strides[1] <= strides[3] or input.shape[3] == 1):  # noqa: SIM103
        return True  # only a branch turns a comparison of symbolic sizes into a plain bool
    return False


def _named_padding(input: Tensor, weight: Tensor, stride: object, name: str, dilation: object) -> tuple[Tensor, Pair]:
    check_tensor("weight", weight)
    if name not in ("same", "valid"):
        raise ValueError(f"padding is {name!r}; pass 'same', 'valid', an int or an (h, w) pair")
    refused = input.dim() != 4 or weight.dim() != 4 or 0 in weight.shape  # by the operator's own checks
    if name == "valid" or refused:
        return input, (0, 0)
    if pair("stride", stride) != (1, 1):
        raise ValueError(f"stride is {stride}; pass 1 with padding='same', or give the padding in pixels")
    dh, dw = pair("dilation", dilation)
    height, width = int(dh * (weight.shape[2] - 1)), int(dw * (weight.shape[3] - 1))
    if height % 2 or width % 2:  # the odd pixel goes last
        input = F.pad(input, (0, width % 2, 0, height % 2))
    return input, (height // 2, width // 2)


def check_shapes(input: Shape, weight: Shape, bias: Shape | None, outputs: int) -> None:
    """`outputs` is the number of output channels."""
    if any(size == 0 for size in input[1:]):
        raise ValueError(f"input has shape {tuple(input)}; only the batch may be empty")
    if any(size == 0 for size in weight):
        raise ValueError(f"weight has shape {tuple(weight)}; pass one with no empty axis")
    if bias is not None and bias[0] != outputs:
        raise ValueError(f"bias has shape {tuple(bias)}; pass ({outputs},), one for each output channel")


def output_size(input: Shape, weight: Shape, options: Window) -> Pair:
    return window_output(input[2], input[3], (weight[2], weight[3]), options)


def reference(input: Tensor, weight: Tensor, bias: Tensor | None, options: Window, groups: int) -> Tensor:
    (sh, sw), (ph, pw), (dh, dw) = options.stride, options.padding, options.dilation
    rows, columns = output_size(input.shape, weight.shape, options)
    padded = torch.unflatten(F.pad(input, (pw, pw, ph, ph)), 1, (groups, 1, weight.shape[1]))
    weight = torch.unflatten(weight, 0, (groups, -1))

    def tap(i: int, j: int) -> Tensor:
        pixels = padded[..., i * dh : i * dh + (rows - 1) * sh + 1 : sh, j * dw : j * dw + (columns - 1) * sw + 1 : sw]
        return (pixels * weight[..., i, j, None, None]).sum(3)

    lines = (sum(tap(i, j) for j in range(weight.shape[4])) for i in range(weight.shape[3]))
    output = torch.flatten(sum(lines), 1, 2)  # type: ignore[arg-type]
    return output if bias is None else output + bias[:, None, None]


def flops(plan: Plan) -> int:
    """They count as ATen's convolution does, so that `accelerate` leaves a model's count as it is."""
    formulas = sys.modules["torch.utils.flop_counter"].flop_registry
    inputs: Any = [spec and spec.shape for spec in plan.inputs]
    outputs = [spec and spec.shape for spec in plan.outputs]
    options = {"transposed": False, "output_padding": 0, "groups": inputs[plan.backward][1]} | plan.options._asdict()
    geometry = [options[name] for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups")]
    if plan.backward:
        return int(formulas[torch.ops.aten.convolution_backward](*inputs, *geometry, plan.needs, out_val=outputs))
    return int(formulas[torch.ops.aten.convolution](*inputs, *geometry, out_val=outputs[0]))
