"""DCNv3: where its taps are, for the bilinear sampler."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ._bilinear import Table, Taps, place
from ._chunks import chunks, precision, read, write

Box = tuple[range, ...]


def _chunks(options: Any, table: Table, offset: Tensor) -> Iterator[tuple[Box, Taps]]:
    """Boxes of (N, Ho, Wo, G), with their taps."""
    like, steps = table.map, options.counted_steps(table.map)
    offset = offset.unflatten(3, (options.groups, -1, 2))
    anchors = [options.anchors(axis, offset.shape[1 + axis], like.device).to(precision(like)) for axis in (0, 1)]
    maps = torch.arange(len(like) * options.groups, device=like.device).view(-1, 1, 1, options.groups, 1)
    cost = options.tap_count() * (4 * table.depth + 48) + 2 * table.depth
    for box in chunks(like, offset.shape[:4], (1, 1, 1, 1), cost):
        samples, rows, columns, groups = (slice(span.start, span.stop) for span in box)
        x, y = read(offset, box).unbind(5)
        distances = (steps[0] + y) * options.offset_scale, (steps[1] + x) * options.offset_scale
        yield box, place(table, maps[samples, :, :, groups], (anchors[0][rows], anchors[1][columns]), distances)


def _by_group(options: Any, *tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.unflatten(3, (options.groups, -1)) for tensor in tensors]


def forward(options: Any, input: Tensor, offset: Tensor, mask: Tensor, output: Tensor) -> None:
    input, mask, output = _by_group(options, input, mask, output)
    table = Table(input)
    rows = table.rows()
    for box, taps in _chunks(options, table, offset):
        write(output, box, torch.bmm(taps.weights(read(mask, box)), taps.pixels(rows)).view(*map(len, box), -1))


def backward(options: Any, grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor, *results: Tensor | None) -> None:
    grad, input, mask, for_input, for_offset, for_mask = _by_group(options, grad, input, mask, *results)
    table = Table(input)
    rows = None if for_offset is None and for_mask is None else table.rows()
    sums = None if for_input is None else table.zeros()
    for box, taps in _chunks(options, table, offset):
        grads, masks = read(grad, box).reshape(-1, 1, table.depth), read(mask, box)
        if sums is not None:
            sums.index_add_(0, taps.rows, (taps.weights(masks).mT * grads).view(-1, table.depth))
        if rows is not None:
            by_y, by_x, by_mask = taps.gradients(torch.bmm(grads, taps.pixels(rows).mT), masks)
            if for_offset is not None:
                write(for_offset, box, (torch.stack([by_x, by_y], -1) * options.offset_scale).flatten(4))
            if for_mask is not None:
                write(for_mask, box, by_mask)
    if sums is not None:
        for_input.copy_(table.without_border(sums))
