"""The `_ext` of CharlesShang's DCNv2. Its sizes are an h and a w for the kernel, stride, pad and dilation."""

from collections.abc import Sequence
from typing import NoReturn

from torch import Tensor

from ._deform_conv_ext import Convolution, geometry

__all__ = ["dcn_v2_backward", "dcn_v2_forward", "dcn_v2_psroi_pooling_backward", "dcn_v2_psroi_pooling_forward"]


def _call(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, sizes: Sequence[int]
) -> Convolution:
    if len(sizes) != 9:
        raise TypeError(f"there are {len(sizes)} sizes; pass 8 of the geometry, and then the deformable groups")
    return Convolution(input, offset, weight, bias, mask, *geometry(weight, (*sizes[:8], 1, sizes[8])))


def dcn_v2_forward(input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, *sizes: int) -> Tensor:
    return _call(input, weight, bias, offset, mask, sizes).output()


def dcn_v2_backward(
    input: Tensor, weight: Tensor, bias: Tensor, offset: Tensor, mask: Tensor, grad_output: Tensor, *sizes: int
) -> list[Tensor]:
    call = _call(input, weight, bias, offset, mask, sizes)
    return call.gradients(grad_output, "input", "offset", "mask", "weight", "bias")


def dcn_v2_psroi_pooling_forward(*args: object) -> NoReturn:
    raise NotImplementedError("accelops has no stand-in for DCNv2's deformable pooling; build DCNv2's own _ext for it")


dcn_v2_psroi_pooling_backward = dcn_v2_psroi_pooling_forward
