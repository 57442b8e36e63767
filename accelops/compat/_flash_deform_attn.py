"""`FlashDeformAttn` of the package `DCNv4`: deformable attention, with the locations and the logits in one tensor."""

import torch
from torch import Tensor

from .. import nn
from ..extend import count, sum_dtype
from ..ops._ms_deform_attn import check_starts, ms_deform_attn
from . import _native
from ._ms_deform_attn import ms_deform_attn_backward

__all__ = ["FlashDeformAttn", "FlashDeformAttnFunction", "flash_deform_attn_backward", "flash_deform_attn_forward"]


def _unpacked(value: Tensor, shapes: Tensor, loc_attn: Tensor, points: int) -> tuple[Tensor, Tensor]:
    """The locations, and the weights after one softmax over all levels."""
    levels = len(shapes)
    taps = levels * count("K", points)
    if loc_attn.dim() != 4 or loc_attn.shape[3] != 3 * taps:
        raise ValueError(
            f"sampling_loc_attn has shape {tuple(loc_attn.shape)}; pass (N, Q, G, {3 * taps}), for {levels} levels "
            f"and K = {points}"
        )
    locations, logits = loc_attn.to(sum_dtype(value.dtype)).split([2 * taps, taps], 3)
    return torch.unflatten(locations, 3, (levels, points, 2)), torch.unflatten(logits.softmax(3), 3, (levels, points))


def flash_deform_attn_forward(
    value: Tensor, shapes: Tensor, starts: Tensor, loc_attn: Tensor, im2col_step: int, points: int = 8, *tuning: int
) -> Tensor:
    check_starts(shapes, starts)
    with _native.without_autocast(value):
        return ms_deform_attn(value, shapes, *_unpacked(value, shapes, loc_attn, points))


def flash_deform_attn_backward(
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    loc_attn: Tensor,
    grad_output: Tensor,
    im2col_step: int,
    points: int = 8,
    *tuning: int,
) -> list[Tensor]:
    locations, weights = _unpacked(value, shapes, loc_attn, points)
    grads = ms_deform_attn_backward(value, shapes, starts, locations, weights, grad_output)
    grad_value, grad_locations, grad_weights = grads
    products = grad_weights * weights
    grad_logits = products - weights * products.sum((3, 4), keepdim=True)
    return [grad_value, torch.cat([grad_locations.flatten(3), grad_logits.flatten(3)], 3).to(loc_attn.dtype)]


class FlashDeformAttnFunction:
    apply = staticmethod(flash_deform_attn_forward)


class FlashDeformAttn(nn.MSDeformAttn):
    """Unlike the original, it does not round its locations to float16.

    Pickled models refer to this class: keep its name and its module.
    """

    im2col_step = 64
