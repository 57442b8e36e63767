"""Bilinear sampling as a gather of rows and a batched matmul. `grid_sample` would move whole pixels to other cells.

A slot is one group of channels at one output pixel. Each group's map is a table of pixels inside a border of zeros, so
a corner needs no test of its own, and a tap that does not count has a cell in the border.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._chunks import precision

_BORDER = 0, 0, 1, 2, 1, 2  # as F.pad takes it: a whole cell fits after the last row and column
_FAR = 2.0**24  # outside any map


class Table:
    """Of a map (N, H, W, G, D)."""

    def __init__(self, map: Tensor) -> None:
        self.map = map
        _, self.height, self.width, _, self.depth = map.shape
        self.pitch, self.area = self.width + 3, (self.height + 3) * (self.width + 3)
        self.corners = 0, 1, self.pitch, self.pitch + 1

    def rows(self) -> Tensor:
        return F.pad(self.map.movedim(3, 1).to(precision(self.map)), _BORDER).reshape(-1, self.depth)

    def zeros(self) -> Tensor:
        return self.map.new_zeros(len(self.map) * self.map.shape[3] * self.area, self.depth, dtype=precision(self.map))

    def without_border(self, rows: Tensor) -> Tensor:
        return rows.view(len(self.map), -1, self.height + 3, self.pitch, self.depth)[:, :, 1:-2, 1:-2].movedim(1, 3)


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


def place(table: Table, maps: Tensor, anchors: tuple[Tensor, Tensor], distances: tuple[Tensor, Tensor]) -> Taps:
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
    y, x = (torch.where(count, first, side).long() for first, side in zip(firsts, table.map.shape[1:3], strict=True))
    cells = y * table.pitch + x + (maps * table.area + (table.pitch + 1))
    return Taps(torch.stack([cells + corner for corner in table.corners], -1).flatten(), count, weights[0], weights[1])
