"""The portable bilinear sampler. It gathers rows of a table, since `grid_sample` misplaces whole pixels.

A map is one group of channels of one sample, and a slot is one output pixel or query of a map. A table has the pixels
of some maps as its rows, with rows of zeros for the corners that lie outside them. So a tap that does not count needs
no mask: it reads zeros, and its gradient goes to rows that are dropped.

What a tap has twice, such as its x and y, lies along a first axis, so that the calls run over long rows of taps.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import Tensors, chunks

from . import _taps
from ._boxes import precision
from ._taps import Taps

Box = tuple[slice, ...]

_COLUMN_PIECES = 3  # The CPU holds a box's columns in this many pieces, to need less memory than `grid_sample`.
FAR = 2.0**24  # This distance is outside any map.


class Layout(ABC):
    """How an operator lays its maps out in a table, and where its taps are in that."""

    border: tuple[int, int]  # This many zeros go before and after each axis of a map's pixels.
    cost: int  # A tap needs the memory of this many sums, apart from the rows that it gathers.
    as_columns = False  # Each tap is then a slot of its own, and a box of slots has all groups.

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
        numbers = torch.arange(length, dtype=_taps.index_dtype(length), device=maps.device)
        return self.place(pairs[box].movedim(-1, 0), box[1:-1], numbers.view(shape))


class Bordered(Layout):
    """Each map has a border one cell wide. A cell's corners are then at fixed shifts, and none needs a test."""

    border = 2, 2
    cost = 24  # A tap has four each of rows, weights and dot products, and the CPU sorts one of its rows.

    def located(self, distances: Tensor, edges: Tensor, numbers: Tensor, scale: float, open_border: bool) -> Taps:
        """The taps at dense (x, y) `distances` from their anchors, which this overwrites. `edges` are those to -1.

        With transposed `numbers`, the pairs are (y, x).
        """
        distances.nan_to_num_(FAR)
        (cells, _), weights = neighbours(distances)
        cells.sub_(edges)  # They are now counted from -1.
        if open_border:  # A tap at exactly -1 does not count, so it moves one cell further out.
            cells.sub_(distances.le_(edges))
        batch, groups, height, width = numbers.shape
        cells[0].clamp_(-1, width - 3)
        cells[1].clamp_(-1, height - 3)
        x, y = cells.to(numbers.dtype)
        down, right = numbers.stride()[2:]
        # The pitch is read from the numbers, since an Ascend computes `add` with an `alpha` in float32.
        firsts = x.addcmul_(y, numbers[0, 0, 1, 0]) if right == 1 else y.addcmul_(x, numbers[0, 0, 0, 1])
        per_slot = 1 if self.as_columns else firsts.shape[-1]
        first_corners = numbers[:, :, 1:3, 1:3].reshape(batch, 1, groups, 1, 4, 1)
        rows = first_corners + firsts.view(batch, -1, groups, firsts.shape[-1] // per_slot, 1, per_slot)
        return Taps(rows.view(-1, 4 * per_slot), weights, scale, shifts=(0, right, down, down + right))


def counted(like: Tensor, first: int, step: int, count: int) -> Tensor:
    """The numbers are made on the device, since a copy from the host would wait."""
    step = step if count > 1 else 1  # A step that is never taken may be of any size.
    end = first + (count - 1) * step + (1 if step > 0 else -1)
    return torch.arange(first, end, step, out=like.new_empty(count, dtype=precision(like)))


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
    for box, sums in sampled(layout, maps, pairs, mask):
        out[box].copy_(sums.view_as(out[box]))
        del sums  # The next box can then have its memory.


def sampled(layout: Layout, maps: Tensor, pairs: Tensor, mask: Tensor) -> Iterator[tuple[Box, Tensor]]:
    """Boxes of slots, each with its sums `(slots, D)`."""
    for whole, boxes in _boxes(layout, maps, mask):
        for box in boxes:
            taps = layout.taps(maps[whole], pairs, box)
            rows, weights = taps.rows, _taps.by_slot(taps.weighted(mask[box]))
            del taps
            table = layout.table(maps[whole])
            for piece, slots in _pieces(layout, table, box, len(rows)):
                yield piece, _taps.sums(rows[slots], weights[slots], table)
            del rows, weights, table


def _pieces(layout: Layout, table: Tensor, box: Box, slots: int) -> Iterator[tuple[Box, slice]]:
    """Boxes of some samples, or of some rows of the only one, each with its part of the slots."""
    if not (layout.as_columns and table.is_cpu):
        yield box, slice(None)
        return
    axis = 0 if box[0].stop - box[0].start > 1 else 1
    first, count = box[axis].start, box[axis].stop - box[axis].start
    each = slots // count
    for (span,) in chunks(table, [count], [1], cost=each * table.shape[1], pieces=_COLUMN_PIECES):
        piece = *box[:axis], slice(first + span.start, first + span.stop), *box[axis + 1 :]
        yield piece, slice(span.start * each, span.stop * each)


def gradients(
    layout: Layout,
    grad: Tensor | Callable[[Box, Callable[[], Tensor]], Tensor],
    maps: Tensor,
    pairs: Tensor,
    mask: Tensor,
    needs: Sequence[bool],
    out: Tensors = (),
) -> Tensors:
    """Those of the maps, the pairs and the mask, where they are needed. They go to `out`, if that is given.

    If the sums' gradient is too large to hold, `grad(box, sums)` gives it for each box. It may call `sums()`.
    """
    if out:
        for_maps, for_pairs, for_mask = out
    else:
        for_maps = None
        for_pairs = pairs.new_empty(pairs.shape) if needs[1] else None
        for_mask = mask.new_empty(mask.shape) if needs[2] else None
    for whole, boxes in _boxes(layout, maps, mask):
        total = None
        for box in boxes:
            taps = layout.taps(maps[whole], pairs, box)
            table, weights = layout.table(maps[whole]), taps.weighted(mask[box])
            if isinstance(grad, Tensor):
                grads = grad[box].to(precision(maps)).contiguous().flatten(0, -2)
            else:
                grads = grad(box, partial(_taps.sums, taps.rows, _taps.by_slot(weights), table)).flatten(0, -2)
            dots = _taps.dots(taps.rows, table, grads) if needs[1] or needs[2] else None
            del table
            if dots is not None:
                for_these_pairs = None if for_pairs is None else for_pairs[box]
                for_this_mask = None if for_mask is None else for_mask[box]
                from_dots(dots, taps, mask[box], for_these_pairs, for_this_mask)
            rows, shifts = taps.rows, taps.shifts
            del taps, dots
            if needs[0]:
                spread = _taps.spread_corners(rows, weights, grads, math.prod(layout.shape(maps[whole])), shifts)
                total = spread if total is None else total.add_(spread)
            del rows, weights, grads  # The next box can then have their memory.
        if total is not None:
            if for_maps is None:  # It is allocated last, since a table and its gradient are each as large.
                for_maps = maps.new_empty(maps.shape)
            for_maps[whole].copy_(layout.without_border(total, maps[whole]))
    return [for_maps, for_pairs, for_mask]


def from_dots(dots: Tensor, taps: Taps, mask: Tensor, for_pairs: Tensor | None, for_mask: Tensor | None) -> None:
    """Write the gradients that follow from the corners' dot products, which are in the order of `taps.rows`."""
    dots = (dots.T if dots.shape[1] == 4 else torch.stack(dots.chunk(4, 1))).view_as(taps.weights)
    (left, top), (right, bottom) = taps.weights
    upper, lower = torch.mul(dots[:, 0], left, out=dots.new_empty(dots.shape[1:])).addcmul_(dots[:, 1], right)
    if for_mask is not None:
        _write(for_mask, torch.addcmul, upper * top, lower, bottom)
    if for_pairs is not None:
        # They are along x in each row, and then become those along x and along y.
        slopes = torch.sub(dots[:, 1], dots[:, 0], out=dots.new_empty(dots.shape[1:]))
        slopes[0].mul_(top).addcmul_(slopes[1], bottom)
        torch.sub(lower, upper, out=slopes[1])
        pairs = slopes.movedim(0, -1)
        if isinstance(taps.scale, Tensor) or taps.scale != 1:
            pairs.mul_(taps.scale)
        _write(for_pairs, torch.mul, pairs, mask.unsqueeze(-1))


def _write(out: Tensor, function: Callable[..., Tensor], *operands: Tensor) -> None:
    """The axes are in the order in which `out` is stored. In any other, an Ascend writes a box on its slow AI CPU."""
    order = sorted(range(out.dim()), key=out.stride, reverse=True)
    out, *ordered = (each.permute(order).squeeze() for each in torch.broadcast_tensors(out, *operands))
    function(*ordered, out=out)


def _boxes(layout: Layout, maps: Tensor, mask: Tensor) -> Iterator[tuple[Box, list[Box]]]:
    """Boxes of whole maps, each with the boxes of its slots. There is one of each, unless memory demands more."""
    batch, *pixels, groups, taps = mask.shape
    depth = maps.shape[-1]
    of_slot = taps * max(layout.cost, 2 * depth) if layout.as_columns else taps * layout.cost + depth
    of_map = math.prod(pixels) * of_slot + 2 * math.prod(layout.shape(maps)[2:]) * depth
    for samples, some_groups in _cut(maps, (batch, groups), cost=of_map, only_first=layout.as_columns):
        count = (samples.stop - samples.start) * (some_groups.stop - some_groups.start)
        whole = samples, *[slice(None)] * len(pixels), some_groups
        yield whole, [(samples, *part, some_groups) for part in _cut(maps, pixels, cost=count * of_slot)]


def _cut(like: Tensor, sizes: Sequence[int], cost: int, only_first: bool = False) -> Iterator[Box]:
    """An accelerator cuts only the first axis, since an Ascend would write any other box on its slow AI CPU."""
    units = [1] * len(sizes) if like.is_cpu and not only_first else [1, *sizes[1:]]
    for spans in chunks(like, sizes, units, cost * math.prod(units), pieces=1):
        yield tuple(slice(span.start, span.stop) for span in spans)
