"""Deformable attention: where its taps are, for the bilinear sampler."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import _bilinear
from ._bilinear import Box, Pyramid, Taps, place
from ._chunks import chunks, precision, read

_MAX_SIDE = 16_000_000  # the frame's limit, which it cannot check in a tensor on a device


def _pyramid(options: Any, value: Tensor, shapes: Tensor | None) -> tuple[Pyramid, Tensor | None]:
    """With whether a tensor's sizes are the value's. Known ones are filled in, as a copy from the host would wait."""
    fits = None
    if shapes is None:
        sides = [torch.full((1,), side, device=value.device) for side in options.spatial_shapes]
        shapes = torch.cat(sides).view(-1, 2)
    else:
        fits = ((shapes > 0) & (shapes <= _MAX_SIDE)).all() & ((shapes[:, 0] * shapes[:, 1]).sum() == value.shape[1])
        shapes = shapes * fits
    areas = shapes[:, 0] * shapes[:, 1]
    levels = torch.cat([shapes, (areas.cumsum(0) - areas)[:, None]], 1)
    per_tap = torch.cat([levels[i].expand(count, 3) for i, count in enumerate(options.points_per_level)])
    return Pyramid(value, *per_tap.unbind(1)), fits


def _chunks(table: Pyramid, locations: Tensor) -> Iterator[tuple[Box, Taps]]:
    """Boxes of (N, Q, M), with their taps."""
    like = table.map
    height, width = (side.to(precision(like)) for side in (table.height, table.width))
    maps = torch.arange(len(like) * like.shape[2], device=like.device).view(len(like), 1, -1, 1)
    for box in chunks(like, locations.shape[:3], (1, 1, 1), table.cost(locations.shape[3])):
        samples, _, heads = (slice(span.start, span.stop) for span in box)
        x, y = read(locations, box).unbind(4)
        yield box, place(table, maps[samples, :, heads], (0, 0), (y * height - 0.5, x * width - 0.5))


def _spoil(fits: Tensor | None, *results: Tensor | None) -> None:
    for result in results:
        if fits is not None and result is not None:
            result.masked_fill_(~fits, torch.nan)


def forward(
    options: Any, value: Tensor, locations: Tensor, weights: Tensor, shapes: Tensor | None, output: Tensor
) -> None:
    table, fits = _pyramid(options, value, shapes)
    _bilinear.sample(table, _chunks(table, locations), weights, output.unflatten(2, value.shape[2:]))
    _spoil(fits, output)


def backward(options: Any, grad: Tensor, value: Tensor, locations: Tensor, weights: Tensor, *rest: Any) -> None:
    shapes, *results, _ = rest
    table, fits = _pyramid(options, value, shapes)
    scale = torch.stack([table.width, table.height], 1).to(precision(value))
    _bilinear.gradients(table, _chunks(table, locations), grad.unflatten(2, value.shape[2:]), weights, scale, *results)
    _spoil(fits, *results)
