"""What the two-dimensional convolutions share: their arguments, their definition, and the device's own library.

Their options have `stride`, `padding`, `dilation` and `channels_last`. The bias may be None.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._arguments import Pair, check_tensor, pair, window_output
from ._operator import Shape, memory_format
from ._plan import Plan

_POINTWISE = (1, 1), (0, 0), (1, 1), False, (0, 0), 1  # the geometry, as ATen takes it


class Window(NamedTuple):
    kernel_size: Any
    stride: Pair
    padding: Pair
    dilation: Pair


def convolve(call: Any, tensors: Sequence[Any], stride: Any, padding: Any, dilation: Any, *rest: Any) -> Tensor:
    """Call an operator with arguments as `F.conv2d` takes them. The output gets the memory format that it would."""
    input, weight, bias = tensors
    check_tensor("input", input)
    if input.dim() == 3:
        return convolve(call, (input[None], weight, bias), stride, padding, dilation, *rest).squeeze(0)
    if not type(stride) is type(padding) is type(dilation) is int:
        stride, padding, dilation = _single(stride), _single(padding), _single(dilation)
    by_weight = isinstance(weight, Tensor) and weight.dim() == 4 and weight.shape[1] > 1 and _is_channels_last(weight)
    channels_last = True if by_weight else _is_channels_last(input)
    if isinstance(padding, str):
        input, padding = _named_padding(input, weight, stride, padding, dilation)
    output: Tensor = call((input, weight, bias), (stride, padding, dilation, channels_last, *rest))
    return output


def _single(size: Any) -> Any:
    return size[0] if isinstance(size, (tuple, list)) and len(size) == 1 else size


def _is_channels_last(input: Tensor) -> bool:
    """By the order of the strides, so that a slice or a crop keeps its format."""
    strides = input.stride() if input.layout is torch.strided else ()
    if len(strides) == 4 and 0 < strides[1] < strides[2] and (strides[1] <= strides[3] or input.shape[3] == 1):  # noqa: SIM103
        return True  # only a branch turns a comparison of symbolic sizes into a plain bool
    return False


def _named_padding(input: Tensor, weight: Tensor, stride: Any, name: str, dilation: Any) -> tuple[Tensor, Pair]:
    check_tensor("weight", weight)
    if name not in ("same", "valid"):
        raise ValueError(f"padding is {name!r}; pass 'same', 'valid', an int or an (h, w) pair")
    if (
        name == "valid" or input.dim() != 4 or weight.dim() != 4 or 0 in weight.shape
    ):  # the checks refuse the last three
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


def output_size(input: Shape, weight: Shape, options: Any) -> Pair:
    return window_output(input[2], input[3], Window(tuple(weight[2:]), *options[:3]))


def reference(input: Tensor, weight: Tensor, bias: Tensor | None, options: Any, groups: int) -> Tensor:
    (sh, sw), (ph, pw), (dh, dw) = options[:3]
    rows, columns = output_size(input.shape, weight.shape, options)
    padded = torch.unflatten(F.pad(input, (pw, pw, ph, ph)), 1, (groups, 1, weight.shape[1]))
    weight = torch.unflatten(weight, 0, (groups, -1))

    def tap(i: int, j: int) -> Tensor:
        pixels = padded[..., i * dh : i * dh + (rows - 1) * sh + 1 : sh, j * dw : j * dw + (columns - 1) * sw + 1 : sw]
        return (pixels * weight[..., i, j, None, None]).sum(3)

    lines = (sum(tap(i, j) for j in range(weight.shape[4])) for i in range(weight.shape[3]))
    output = torch.flatten(sum(lines), 1, 2)  # type: ignore[arg-type]
    return output if bias is None else output + bias[:, None, None]


def vendor(
    plan: Plan, inputs: Sequence[Any], groups: int, transposed: bool = False, output_padding: Pair = (0, 0)
) -> list[Tensor | None]:
    """The plan's results from ATen's convolution and its first-order backward, one call for each."""
    layout = memory_format(plan.options)
    geometry: Any = *plan.options[:3], transposed, output_padding, groups
    if plan.backward:
        return _vendor_backward(plan, inputs, layout, geometry)
    return [torch.convolution(*inputs, *geometry).contiguous(memory_format=layout)]


def _vendor_backward(
    plan: Plan, inputs: Sequence[Any], layout: torch.memory_format, geometry: Any
) -> list[Tensor | None]:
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
