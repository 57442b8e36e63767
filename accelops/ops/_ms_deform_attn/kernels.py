"""Deformable attention: where its taps are, for the bilinear sampler."""

import torch
from torch import Tensor

from accelops.extend import Tensors, chunks

from .. import _sampler
from .._boxes import precision, read
from . import Options, op, per_tap


def _pyramid(options: Options, value: Tensor, shapes: Tensor | None) -> tuple[_sampler.Pyramid, Tensor | None]:
    """With whether a tensor's sizes are the value's. Known ones are filled in, as a copy from the host would wait."""
    sides = [torch.full((1,), side, device=value.device) for side in options.spatial_shapes]
    sizes = torch.cat(sides).view(-1, 2) if shapes is None else shapes
    levels, fits = per_tap(sizes, value.shape[1], options, unchecked=shapes is not None)
    return _sampler.Pyramid(value, *levels), fits


def _chunks(table: _sampler.Pyramid, locations: Tensor) -> _sampler.Chunks:
    """Boxes of (N, Q, M), with their taps."""
    like = table.map
    height, width = (side.to(precision(like)) for side in (table.height, table.width))
    maps = torch.arange(len(like) * like.shape[2], device=like.device).view(len(like), 1, -1, 1)
    for box in chunks(like, locations.shape[:3], (1, 1, 1), table.cost(locations.shape[3])):
        samples, _, heads = (slice(span.start, span.stop) for span in box)
        x, y = read(locations, box).unbind(4)
        yield box, _sampler.place(table, maps[samples, :, heads], (0, 0), (y * height - 0.5, x * width - 0.5))


def _spoil(fits: Tensor | None, *results: Tensor | None) -> None:
    for result in results:
        if fits is not None and result is not None:
            result.masked_fill_(~fits, torch.nan)


@op.kernel("portable")
def forward(
    value: Tensor, points: Tensor, weights: Tensor, shapes: Tensor | None, options: Options, out: Tensor
) -> None:
    table, fits = _pyramid(options, value, shapes)
    _sampler.sample(table, _chunks(table, points), weights, out.unflatten(2, value.shape[2:]))
    _spoil(fits, out)


@op.kernel("portable", backward=True)
def backward(
    grad: Tensor, value: Tensor, points: Tensor, weights: Tensor, shapes: Tensor | None, options: Options, out: Tensors
) -> None:
    table, fits = _pyramid(options, value, shapes)
    scale = torch.stack([table.width, table.height], 1).to(precision(value))
    _sampler.gradients(table, _chunks(table, points), grad.unflatten(2, value.shape[2:]), weights, scale, *out[:3])
    _spoil(fits, *out)
