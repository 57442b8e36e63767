"""The portable bilinear sampler. It gathers rows of a table, since `grid_sample` misplaces whole pixels.

A map is one group of channels of one sample, and a slot is one output pixel or query of a map. A table has the pixels
of some maps as its rows, with rows of zeros for the corners that lie outside them. So a tap that does not count needs
no mask: it reads zeros, and its gradient goes to rows that are dropped.

What a tap has twice, such as its x and y, lies along a first axis, so that the calls run over long rows of taps.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import Tensors, chunks

from ._boxes import precision
from ._taps import Taps

Box = tuple[slice, ...]

FAR = 2.0**24  # This distance is outside any map.
_INT32_ROWS = 2**30  # A shorter table has 32-bit indices. The spare bit is for marking corners as outside.


class Layout(ABC):
    """How an operator lays its maps out in a table, and where its taps are in that."""

    border: tuple[int, int]  # This many zeros go before and after each axis of a map's pixels.
    cost: int  # A tap needs the memory of this many sums, apart from the rows that it gathers.

    @abstractmethod
    def place(self, pairs: Tensor, pixels: Box, numbers: Tensor) -> Taps:
        """The taps of `pairs (2, N, ..., G, P)`, at these output pixels. `numbers (N, G, ...)` are the table's rows."""

    def shape(self, maps: Tensor) -> list[int]:
        """That of the table's rows, `(N, G, ...)`."""
        batch, *sides, groups, _ = maps.shape
        return [batch, groups, *(side + sum(self.border) for side in sides)]

    def table(self, maps: Tensor) -> Tensor:
        padded = F.pad(maps.movedim(-2, 1), (0, 0, *self.border * (maps.dim() - 3)))
        return padded.to(precision(maps)).flatten(0, -2)

    def without_border(self, table: Tensor, maps: Tensor) -> Tensor:
        before, _ = self.border
        table = table.view(*self.shape(maps), -1).movedim(1, -2)
        for axis in range(1, maps.dim() - 2):
            table = table.narrow(axis, before, maps.shape[axis])
        return table

    def taps(self, maps: Tensor, pairs: Tensor, box: Box) -> Taps:
        shape = self.shape(maps)
        length = math.prod(shape)
        numbers = torch.arange(length, dtype=index_dtype(length), device=maps.device)
        return self.place(pairs[box].movedim(-1, 0), box[1:-1], numbers.view(shape))


def index_dtype(rows: int) -> torch.dtype:
    return torch.int32 if rows < _INT32_ROWS else torch.int64


def neighbours(distances: Tensor) -> tuple[Tensor, Tensor]:
    """The whole distances before and after these finite ones, and their weights. Each has a new first axis of two."""
    wholes = distances.new_empty(2, *distances.shape)
    weights = torch.empty_like(wholes)
    before = torch.floor(distances, out=wholes[0])
    after = torch.add(before, 1, out=wholes[1])
    torch.sub(after, distances, out=weights[0])
    torch.sub(distances, before, out=weights[1])
    return wholes, weights


def sample(layout: Layout, maps: Tensor, pairs: Tensor, mask: Tensor, out: Tensor) -> None:
    """`maps` and `out` are `(N, ..., G, D)`, `pairs` is `(N, ..., G, P, 2)`, and `mask` is `(N, ..., G, P)`."""
    for whole, boxes in _boxes(layout, maps, mask):
        for box in boxes:
            sums = layout.taps(maps[whole], pairs, box).sums(layout.table(maps[whole]), mask[box])
            out[box].copy_(sums.view_as(out[box]))


def gradients(
    layout: Layout, grad: Tensor, maps: Tensor, pairs: Tensor, mask: Tensor, needs: Sequence[bool]
) -> Tensors:
    """Those of the maps, the pairs and the mask, where they are needed."""
    for_maps = None  # It is allocated last, since a table and its gradient are each as large.
    for_pairs = pairs.new_empty(pairs.shape) if needs[1] else None
    for_mask = mask.new_empty(mask.shape) if needs[2] else None
    for whole, boxes in _boxes(layout, maps, mask):
        sums = None
        for box in boxes:
            taps = layout.taps(maps[whole], pairs, box)
            grads = grad[box].to(precision(maps)).contiguous().flatten(0, -2)
            if needs[1] or needs[2]:
                parts = (None if each is None else each[box] for each in (for_pairs, for_mask))
                _from_dots(taps.dots(layout.table(maps[whole]), grads), taps, mask[box], *parts)
            if needs[0]:
                spread = taps.spread(grads, mask[box], length=math.prod(layout.shape(maps[whole])))
                sums = spread if sums is None else sums.add_(spread)
        if sums is not None:
            for_maps = maps.new_empty(maps.shape) if for_maps is None else for_maps
            for_maps[whole].copy_(layout.without_border(sums, maps[whole]))
    return [for_maps, for_pairs, for_mask]


def _from_dots(dots: Tensor, taps: Taps, mask: Tensor, for_pairs: Tensor | None, for_mask: Tensor | None) -> None:
    """Write the gradients that follow from the corners' dot products."""
    (left, top), (right, bottom) = taps.weights
    upper, lower = (dots[:, 0] * left).addcmul_(dots[:, 1], right)
    if for_mask is not None:
        torch.addcmul(upper * top, lower, bottom, out=for_mask)
    if for_pairs is not None:
        slopes = dots[:, 1] - dots[:, 0]  # They are along x in each row, and then become those along x and along y.
        slopes[0].mul_(top).addcmul_(slopes[1], bottom)
        torch.sub(lower, upper, out=slopes[1])
        torch.mul(slopes.mul_(mask).movedim(0, -1), taps.scale, out=for_pairs)


def _boxes(layout: Layout, maps: Tensor, mask: Tensor) -> Iterator[tuple[Box, list[Box]]]:
    """Boxes of whole maps, each with the boxes of its slots. There is one of each, unless memory demands more."""
    batch, *pixels, groups, taps = mask.shape
    depth = maps.shape[-1]
    of_slot = taps * layout.cost + depth
    of_map = math.prod(pixels) * of_slot + 2 * math.prod(layout.shape(maps)[2:]) * depth
    for samples, some_groups in _cut(maps, (batch, groups), cost=of_map):
        count = (samples.stop - samples.start) * (some_groups.stop - some_groups.start)
        whole = samples, *[slice(None)] * len(pixels), some_groups
        yield whole, [(samples, *part, some_groups) for part in _cut(maps, pixels, cost=count * of_slot)]


def _cut(like: Tensor, sizes: Sequence[int], cost: int) -> Iterator[Box]:
    """An accelerator cuts only the first axis, since an Ascend would write any other box on its slow AI CPU."""
    units = [1] * len(sizes) if like.is_cpu else [1, *sizes[1:]]
    for spans in chunks(like, sizes, units, cost * math.prod(units), pieces=1):
        yield tuple(slice(span.start, span.stop) for span in spans)
