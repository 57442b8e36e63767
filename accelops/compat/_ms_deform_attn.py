"""Deformable DETR's `MultiScaleDeformableAttention`."""

from torch import Tensor

from ..ops._ms_deform_attn import arguments, check_starts
from . import _native

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]


def ms_deform_attn_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    im2col_step: int = 0,
) -> Tensor:
    check_starts(spatial_shapes, level_start_index)
    *tensors, options = arguments(value, spatial_shapes, sampling_loc, attn_weight)
    return _native.forward("ms_deform_attn", tensors, options)


def ms_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    grad_output: Tensor,
    im2col_step: int = 0,
) -> list[Tensor]:
    *tensors, options = arguments(value, spatial_shapes, sampling_loc, attn_weight)
    grads = _native.backward("ms_deform_attn", grad_output, tensors, options)
    return [grads[0], grads[1].view(sampling_loc.shape), grads[2].view(attn_weight.shape)]
