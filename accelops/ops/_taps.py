"""The taps of the portable sampler are a sparse matrix from a table's rows to slots. These are its three products.

A product gathers or scatters the rows of all four corners, for a piece of the slots at a time. On the CPU two of them
use `embedding_bag` instead, which sums weighted rows without storing them. An Ascend does not support that call.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import chunks

# The gathered rows are held in this many pieces, so that they need about as much memory as `grid_sample` does.
_FORWARD_PIECES = 3
_BACKWARD_PIECES = 2


def _has_bags(tensor: Tensor) -> bool:
    return tensor.is_cpu


class Taps(NamedTuple):
    """A table is `(rows, D)`, a mask is `(N, ..., G, P)`, and sums and their gradients are `(slots, D)`."""

    rows: Tensor  # They are (slots, 4 * P), by corner and then by tap.
    weights: Tensor  # They are (2, 2, N, ..., G, P): the neighbour before and the one after, along x and along y.
    scale: Tensor | float  # A position grows with its (x, y) pair at this rate.
    shifts: Sequence[int] | None = None  # Where a table has borders, each corner is this far from a tap's first.

    def sums(self, table: Tensor, mask: Tensor) -> Tensor:
        """Each slot's sum of its rows times their weights."""
        weights = self._by_slot(mask)
        if _has_bags(table):
            return F.embedding_bag(self.rows, table, mode="sum", per_sample_weights=weights)
        sums = table.new_empty(len(self.rows), table.shape[1])
        for slots, rows in self._gathered(table, _FORWARD_PIECES):
            torch.bmm(weights[slots, None], rows, out=sums[slots, None])
        return sums

    def dots(self, table: Tensor, grads: Tensor) -> Tensor:
        """Each corner's dot product with its slot's gradient, as `(2, 2, N, ..., G, P)` by row and by column."""
        dots = table.new_empty(self.rows.shape)
        for slots, rows in self._gathered(table, _BACKWARD_PIECES):
            torch.bmm(grads[slots, None], rows.mT, out=dots[slots, None])
        del rows
        return torch.stack(dots.chunk(4, 1)).view_as(self.weights)

    def spread(self, grads: Tensor, mask: Tensor, length: int) -> Tensor:
        """The gradient of a table of `length` rows."""
        if _has_bags(grads):
            return self._spread_in_bags(grads, mask, length)
        weights = self._by_slot(mask)
        table = grads.new_zeros(length, grads.shape[1])
        for slots in self._pieces(table, _BACKWARD_PIECES):
            terms = weights[slots, :, None] * grads[slots, None]
            table.index_add_(0, self.rows[slots].flatten(), terms.flatten(0, 1))
            del terms  # The next piece can then have its memory.
        return table

    def _spread_in_bags(self, grads: Tensor, mask: Tensor, length: int) -> Tensor:
        """Sorted by row, the corners are bags of the slots' gradients. With shifts, one corner's order serves all."""
        if self.shifts is None:
            shifts, keys, weights = [0], self.rows, self._by_slot(mask)
        else:
            shifts, keys, weights = list(self.shifts), self.rows[:, : mask.shape[-1]], self._by_corner(mask)
        rows, order = keys.flatten().sort(stable=True)
        counts = torch.bincount(rows, minlength=length)
        starts = counts.cumsum(0).sub_(counts)
        weights = weights.view(len(shifts), -1).index_select(1, order)
        slots = order.floor_divide_(keys.shape[1])
        bags = partial(F.embedding_bag, slots, grads, mode="sum")
        table = bags(offsets=starts, per_sample_weights=weights[0])
        for shift, part in zip(shifts[1:], weights[1:], strict=True):
            table[shift:].add_(bags(offsets=starts[: length - shift], per_sample_weights=part))
        return table

    def _by_corner(self, mask: Tensor) -> Tensor:
        """The corners' weights, as `(4, slots, P)`."""
        xs, ys = self.weights.unbind(1)
        return torch.mul((ys * mask).unsqueeze(1), xs, out=torch.empty_like(self.weights)).view(4, len(self.rows), -1)

    def _by_slot(self, mask: Tensor) -> Tensor:
        """The same, in the order of `rows`."""
        return torch.cat(self._by_corner(mask).unbind(), 1)

    def _gathered(self, table: Tensor, pieces: int) -> Iterator[tuple[slice, Tensor]]:
        """Each piece's slots and rows. They share a buffer, since fresh pages cost a CPU more than the gather does."""
        parts = list(self._pieces(table, pieces))
        buffer = table.new_empty(self.rows[parts[0]].numel(), table.shape[1])
        for slots in parts:
            index = self.rows[slots].flatten()
            rows = torch.index_select(table, 0, index, out=buffer[: len(index)])
            yield slots, rows.view(-1, self.rows.shape[1], table.shape[1])

    def _pieces(self, table: Tensor, pieces: int) -> Iterator[slice]:
        slots, corners = self.rows.shape
        for (span,) in chunks(table, [slots], [1], cost=corners * table.shape[1], pieces=pieces):
            yield slice(span.start, span.stop)
