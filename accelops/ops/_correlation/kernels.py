"""Correlation as batched matmul.

Pixels a step apart form a lattice, which is cut into tiles. A tile's pixels times all that its displacements reach is
one matrix product, and the cost volume is a band of it. A kernel of more than one pixel then
sums that volume with two matrices of ones.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import Tensors, ceil_div, chunks, even_size

from .._boxes import overlap, read, restrided, summed_in
from . import Options, op

_TILE = 8  # a side: larger tiles waste more products, and smaller ones copy each pixel into more windows
_MOST_DISPLACEMENTS = 65  # along an axis at once, which bounds the size of one tile's product


class _Axis(NamedTuple):
    size: int
    step: int
    tile: int
    displacements: range
    centre: int
    window: tuple[int, int, int, int] | None  # kernel, stride, padding and dilation, unless it changes nothing
    outputs: int

    @property
    def reach(self) -> int:
        return self.tile + len(self.displacements) - 1

    def whole(self, pixels: range) -> range:
        """With the rest of the last tile."""
        unit = self.tile * self.step
        return range(pixels.start, pixels.start + ceil_div(len(pixels), unit) * unit)

    def halo(self, pixels: range) -> range:
        first, last = ((self.displacements[index] - self.centre) * self.step for index in (0, -1))
        return range(pixels.start + first, pixels.stop + last)

    def readers(self, pixels: range, like: Tensor) -> tuple[range, Tensor | None]:
        """The outputs whose windows meet these pixels, and a one for each pixel that each of them sums."""
        if self.window is None:
            return pixels, None
        kernel, stride, padding, dilation = self.window
        span = (kernel - 1) * dilation
        first = max(ceil_div(pixels.start + padding - span, stride), 0)
        outputs = range(first, max(min((pixels.stop - 1 + padding) // stride + 1, self.outputs), first))
        starts = (torch.arange(len(outputs), device=like.device) + first) * stride - padding
        distance = torch.arange(pixels.start, pixels.stop, device=like.device) - starts[:, None]
        return outputs, ((distance >= 0) & (distance <= span) & (distance % dilation == 0)).to(like.dtype)


class _Chunk:
    """Some samples, and whole tiles of each of their lattices."""

    def __init__(self, y: _Axis, x: _Axis, samples: range, rows: range, columns: range) -> None:
        self.y, self.x = y, x
        self.box = samples, None, y.whole(rows), x.whole(columns)
        self.halo = samples, None, y.halo(self.box[2]), x.halo(self.box[3])
        self.grid = (
            len(samples),
            y.step,
            x.step,
            ceil_div(len(rows), y.tile * y.step),
            len(self.box[3]) // (x.tile * x.step),
        )

    def tiles(self, maps: Tensor) -> Tensor:
        """(N, C, H, W) as (N, phase, phase, tile, tile, C, y, x)."""
        n, sy, sx, ty, tx = self.grid
        return maps.reshape(n, -1, ty, self.y.tile, sy, tx, self.x.tile, sx).permute(0, 4, 7, 2, 5, 1, 3, 6)

    def untiled(self, tiles: Tensor) -> Tensor:
        maps = tiles.permute(0, 5, 3, 6, 1, 4, 7, 2)
        return maps.reshape(self.grid[0], -1, len(self.box[2]), len(self.box[3]))

    def pixels(self, input: Tensor) -> Tensor:
        """(tiles, C, pixels)"""
        return self.tiles(read(input, self.box)).reshape(-1, input.shape[1], self.y.tile * self.x.tile)

    def windows(self, input: Tensor) -> Tensor:
        """(tiles, pixels, C)"""
        maps, y, x = read(input, self.halo), self.y, self.x
        lattices = maps.reshape(*maps.shape[:2], -1, y.step, maps.shape[3] // x.step, x.step).permute(0, 3, 5, 2, 4, 1)
        windows = lattices.contiguous().unfold(3, y.reach, y.tile).unfold(4, x.reach, x.tile)
        return windows.movedim(5, 7).reshape(-1, y.reach * x.reach, input.shape[1])

    def folded(self, windows: Tensor) -> Tensor:
        """The sum of (tiles, C, pixels) where windows overlap, for the halo's box."""
        (n, sy, sx, ty, tx), y, x = self.grid, self.y, self.x
        size = len(self.halo[2]) // sy, len(self.halo[3]) // sx
        windows = windows.view(n * sy * sx, ty * tx, -1).mT
        lattices = F.fold(windows, size, (y.reach, x.reach), stride=(y.tile, x.tile))
        del windows
        return lattices.view(n, sy, sx, -1, *size).permute(0, 3, 4, 1, 5, 2).reshape(n, -1, size[0] * sy, size[1] * sx)

    def band(self, products: Tensor) -> Tensor:
        """Of (tiles, pixels, window), as (tiles, P, Q, y, x)."""
        y, x, window = self.y, self.x, products.shape[2]
        shape = len(products), len(y.displacements), len(x.displacements), y.tile, x.tile
        return restrided(products, shape, (products.stride(0), x.reach, 1, x.tile * window + x.reach, window + 1))

    def outputs(self, like: Tensor) -> tuple[tuple[range, ...], Tensor | None, Tensor | None]:
        (rows, by_row), (columns, by_column) = self.y.readers(self.box[2], like), self.x.readers(self.box[3], like)
        return (self.box[0], self.y.displacements, self.x.displacements, rows, columns), by_row, by_column


def _subsampled(options: Options, *maps: Tensor | None) -> tuple[Any, ...]:
    """A stride that divides the step is a smaller map, with no window. Returns the options and views for that."""
    if options.kernel_size != (1, 1) or any(options.padding):
        return options, *maps
    sy, sx = (
        1 if step % stride else stride for step, stride in zip(options.dilation_patch, options.stride, strict=True)
    )
    smaller = {name: (h // sy, w // sx) for name in ("stride", "dilation_patch") for h, w in [getattr(options, name)]}
    return options._replace(**smaller), *(None if each is None else each[:, :, ::sy, ::sx] for each in maps)


def _axes(options: Options, size: int, outputs: int, axis: int) -> Iterator[_Axis]:
    """Without the displacements that leave the map from every pixel."""
    kernel, patch, stride, padding, dilation, step = (option[axis] for option in options)
    centre, most = (patch - 1) // 2, (size - 1) // step
    useful = range(max(centre - most, 0), min(centre + most + 1, patch))
    step = step if len(useful) > 1 else 1
    window = None if (kernel, stride, padding) == (1, 1, 0) else (kernel, stride, padding, dilation)
    tile, count = even_size(ceil_div(size, step), _TILE), even_size(len(useful), _MOST_DISPLACEMENTS)
    for start in range(0, len(useful), count):
        yield _Axis(size, step, tile, useful[start : start + count], centre, window, outputs)


def _chunks(options: Options, input: Tensor, volume: Tensor) -> Iterator[_Chunk]:
    batch, channels, height, width = input.shape
    for y in _axes(options, height, volume.shape[3], 0):
        for x in _axes(options, width, volume.shape[4], 1):
            pixels, window = y.tile * x.tile, y.reach * x.reach
            cost = y.step * x.step * (3 * window * channels + 2 * pixels * (window + channels))
            # A quarter of the bound: the plain form of this operator has hardly any temporaries to improve on.
            for box in chunks(input, (batch, height, width), (1, y.tile * y.step, x.tile * x.step), 4 * cost):
                yield _Chunk(y, x, *box)


@op.kernel("portable")
def forward(input1: Tensor, input2: Tensor, options: Options, out: Tensor) -> None:
    options, input1, input2 = _subsampled(options, input1, input2)
    windowed = (options.kernel_size, options.stride, options.padding) != ((1, 1), (1, 1), (0, 0))
    sums = summed_in(out) if windowed else out.zero_()
    for chunk in _chunks(options, input1, out):
        band = chunk.band(torch.bmm(chunk.pixels(input1).mT, chunk.windows(input2).mT))
        volume = chunk.untiled(band.reshape(*chunk.grid, -1, *band.shape[3:]))
        box, by_row, by_column = chunk.outputs(volume)
        if not all(box):
            continue
        volume = volume if by_row is None else by_row @ volume
        volume = volume if by_column is None else volume @ by_column.mT
        (Tensor.add_ if windowed else Tensor.copy_)(*overlap(sums, box, volume.reshape([*map(len, box)])))
    if sums is not out:
        out.copy_(sums)


@op.kernel("portable", backward=True)
def backward(grad: Tensor, input1: Tensor, input2: Tensor, options: Options, out: Tensors) -> None:
    totals = [None if result is None else summed_in(result) for result in out]
    options, input1, input2, for_first, for_second = _subsampled(options, input1, input2, *totals)
    for chunk in _chunks(options, input1, grad):
        box, by_row, by_column = chunk.outputs(for_second if for_first is None else for_first)
        if not all(box):
            continue
        volume = read(grad, box).flatten(1, 2)
        volume = volume if by_row is None else by_row.mT @ volume
        volume = volume if by_column is None else volume @ by_column
        tiles, y, x = chunk.tiles(volume).flatten(0, 4), chunk.y, chunk.x
        weights = volume.new_zeros(len(tiles), y.tile * x.tile, y.reach * x.reach)
        chunk.band(weights).copy_(tiles.unflatten(1, (len(y.displacements), -1)))
        del volume, tiles
        if for_first is not None:
            sums = torch.bmm(weights, chunk.windows(input2)).mT.reshape(*chunk.grid, -1, y.tile, x.tile)
            Tensor.add_(*overlap(for_first, chunk.box, chunk.untiled(sums)))
            del sums
        if for_second is not None:
            Tensor.add_(*overlap(for_second, chunk.halo, chunk.folded(torch.bmm(chunk.pixels(input1), weights))))
    for result, total in zip(out, totals, strict=True):
        if result is not None and total is not None and total is not result:
            result.copy_(total)
