"""RAFT's `alt_cuda_corr`: one level of the lookup, unscaled, on maps that are channels last.

Many copies call `forward` outside an `autograd.Function`, where the original passes no gradient on. This one does.
"""

import torch
from torch import Tensor

from ..extend import check_tensor, converted, sum_dtype
from ..ops._pyramid_lookup import Options, op
from . import _native

__all__ = ["backward", "forward"]


def _operands(fmap1: Tensor, fmap2: Tensor, coords: Tensor) -> list[tuple[Tensor, Tensor, None, Tensor]]:
    """The operator's, for each of the `M` sets of coordinates."""
    for name, tensor in ("fmap1", fmap1), ("fmap2", fmap2), ("coords", coords):
        check_tensor(name, tensor)
        if not tensor.is_floating_point():
            raise TypeError(f"{name} has dtype {tensor.dtype}; convert it to float32")
    if fmap1.dim() != 4:
        raise ValueError(f"fmap1 has shape {tuple(fmap1.shape)}; pass (N, H, W, C), channels last")
    batch, height, width, channels = fmap1.shape
    if fmap2.dim() != 4 or (fmap2.shape[0], fmap2.shape[3]) != (batch, channels):
        raise ValueError(f"fmap2 has shape {tuple(fmap2.shape)}; pass ({batch}, H2, W2, {channels}), channels last")
    if coords.dim() != 5 or (coords.shape[0], *coords.shape[2:]) != (batch, height, width, 2) or not coords.shape[1]:
        raise ValueError(f"coords has shape {tuple(coords.shape)}; pass ({batch}, M, {height}, {width}, 2)")
    fmap1, fmap2, coords = converted((fmap1, fmap2, coords), sum_dtype(fmap1.dtype))
    return [(fmap1, fmap2, None, each) for each in coords.permute(1, 0, 4, 2, 3)]


def forward(fmap1: Tensor, fmap2: Tensor, coords: Tensor, radius: int) -> list[Tensor]:
    """The result is `(N, M, (2*radius + 1)**2, H, W)`."""
    options = tuple(Options(num_levels=1, radius=radius))
    windows = [op(*operands, options) for operands in _operands(fmap1, fmap2, coords)]
    return [torch.stack(windows, 1).to(fmap1.dtype)]


def backward(fmap1: Tensor, fmap2: Tensor, coords: Tensor, corr_grad: Tensor, radius: int) -> list[Tensor]:
    """The gradient of `coords` is computed if it requires one. Otherwise it is zero, as the original's always is."""
    options = Options(num_levels=1, radius=radius)
    needs = True, True, False, coords.requires_grad
    found = [
        _native.backward("pyramid_lookup", grad.to(operands[0].dtype), operands, options, needs)
        for operands, grad in zip(_operands(fmap1, fmap2, coords), corr_grad.unbind(1), strict=True)
    ]
    grads1, grads2, by_coords = zip(*found, strict=True)
    grad_coords = torch.stack(by_coords, 1).movedim(2, 4) if coords.requires_grad else torch.zeros_like(coords)
    grads = sum(grads1[1:], grads1[0]), sum(grads2[1:], grads2[0]), grad_coords
    return [grad.to(each.dtype) for grad, each in zip(grads, (fmap1, fmap2, coords), strict=True)]
