"""DCNv3: where its taps are, for the bilinear sampler."""

from typing import Any

import torch
from torch import Tensor

from accelops.extend import Tensors, chunks

from .. import _sampler
from .._boxes import precision, read
from . import Options, op


def _chunks(options: Options, table: _sampler.Table, offset: Tensor) -> _sampler.Chunks:
    """Boxes of (N, Ho, Wo, G), with their taps."""
    like, steps = table.map, options.counted_steps(table.map)
    anchors = [options.anchors(axis, offset.shape[1 + axis], like.device).to(precision(like)) for axis in (0, 1)]
    maps = torch.arange(len(like) * options.groups, device=like.device).view(-1, 1, 1, options.groups, 1)
    for box in chunks(like, offset.shape[:4], (1, 1, 1, 1), table.cost(options.tap_count())):
        samples, rows, columns, groups = (slice(span.start, span.stop) for span in box)
        x, y = read(offset, box).unbind(5)
        distances = (steps[0] + y) * options.offset_scale, (steps[1] + x) * options.offset_scale
        centres = anchors[0][rows], anchors[1][columns]
        yield box, _sampler.place(table, maps[samples, :, :, groups], centres, distances)


def _by_group(options: Options, *tensors: Tensor | None) -> list[Any]:
    """DCNv4's views are so already."""
    return [tensor if tensor is None or tensor.dim() == 5 else options.by_group(tensor) for tensor in tensors]


@op.kernel("portable")
def forward(input: Tensor, offset: Tensor, mask: Tensor, options: Options, out: Tensor) -> None:
    input, offset, mask, out = _by_group(options, input, offset, mask, out)
    table = _sampler.Bordered(input)
    _sampler.sample(table, _chunks(options, table, offset.unflatten(4, (-1, 2))), mask, out)


@op.kernel("portable", backward=True)
def backward(grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor, options: Options, out: Tensors) -> None:
    grad, input, offset, mask, for_input, for_offset, for_mask = _by_group(options, grad, input, offset, mask, *out)
    table = _sampler.Bordered(input)
    for_pairs = None if for_offset is None else for_offset.unflatten(4, (-1, 2))
    taps = _chunks(options, table, offset.unflatten(4, (-1, 2)))
    _sampler.gradients(table, taps, grad, mask, options.offset_scale, for_input, for_pairs, for_mask)
