"""The taps of the portable sampler are a sparse matrix from a table's rows to slots. These are its three products.

The matrix is `rows` and `weights`, each `(slots, K)`. A table is `(rows, D)`, and sums and their gradients are
`(slots, D)`.

A product gathers or scatters the rows of all corners, for a piece of the slots at a time. The CPU has `embedding_bag`
and `sampled_addmm` instead, which store no rows. An Ascend supports neither.
"""

import warnings
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import chunks

# The gathered rows are held in this many pieces, so that they need about as much memory as `grid_sample` does.
_FORWARD_PIECES = 3
_BACKWARD_PIECES = 2
_CORNER_PIECES = 2
_CORNERS = 4  # A slot with only one tap has too few rows for the matrix units.
_INT32_ROWS = 2**30  # A shorter table has 32-bit indices. The spare bit is for marking corners as outside.


def has_bags(tensor: Tensor) -> bool:
    return tensor.is_cpu


def index_dtype(rows: int) -> torch.dtype:
    return torch.int32 if rows < _INT32_ROWS else torch.int64


class Taps(NamedTuple):
    """A mask is `(N, ..., G, P)`."""

    rows: Tensor  # They are (slots, 4 * P), by corner and then by tap.
    weights: Tensor  # They are (2, 2, N, ..., G, P): the neighbour before and the one after, along x and along y.
    scale: Tensor | float  # A position grows with its (x, y) pair at this rate.
    shifts: Sequence[int] | None = None  # Where a table has borders, each corner is this far from a tap's first.

    def weighted(self, mask: Tensor) -> Tensor:
        """The corners' weights, as `(4, slots, P)`. If a slot has one tap, they are stored in the order of `rows`."""
        xs, ys = self.weights.unbind(1)
        weights = torch.mul((ys * mask).unsqueeze(1), xs, out=torch.empty_like(self.weights))
        weights = weights.view(4, len(self.rows), -1)
        return weights if weights.shape[2] > 1 else torch.cat(weights.unbind(), 1).T.unsqueeze(2)


def by_slot(weights: Tensor) -> Tensor:
    """The `weighted` corners, in the order of `rows`."""
    return torch.cat(weights.unbind(), 1) if weights.shape[2] > 1 else weights.squeeze(2).T


def sums(rows: Tensor, weights: Tensor, table: Tensor) -> Tensor:
    """Each slot's sum of its rows times their weights."""
    if has_bags(table):
        return F.embedding_bag(rows, table, mode="sum", per_sample_weights=weights)
    result = table.new_empty(len(rows), table.shape[1])
    for slots, gathered in _gathered(rows, table, _CORNER_PIECES if rows.shape[1] == _CORNERS else _FORWARD_PIECES):
        if rows.shape[1] == _CORNERS:
            torch.sum(gathered.mul_(weights[slots, :, None]), 1, out=result[slots])
        else:
            torch.bmm(weights[slots, None], gathered, out=result[slots, None])
    return result


def dots(rows: Tensor, table: Tensor, grads: Tensor) -> Tensor:
    """The dot product of each of these rows with its slot's gradient."""
    if has_bags(table) and rows.shape[1] <= len(table):  # torch cuts off a sparse matrix that is more than full.
        return _sampled_products(rows, table, grads)
    result = table.new_empty(rows.shape)
    for slots, gathered in _gathered(rows, table, _BACKWARD_PIECES):
        if rows.shape[1] == _CORNERS:
            torch.sum(gathered.mul_(grads[slots, None]), 2, out=result[slots])
        else:
            torch.bmm(grads[slots, None], gathered.mT, out=result[slots, None])
    return result


def spread(rows: Tensor, weights: Tensor, grads: Tensor, length: int, pieces: int = _BACKWARD_PIECES) -> Tensor:
    """The gradient of a table of `length` rows."""
    if has_bags(grads):
        return _spread_in_bags(rows, weights.view(1, -1), grads, length, shifts=[0])
    table = grads.new_zeros(length, grads.shape[1])
    for slots in _pieces(rows, table, pieces):
        terms = weights[slots, :, None] * grads[slots, None]
        table.index_add_(0, rows[slots].flatten(), terms.flatten(0, 1))
        del terms  # The next piece can then have its memory.
    return table


def spread_corners(rows: Tensor, weights: Tensor, grads: Tensor, length: int, shifts: Sequence[int] | None) -> Tensor:
    """The same, by `weighted` corners. With the taps' shifts, the CPU sorts only each tap's first one."""
    if shifts is None or not has_bags(grads):
        return spread(rows, by_slot(weights), grads, length)
    return _spread_in_bags(rows[:, : weights.shape[2]], weights.flatten(1), grads, length, shifts)


def _spread_in_bags(keys: Tensor, weights: Tensor, grads: Tensor, length: int, shifts: Sequence[int]) -> Tensor:
    """Sorted by row, the corners are bags of the slots' gradients. Each shift of the keys has weights of its own."""
    rows, order = keys.flatten().sort(stable=True)
    counts = torch.bincount(rows, minlength=length)
    starts = counts.cumsum(0).sub_(counts)
    if weights.is_contiguous():
        weights = weights.index_select(1, order)
    else:  # A tap's weights lie together, so one read finds them all.
        weights = torch.stack(weights.T.index_select(0, order).unbind(1))
    slots = order.floor_divide_(keys.shape[1]) if keys.shape[1] > 1 else order
    bags = partial(F.embedding_bag, slots, grads, mode="sum")
    table = bags(offsets=starts, per_sample_weights=weights[0])
    for shift, part in zip(shifts[1:], weights[1:], strict=True):
        table[shift:].add_(bags(offsets=starts[: length - shift], per_sample_weights=part))
    return table


def _sampled_products(rows: Tensor, table: Tensor, grads: Tensor) -> Tensor:
    """The CPU's kernel takes a slot's rows in any order, and with repeats."""
    _silence_sparse_tensors()
    columns = rows.flatten().to(torch.promote_types(rows.dtype, index_dtype(rows.numel())))
    starts = torch.arange(0, rows.numel() + 1, rows.shape[1], out=columns.new_empty(len(rows) + 1))
    zeros, size = table.new_zeros(rows.numel()), (len(rows), len(table))
    products = torch.sparse_csr_tensor(starts, columns, zeros, size, device=table.device, check_invariants=False)
    torch.sparse.sampled_addmm(products, grads, table.T, out=products)
    return products.values().view(rows.shape)


@cache
def _silence_sparse_tensors() -> None:
    """torch warns at a process's first one that they are in beta, which is no concern of our users."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.empty(0, 0, layout=torch.sparse_csr, device="cpu")


def _gathered(rows: Tensor, table: Tensor, pieces: int) -> Iterator[tuple[slice, Tensor]]:
    """Each piece's slots and rows. They share a buffer."""
    parts = list(_pieces(rows, table, pieces))
    buffer = table.new_empty(rows[parts[0]].numel(), table.shape[1])
    for slots in parts:
        index = rows[slots].flatten()
        gathered = torch.index_select(table, 0, index, out=buffer[: len(index)])
        yield slots, gathered.view(-1, rows.shape[1], table.shape[1])


def _pieces(rows: Tensor, table: Tensor, pieces: int) -> Iterator[slice]:
    slots, corners = rows.shape
    for (span,) in chunks(table, [slots], [1], cost=corners * table.shape[1], pieces=pieces):
        yield slice(span.start, span.stop)
