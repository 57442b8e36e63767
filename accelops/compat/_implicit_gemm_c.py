"""`_depthwise_conv2d_implicit_gemm_C`: RepLKNet's native half, for the repositories that copy its Python half."""

from torch import Tensor

from ..ops._depthwise_conv2d import Options
from . import _native

__all__ = [
    "backward_data_fp16",
    "backward_data_fp32",
    "backward_filter_fp16",
    "backward_filter_fp32",
    "forward_fp16",
    "forward_fp32",
]


def _options(weight: Tensor) -> Options:
    """Those that keep the size of the map."""
    if weight.dim() != 4 or not (weight.shape[2] % 2 and weight.shape[3] % 2):
        raise ValueError(f"weight has shape {tuple(weight.shape)}; pass (C, 1, kh, kw) with odd sizes")
    return Options(padding=(weight.shape[2] // 2, weight.shape[3] // 2))


def forward_fp32(input: Tensor, weight: Tensor) -> Tensor:
    return _native.forward("depthwise_conv2d", (input, weight, None), _options(weight))


def backward_data_fp32(grad: Tensor, weight: Tensor) -> Tensor:
    """`grad` stands for the input too, of which only the shape is read."""
    return _native.backward("depthwise_conv2d", grad, (grad, weight, None), _options(weight), (True, False, False))[0]


def backward_filter_fp32(grad: Tensor, input: Tensor, weight: Tensor) -> Tensor:
    return _native.backward("depthwise_conv2d", grad, (input, weight, None), _options(weight), (False, True, False))[1]


forward_fp16, backward_data_fp16, backward_filter_fp16 = forward_fp32, backward_data_fp32, backward_filter_fp32
