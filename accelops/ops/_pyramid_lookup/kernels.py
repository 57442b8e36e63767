"""The portable lookup. A window's samples share their weights, so it blends the dot products at its whole pixels.

A sample's table has a row of zeros, which stands for whatever is outside a level, and then the pixels of all levels.
The CPU computes only the windows' products with that table. An accelerator's matrix units are faster at all of them,
so it multiplies a piece of the queries by the whole table, and gathers the windows from that.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import Tensors, chunks

from .. import _sampler, _taps
from . import Options, level_sizes, op

_PIECES = 3  # More pieces of an accelerator's products would take too many calls.
_PRODUCT_COST = 10  # A product has its row and its blends, and the CPU sorts the rows.
_X, _Y = 2, 3  # These are the axes of windows `(N, L, x, y, H, W)`, which is the output's order.


class _Windows(NamedTuple):
    rows: Tensor  # They are (N, H*W, L*y*x).
    weights: Tensor  # They are (2, 2, N, L, 1, 1, H, W): the pixel before and the one after, along x and along y.
    reductions: Tensor  # A level's pixel is this many of the first level's wide.

    def in_output_order(self, products: Tensor) -> Tensor:
        """A view of what is in the order of `rows`."""
        batch, levels, _, _, height, width = self.weights.shape[2:]
        side = round((self.rows.shape[2] // levels) ** 0.5)
        return products.view(batch, height, width, levels, side, side).permute(0, 3, 5, 4, 1, 2)


def _table(fine: Tensor, coarse: Tensor | None) -> Tensor:
    zeros = fine.new_zeros(len(fine), 1, fine.shape[3])
    return torch.cat([zeros, fine.flatten(1, 2), *([] if coarse is None else [coarse])], 1)


def _counts(fine: Tensor, options: Options, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A window's shifts along an axis, and each level's width, height, first row and reduction.

    All are picked from one count on the device, since a copy from the host would wait.
    """
    num_levels, radius, _ = options
    heights, widths = zip(*level_sizes(fine.shape[1], fine.shape[2], num_levels), strict=True)
    firsts = accumulate(map(int.__mul__, heights[:-1], widths[:-1]), initial=1)
    numbers = [*widths, *heights, *firsts, *(2**level for level in range(num_levels))]
    count = torch.arange(-radius, max(*numbers, radius + 1) + 1, dtype=dtype, device=fine.device)
    return count[: 2 * radius + 2], torch.stack([count[radius + number] for number in numbers]).view(4, num_levels, 1)


def _placed(coords: Tensor, fine: Tensor, length: int, options: Options) -> _Windows:
    """In tables of this length. The CPU numbers the rows of all samples' tables together."""
    batch, _, height, width = coords.shape
    shifts, levels = _counts(fine, options, _taps.index_dtype(batch * length))
    sizes, firsts, reductions = levels[:2].view(2, 1, 1, -1, 1), levels[2], levels[3].unsqueeze(2)
    centres = fine.new_empty(2, batch, options.num_levels, height, width)
    torch.div(coords.transpose(0, 1).unsqueeze(2), reductions, out=centres)
    cells = centres.nan_to_num_(2 * _sampler.FAR).floor()

    side = len(shifts)
    wholes = fine.new_empty(2, batch, height * width, options.num_levels, side)
    torch.add(cells.flatten(3).mT.unsqueeze(4), shifts, out=wholes)
    weights = centres.new_empty(2, *centres.shape)
    torch.sub(wholes[..., options.radius + 1].mT.view_as(centres), centres, out=weights[0])
    torch.sub(centres, cells, out=weights[1])

    # Whatever is before a level moves beyond its other end, where one test finds it.
    outside = torch.threshold_(wholes, -1, _sampler.FAR) >= sizes
    indices = wholes.to(levels.dtype)
    xs, ys = indices
    if _taps.has_bags(fine) and batch > 1:
        firsts = firsts + length * torch.arange(batch, dtype=levels.dtype, device=fine.device).view(batch, 1, 1, 1)
    torch.addcmul(firsts, ys, sizes[0], out=ys)
    indices.masked_fill_(outside, torch.iinfo(levels.dtype).min // 2)
    rows = xs.new_empty(*xs.shape, side, dtype=xs.dtype if _taps.has_bags(fine) else torch.int64)
    torch.add(ys.unsqueeze(4), xs.unsqueeze(3), out=rows)
    return _Windows(rows.clamp_(min=0).flatten(2), weights[:, :, :, :, None, None], reductions)


def _blended(windows: Tensor, axis: int, first: Tensor, second: Tensor, out: Tensor | None = None) -> Tensor:
    """Each element along the axis times `first`, plus the next one times `second`."""
    count = windows.shape[axis] - 1
    firsts = windows.narrow(axis, 0, count) * first
    return torch.addcmul(firsts, windows.narrow(axis, 1, count), second, out=firsts if out is None else out)


def _boxes(queries: Tensor, options: Options) -> Iterator[_sampler.Box]:
    """Some samples, and some rows of their queries. There is one box, unless memory demands more."""
    batch, height, width, _ = queries.shape
    cost = width * options.num_levels * (2 * options.radius + 2) ** 2 * _PRODUCT_COST
    for spans in chunks(queries, (batch, height), (1, 1), cost, pieces=1):
        yield tuple(slice(span.start, span.stop) for span in spans)


def _volumes(queries: Tensor, table: Tensor) -> Iterator[tuple[_sampler.Box, Tensor]]:
    """Pieces of the queries `(N, Q, C)`, each with room for its products with the table. They share a buffer."""
    buffer = None
    for samples, some in chunks(queries, queries.shape[:2], (1, 1), cost=table.shape[1], pieces=_PIECES):
        size = len(samples) * len(some) * table.shape[1]
        buffer = queries.new_empty(size) if buffer is None else buffer
        piece = slice(samples.start, samples.stop), slice(some.start, some.stop)
        yield piece, buffer[:size].view(len(samples), len(some), -1)


def _products(queries: Tensor, table: Tensor, rows: Tensor) -> Tensor:
    if _taps.has_bags(table):
        return _taps.dots(rows.flatten(0, 1), table.flatten(0, 1), queries.flatten(0, 1))
    products = table.new_empty(rows.shape)
    for piece, volume in _volumes(queries, table):
        torch.bmm(queries[piece], table[piece[0]].mT, out=volume)
        torch.gather(volume, 2, rows[piece], out=products[piece])
    return products


def _fill_from_products(
    grads: Tensor, queries: Tensor, table: Tensor, rows: Tensor, for_queries: Tensor | None, for_table: Tensor | None
) -> None:
    """Given the gradients of `_products`, write those of its queries, and add to those of its table."""
    if _taps.has_bags(table):
        matrix = rows.flatten(0, 1), grads.flatten(0, 1)
        if for_queries is not None:
            for_queries.copy_(_taps.sums(*matrix, table.flatten(0, 1)).view_as(for_queries))
        if for_table is not None:
            for_table += _taps.spread(*matrix, queries.flatten(0, 1), len(table) * table.shape[1]).view_as(table)
        return
    for piece, volume in _volumes(queries, table):
        volume.zero_().scatter_(2, rows[piece], grads[piece])  # A query repeats no row but the one of zeros.
        if for_queries is not None:
            torch.bmm(volume, table[piece[0]], out=for_queries[piece])
        if for_table is not None:
            for_table[piece[0]].baddbmm_(volume.mT, queries[piece])


@op.kernel("portable")
def forward(
    queries: Tensor, fine: Tensor, coarse: Tensor | None, coords: Tensor, options: Options, out: Tensor
) -> None:
    table, side = _table(fine, coarse), 2 * options.radius + 1
    for samples, some in _boxes(queries, options):
        windows = _placed(coords[samples, :, some], fine, table.shape[1], options)
        products = _products(queries[samples, some].flatten(1, 2), table[samples], windows.rows)
        products = windows.in_output_order(products)
        products = torch.mul(products, options.scale, out=products.new_empty(products.shape))
        xs, ys = windows.weights.unbind(1)
        target = out[samples, :, some].unflatten(1, (-1, side, side))
        _blended(_blended(products, _X, *xs), _Y, ys[0], ys[1], out=target)


@op.kernel("portable", backward=True)
def backward(
    grad: Tensor,
    queries: Tensor,
    fine: Tensor,
    coarse: Tensor | None,
    coords: Tensor,
    options: Options,
    out: Tensors,
) -> None:
    table, side = _table(fine, coarse), 2 * options.radius + 1
    for_queries, for_fine, for_coarse, for_coords = out
    for_table = None if for_fine is None and for_coarse is None else torch.zeros_like(table)
    for samples, some in _boxes(queries, options):
        windows = _placed(coords[samples, :, some], fine, table.shape[1], options)
        factors = queries[samples, some].flatten(1, 2), table[samples], windows.rows
        (left, top), (right, bottom) = windows.weights
        padded = F.pad(grad[samples, :, some].unflatten(1, (-1, side, side)), (0, 0, 0, 0, 1, 1, 1, 1))
        by_row = _blended(padded.mul_(options.scale), _Y, bottom, top)
        if for_queries is not None or for_table is not None:
            grads = table.new_empty(windows.rows.shape)
            _blended(by_row, _X, right, left, out=windows.in_output_order(grads))
            _fill_from_products(
                grads,
                *factors,
                for_queries=None if for_queries is None else for_queries[samples, some].flatten(1, 2),
                for_table=None if for_table is None else for_table[samples],
            )
        if for_coords is not None:
            products = windows.in_output_order(_products(*factors))
            slopes = products.new_empty(2, *products.shape)
            torch.sub(by_row[:, :, :-1], by_row[:, :, 1:], out=slopes[0])
            _blended(padded[:, :, :, :-1] - padded[:, :, :, 1:], _X, right, left, out=slopes[1])
            by_level = slopes.mul_(products).sum((1 + _X, 1 + _Y)).div_(windows.reductions)
            torch.sum(by_level.transpose(0, 1), 2, out=for_coords[samples, :, some])
    if for_table is not None:
        parts = for_table[:, 1:].tensor_split([fine.shape[1] * fine.shape[2]], 1)
        for target, part in zip((for_fine, for_coarse), parts, strict=True):
            if target is not None:
                target.copy_(part.view_as(target))
