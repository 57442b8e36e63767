"""RAFT-Stereo's `corr_sampler`: each pixel reads a window of its own row of the volume, with linear interpolation."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..extend import count, sum_dtype

__all__ = ["backward", "forward"]


class _Window(NamedTuple):
    """The `2*radius + 2` cells that a pixel's samples lie between, as `(N, H, W, cells)`."""

    cells: Tensor  # Those outside the row are moved to its ends.
    inside: Tensor
    fraction: Tensor  # It is the same for all samples of a pixel.


def _window(volume: Tensor, coords: Tensor, radius: int) -> _Window:
    if volume.dim() != 4 or not volume.shape[3]:
        raise ValueError(f"volume has shape {tuple(volume.shape)}; pass (N, H, W, W2)")
    batch, height, width, length = volume.shape
    if coords.dim() != 4 or (coords.shape[0], *coords.shape[2:]) != (batch, height, width) or not coords.shape[1]:
        raise ValueError(f"coords has shape {tuple(coords.shape)}; pass {(batch, 1, height, width)}")
    reach = count("radius", radius, 0) + 2
    x = coords[:, 0, :, :, None].to(sum_dtype(volume.dtype))
    x = torch.where((x > -reach) & (x < length + reach), x, -reach)  # A NaN too then reads nothing.
    floor = x.detach().floor()
    cells = floor.long() + torch.arange(-radius, radius + 2, device=x.device)
    nearest = cells.clamp(0, length - 1)
    return _Window(nearest, cells == nearest, x - floor)


def forward(volume: Tensor, coords: Tensor, radius: int) -> list[Tensor]:
    """The result is `(N, 2*radius + 1, H, W)`."""
    cells, inside, fraction = _window(volume, coords, radius)
    values = torch.where(inside, volume.gather(3, cells), 0)
    samples = values[..., :-1] * (1 - fraction) + values[..., 1:] * fraction
    return [samples.permute(0, 3, 1, 2).to(volume.dtype, memory_format=torch.contiguous_format, copy=True)]


def backward(volume: Tensor, coords: Tensor, corr_grad: Tensor, radius: int) -> list[Tensor]:
    cells, inside, fraction = _window(volume, coords, radius)
    if corr_grad.shape != (expected := (volume.shape[0], 2 * radius + 1, *volume.shape[1:3])):
        raise ValueError(f"corr_grad has shape {tuple(corr_grad.shape)}; pass {expected}")
    grad = corr_grad.permute(0, 2, 3, 1)
    by_cell = F.pad(grad * (1 - fraction), (0, 1)) + F.pad(grad * fraction, (1, 0))
    return [torch.zeros_like(volume).scatter_add_(3, cells, torch.where(inside, by_cell, 0).to(volume.dtype))]
