"""DCNv3: where its taps are, for the bilinear sampler."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from . import _bilinear
from ._bilinear import Bordered, Box, Table, Taps, place
from ._chunks import chunks, precision, read


def _chunks(options: Any, table: Table, offset: Tensor) -> Iterator[tuple[Box, Taps]]:
    """Boxes of (N, Ho, Wo, G), with their taps."""
    like, steps = table.map, options.counted_steps(table.map)
    anchors = [options.anchors(axis, offset.shape[1 + axis], like.device).to(precision(like)) for axis in (0, 1)]
    maps = torch.arange(len(like) * options.groups, device=like.device).view(-1, 1, 1, options.groups, 1)
    for box in chunks(like, offset.shape[:4], (1, 1, 1, 1), table.cost(options.tap_count())):
        samples, rows, columns, groups = (slice(span.start, span.stop) for span in box)
        x, y = read(offset, box).unbind(5)
        distances = (steps[0] + y) * options.offset_scale, (steps[1] + x) * options.offset_scale
        yield box, place(table, maps[samples, :, :, groups], (anchors[0][rows], anchors[1][columns]), distances)


def _by_group(options: Any, *tensors: Tensor | None) -> list[Any]:
    """DCNv4's views are so already."""
    return [t if t is None or t.dim() == 5 else t.unflatten(3, (options.groups, -1)) for t in tensors]


def forward(options: Any, *tensors: Tensor) -> None:
    input, offset, mask, output = _by_group(options, *tensors)
    table = Bordered(input)
    _bilinear.sample(table, _chunks(options, table, offset.unflatten(4, (-1, 2))), mask, output)


def backward(options: Any, *tensors: Tensor | None) -> None:
    grad, input, offset, mask, for_input, for_offset, for_mask = _by_group(options, *tensors)
    table, for_pairs = Bordered(input), None if for_offset is None else for_offset.unflatten(4, (-1, 2))
    taps = _chunks(options, table, offset.unflatten(4, (-1, 2)))
    _bilinear.gradients(table, taps, grad, mask, options.offset_scale, for_input, for_pairs, for_mask)
