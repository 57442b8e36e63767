"""`mmcv._ext`, which mmcv-lite lacks. `import mmcv.ops` asks it for every operator, so others fail only if called."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from .._core.options import IntOrPair
from ..ops._correlation import correlation
from . import _ms_deform_attn, _native, _upfirdn2d_ext, _upfirdn2d_plugin
from ._bias_act_plugin import bias_act
from ._deform_conv_ext import (
    deform_conv_backward_input,
    deform_conv_backward_parameters,
    deform_conv_forward,
    modulated_deform_conv_backward,
    modulated_deform_conv_forward,
)
from ._filtered_lrelu_plugin import filtered_lrelu, filtered_lrelu_act_
from ._fused_act_ext import fused_bias_act as fused_bias_leakyrelu
from ._mmcv_boxes import nms, roi_align_backward, roi_align_forward, roi_pool_backward, roi_pool_forward
from ._ms_deform_attn import ms_deform_attn_forward

__all__ = [
    "__getattr__",
    "bias_act",
    "correlation_backward",
    "correlation_forward",
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "filtered_lrelu",
    "filtered_lrelu_act_",
    "fused_bias_leakyrelu",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
    "ms_deform_attn_backward",
    "ms_deform_attn_forward",
    "nms",
    "roi_align_backward",
    "roi_align_forward",
    "roi_pool_backward",
    "roi_pool_forward",
    "upfirdn2d",
]


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"accelops has no stand-in for mmcv._ext.{name}; install the full mmcv for it")

    return missing


def _options(*sizes: int, **named: int) -> list[tuple[int, int]]:
    names = [name + axis for name in ("k", "patch", "pad", "dilation", "dilation_patch", "d") for axis in "HW"]
    given = dict(zip(names, _native.in_order(names, sizes, named), strict=True))
    return [(given[f"{name}H"], given[f"{name}W"]) for name in ("k", "patch", "d", "pad", "dilation", "dilation_patch")]


def correlation_forward(input1: Tensor, input2: Tensor, output: Tensor, *sizes: int, **named: int) -> None:
    _native.fill([output], [_native.forward("correlation", (input1, input2), _options(*sizes, **named))])


def correlation_backward(
    grad_output: Tensor,
    input1: Tensor,
    input2: Tensor,
    grad_input1: Tensor,
    grad_input2: Tensor,
    *sizes: int,
    **named: int,
) -> None:
    grads = _native.backward("correlation", grad_output, (input1, input2), _options(*sizes, **named))
    _native.fill([grad_input1, grad_input2], grads)


def ms_deform_attn_backward(*tensors: Tensor, im2col_step: int = 0) -> None:
    """Deformable DETR's arguments up to grad_output, and then the three gradients to fill."""
    value, shapes, starts, locations, weights, grad_output = tensors[:6]
    grads = _ms_deform_attn.ms_deform_attn_backward(value, shapes, starts, locations, weights, grad_output)
    _native.fill(tensors[6:9], grads)


def upfirdn2d(*args: Any, **named: Any) -> Tensor:
    """mmcv 1 has rosinality's entry of ten arguments under this name, and mmcv 2 has NVIDIA's of twelve."""
    if len(args) + len(named) == 10:
        return _upfirdn2d_ext.upfirdn2d(*args, **named)
    return _upfirdn2d_plugin.upfirdn2d(*args, **named)


class CorrelationFunction:
    """mmcv's function. `apply` takes the arguments of `accelops.correlation`, but `padding` is 1 by default."""

    @staticmethod
    def apply(
        input1: Tensor,
        input2: Tensor,
        kernel_size: IntOrPair = 1,
        max_displacement: IntOrPair = 1,
        stride: IntOrPair = 1,
        padding: IntOrPair = 1,
        dilation: IntOrPair = 1,
        dilation_patch: IntOrPair = 1,
    ) -> Tensor:
        return correlation(input1, input2, kernel_size, max_displacement, stride, padding, dilation, dilation_patch)
