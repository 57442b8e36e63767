"""The portable bilinear sampler: a gather of rows and a batched matmul. `grid_sample` misplaces whole pixels.

A slot is one group of channels at one output pixel or query. Each group's map is a table of pixels, with rows of zeros
for the corners that lie outside it.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._boxes import precision, read, write

Box = tuple[range, ...]
_FAR = 2.0**24  # outside any map


class Table:
    """Of a map (N, ..., G, D). `border` is the zeros around each group's pixels, as F.pad takes them."""

    height: Tensor | int
    width: Tensor | int

    def __init__(self, map: Tensor, border: tuple[int, ...]) -> None:
        self.map, self.depth, self.border = map, map.shape[-1], border
        self.margins = list(zip(border[-2::-2], border[::-2], strict=True))
        self.sides = [side + sum(pair) for side, pair in zip(map.shape[1:-2], self.margins, strict=True)]
        self.area = torch.Size(self.sides).numel()

    def cost(self, taps: int) -> int:
        """Of a slot's temporaries, in sums."""
        return taps * (4 * self.depth + 48) + 2 * self.depth

    def rows(self) -> Tensor:
        return F.pad(self.map.movedim(-2, 1).to(precision(self.map)), (0, 0, *self.border)).reshape(-1, self.depth)

    def zeros(self) -> Tensor:
        return self.map.new_zeros(len(self.map) * self.map.shape[-2] * self.area, self.depth, dtype=precision(self.map))

    def without_border(self, rows: Tensor) -> Tensor:
        rows = rows.view(len(self.map), -1, *self.sides, self.depth)
        for axis, (before, _) in enumerate(self.margins, 1):
            rows = rows.narrow(axis + 1, before, self.map.shape[axis])
        return rows.movedim(1, -2)

    def corners(self, maps: Tensor, y: Tensor, x: Tensor, counts: Tensor) -> list[Tensor]:
        """The rows of the cells that start at these pixels."""
        raise NotImplementedError


class Bordered(Table):
    """A corner needs no test of its own, and a tap that does not count has a whole cell in the border."""

    def __init__(self, map: Tensor) -> None:
        super().__init__(map, (1, 2, 1, 2))
        self.height, self.width = map.shape[1:3]

    def corners(self, maps: Tensor, y: Tensor, x: Tensor, counts: Tensor) -> list[Tensor]:
        y, x, pitch = (
            torch.where(counts, y, self.height).long(),
            torch.where(counts, x, self.width).long(),
            self.sides[1],
        )
        cells = y * pitch + x + (maps * self.area + (pitch + 1))
        return [cells + corner for corner in (0, 1, pitch, pitch + 1)]


class Pyramid(Table):
    """Levels one after another, with a size and a start for each tap. The host may not know those, so no level has a
    border, and one row of zeros follows them all."""

    height: Tensor
    width: Tensor

    def __init__(self, map: Tensor, height: Tensor, width: Tensor, start: Tensor) -> None:
        super().__init__(map, (0, 1))
        self.height, self.width, self.start = height, width, start

    def cost(self, taps: int) -> int:
        return super().cost(taps) + 16 * taps

    def corners(self, maps: Tensor, y: Tensor, x: Tensor, counts: Tensor) -> list[Tensor]:
        y, x = torch.where(counts & (self.width > 0), y, -2).long(), torch.where(counts, x, 0).long()
        cells, zeros = y * self.width + x + (maps * self.area + self.start), (maps + 1) * self.area - 1
        rows, columns = (y >= 0, (y >= -1) & (y + 1 < self.height)), (x >= 0, x + 1 < self.width)
        return [torch.where(rows[j] & columns[i], cells + (j * self.width + i), zeros) for j in (0, 1) for i in (0, 1)]


class Taps(NamedTuple):
    """Each is (slots, P), and then by corner or by neighbour."""

    rows: Tensor
    counts: Tensor
    ys: tuple[Tensor, Tensor]  # the neighbours' weights
    xs: tuple[Tensor, Tensor]

    def weights(self, mask: Tensor) -> Tensor:
        """(slots, 1, 4 * P)"""
        mask = torch.where(self.counts, mask, 0)
        rows = [weight * mask for weight in self.ys]
        return torch.stack([row * weight for row in rows for weight in self.xs], -1).view(-1, 1, 4 * mask.shape[-1])

    def pixels(self, table: Tensor) -> Tensor:
        """(slots, 4 * P, D)"""
        return table.index_select(0, self.rows).view(-1, 4 * self.counts.shape[-1], table.shape[1])

    def gradients(self, dots: Tensor, mask: Tensor) -> list[Tensor]:
        """By y, by x and by the mask, from each corner's dot product with the output's gradient."""
        a, b, c, d = dots.view(*self.counts.shape, 4).unbind(-1)
        (top, bottom), (left, right) = self.ys, self.xs
        upper, lower = a * left + b * right, c * left + d * right
        results = (lower - upper) * mask, ((b - a) * top + (d - c) * bottom) * mask, upper * top + lower * bottom
        return [torch.where(self.counts, each, 0) for each in results]


Chunks = Iterable[tuple[Box, Taps]]


def place(
    table: Table, maps: Tensor, anchors: tuple[Tensor | int, Tensor | int], distances: tuple[Tensor, Tensor]
) -> Taps:
    """Taps at `anchors + distances`, as (y, x), in the maps with these numbers. All of them broadcast."""
    firsts, counts, weights = [], [], []
    for anchor, distance, side in zip(anchors, distances, (table.height, table.width), strict=True):
        distance = torch.where(distance.abs() < _FAR, distance, 2 * _FAR)
        cell = distance.floor()
        # Whole numbers this small are exact, and larger ones round to others outside the map.
        firsts.append(first := cell + anchor)
        counts.append((first < side) & (distance > -1 - anchor))
        weights.append(((cell + 1) - distance, distance - cell))
    count = counts[0] & counts[1]
    return Taps(
        torch.stack(table.corners(maps, firsts[0], firsts[1], count), -1).flatten(), count, weights[0], weights[1]
    )


def sample(table: Table, chunks: Chunks, mask: Tensor, output: Tensor) -> None:
    rows = table.rows()
    for box, taps in chunks:
        write(output, box, torch.bmm(taps.weights(read(mask, box)), taps.pixels(rows)).view(*map(len, box), -1))


def gradients(
    table: Table, chunks: Chunks, grad: Tensor, mask: Tensor, scale: Tensor | float, *results: Tensor | None
) -> None:
    """Of the map, the (x, y) pairs and the mask. A position grows with its pair at the rate `scale`."""
    for_map, for_pairs, for_mask = results
    rows = None if for_pairs is None and for_mask is None else table.rows()
    sums = None if for_map is None else table.zeros()
    for box, taps in chunks:
        grads, masks = read(grad, box).reshape(-1, 1, table.depth), read(mask, box)
        if sums is not None:
            sums.index_add_(0, taps.rows, (taps.weights(masks).mT * grads).view(-1, table.depth))
        if rows is not None:
            by_y, by_x, by_mask = taps.gradients(torch.bmm(grads, taps.pixels(rows).mT), masks)
            if for_pairs is not None:
                write(for_pairs, box, torch.stack([by_x, by_y], -1) * scale)
            if for_mask is not None:
                write(for_mask, box, by_mask)
    if for_map is not None and sums is not None:
        for_map.copy_(table.without_border(sums))
