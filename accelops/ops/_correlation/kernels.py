"""Correlation as batched matmul.

Pixels a step apart form a lattice, which is cut into upright strips, and each strip into tiles. A tile's pixels times
its window, which is all that their displacements reach, is one matrix product. The cost volume is a band of it.

The strips of a chunk lie one after another in a buffer, with rows of zeros between them. Each window is then a run of
that buffer, and one `bmm` takes all of them without a copy. The tiles that fall between two strips are thrown away.

A kernel size, a stride or a padding is a second step, which sums the cost volume over taps.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import Pair, Tensors, ceil_div, chunks, even_size

from .._boxes import boxed, few_chunks, precision, restrided, store
from . import Options, op

_TILE = 8  # This is a side. Larger tiles waste more products, and smaller ones copy each pixel into more windows.
_CPU_TILE_ROWS = 1  # The CPU reads windows in place, so flat tiles cost it no copy and take the least memory.
# The most chunks that keep a call within 40 launches forward and 60 backward.
_CPU_PIECES_FORWARD, _CPU_PIECES_BACKWARD, _ACCELERATOR_PIECES = 8, 5, 3


class _Axis(NamedTuple):
    size: int
    step: int
    tile: int
    displacements: range  # those that stay on the map from some pixel
    first: int  # the first one's shift, in steps

    @property
    def last(self) -> int:
        return self.first + len(self.displacements) - 1

    @property
    def reach(self) -> int:
        return self.tile + len(self.displacements) - 1

    def halo(self, pixels: range) -> range:
        return range(pixels.start + self.first * self.step, pixels.stop + self.last * self.step)

    def mirrored(self) -> "_Axis":
        return self._replace(first=-self.last)


def _axis(options: Options, axis: int, size: int, most_tile: int) -> _Axis:
    patch, step = options.patch_size[axis], options.dilation_patch[axis]
    centre, most = (patch - 1) // 2, (size - 1) // step
    useful = range(max(centre - most, 0), min(centre + most + 1, patch))
    step = step if len(useful) > 1 else 1
    return _Axis(size, step, even_size(ceil_div(size, step), most_tile), useful, useful.start - centre)


def _rounded_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def _axes(maps: Tensor, options: Options, pieces: int) -> tuple[_Axis, _Axis]:
    batch, _, height, width = maps.shape
    y = _axis(options, 0, height, _CPU_TILE_ROWS if maps.is_cpu else _TILE)
    x = _axis(options, 1, width, _TILE)
    few_strips = 2 * batch * ceil_div(width, x.tile * x.step) <= pieces
    if few_strips and maps.dtype != precision(maps):  # Float32 temporaries weigh double beside a half type.
        x = _axis(options, 1, width, _TILE // 2)
    return y, x


class _Strips:
    """The strips of one call, chunk by chunk. A chunk has some samples, and some columns from top to bottom."""

    def __init__(self, maps: Tensor, options: Options, cpu_pieces: int, mirrored: bool = False) -> None:
        pieces = cpu_pieces if maps.is_cpu else _ACCELERATOR_PIECES
        y, x = _axes(maps, options, pieces)
        if mirrored:
            y, x = y.mirrored(), x.mirrored()
        self.y, self.x = y, x
        self.window = y.reach * x.reach
        self.rows = ceil_div(y.size, y.step)
        # A strip starts every `period` rows. The zeros between two serve as the padding of both.
        with_top, with_bottom = self.rows - y.first, _rounded_up(self.rows, y.tile) + y.last
        self.period = _rounded_up(max(with_top, with_bottom), y.tile)
        self.chunks = self._cut(maps, pieces)
        self._buffers: dict[str, Tensor] = {}

    def _cut(self, maps: Tensor, pieces: int) -> list[tuple[range, ...]]:
        """Each chunk's samples and columns."""
        y, x, (batch, channels, _, width) = self.y, self.x, maps.shape
        rows, unit = y.step * x.step * self.period, x.tile * x.step
        cost = rows * ((x.tile + x.reach) * channels + x.tile * self.window)
        if maps.is_cpu:  # Columns come first, since they divide more finely than a small batch does.
            return [box[::-1] for box in few_chunks(maps, (width, batch), (unit, 1), cost, pieces)]
        cost += rows * self.window * (ceil_div(channels, y.tile) + x.tile)  # It may copy each window, and the band.
        return few_chunks(maps, (batch, width), (1, unit), cost, pieces)

    def box(self, samples: range, columns: range) -> tuple[range, range, range]:
        """A chunk's samples, rows and columns, with the rest of its last tiles."""
        width = _rounded_up(len(columns), self.x.tile * self.x.step)
        return samples, range(self.rows * self.y.step), range(columns.start, columns.start + width)

    def _zeros(self, name: str, like: Tensor, *shape: int) -> Tensor:
        """The first chunk is the largest. The others overwrite the same elements, so the rest stay zero."""
        if name not in self._buffers:
            self._buffers[name] = like.new_zeros(shape, dtype=precision(like))
        return self._buffers[name][: shape[0]]

    def _split(self, maps: Tensor, width: int) -> Tensor:
        """(N, ..., H, W) as (N, phase, phase, strip, row, column, ...), in strips of this width."""
        lattices = torch.unflatten(maps.unflatten(-1, (-1, self.x.step)), -3, (-1, self.y.step))
        return lattices.unfold(-2, width, self.x.tile).movedim((-4, -2, -3, -5, -1), (1, 2, 3, 4, 5))

    def joined(self, strips: Tensor, samples: range) -> Tensor:
        """(tiles, y, x, ...) as (N, ..., row, phase, strip, column, phase), without the tiles between strips."""
        grid = len(samples), self.y.step, self.x.step, -1, self.period
        split = strips.reshape(*grid, *strips.shape[2:]).narrow(4, 0, self.rows)
        return split.movedim((1, 2, 3, 4, 5), (-4, -1, -3, -5, -2))

    def _spaced(self, rows: Tensor, strips: Tensor) -> Tensor:
        """The places of these strips in a buffer's rows."""
        return rows.view(*strips.shape[:4], self.period, *strips.shape[5:]).narrow(4, 0, self.rows)

    def _runs(self, name: str, strips: Tensor, above: int, height: int) -> Tensor:
        """(tiles, pixels, C), where a tile gets `height` rows that start `above` its own."""
        rows, (width, channels) = strips.shape[:4].numel() * self.period, strips.shape[5:]
        buffer = self._zeros(name, strips, rows + height - self.y.tile, width, channels)
        self._spaced(buffer[above : above + rows], strips).copy_(strips)
        shape = rows // self.y.tile, height * width, channels
        return restrided(buffer, shape, (self.y.tile * width * channels, channels, 1))

    def pixels(self, maps: Tensor, samples: range, rows: range, columns: range) -> Tensor:
        strips = self._split(boxed(maps, (samples, None, rows, columns)), self.x.tile)
        return self._runs("pixels", strips, above=0, height=self.y.tile)

    def windows(self, maps: Tensor, samples: range, rows: range, columns: range) -> Tensor:
        strips = self._split(boxed(maps, (samples, None, rows, self.x.halo(columns))), self.x.reach)
        return self._runs("windows", strips, above=-self.y.first, height=self.y.reach)

    def band(self, products: Tensor) -> Tensor:
        """Of (tiles, pixels, window), as (tiles, y, x, P, Q)."""
        y, x, window = self.y, self.x, self.window
        shape = len(products), y.tile, x.tile, len(y.displacements), len(x.displacements)
        return restrided(products, shape, (y.tile * x.tile * window, x.tile * window + x.reach, window + 1, x.reach, 1))

    def banded(self, volume: Tensor) -> Tensor:
        """(tiles, pixels, window), with a chunk's cost volume on the band and zeros beside it."""
        y, x, window = self.y, self.x, self.window
        strips = self._split(volume, x.tile)
        tiles = strips.shape[:4].numel() * self.period // y.tile
        if volume.is_cpu:
            matrices = self._zeros("banded", volume, tiles, y.tile * x.tile, window)
            self._spaced(self.band(matrices), strips).copy_(strips)
            return matrices
        # Ascend would write a band on its AI CPU. So each pixel gets a window that starts with its own displacements,
        # and reading the windows a little too closely moves them into place.
        margins = 0, x.tile - 1, 0, y.tile - 1, 0, 0, 0, self.period - self.rows
        padded = F.pad(strips.to(precision(strips), memory_format=torch.contiguous_format).flatten(0, 3), margins)
        strides = y.tile * x.tile * window, x.tile * window - x.reach, window - 1, 1
        return restrided(padded.contiguous(), (tiles, y.tile, x.tile, window), strides).flatten(1, 2)


def _correlate(input1: Tensor, input2: Tensor, options: Options, volume: Tensor) -> None:
    strips = _Strips(input1, options, _CPU_PIECES_FORWARD)
    displacements = strips.y.displacements, strips.x.displacements
    for samples, columns in strips.chunks:
        box = strips.box(samples, columns)
        products = torch.bmm(strips.pixels(input1, *box), strips.windows(input2, *box).mT)
        target = boxed(volume, (samples, None, None, None, columns))
        written = range(len(samples)), *displacements, box[1], range(len(box[2]))
        store(target, strips.joined(strips.band(products), samples), written)
        del products


def _weighted_sums(volume: Tensor, maps: Tensor, options: Options, sums: Tensor, mirrored: bool) -> None:
    """Each pixel's window of the maps, weighted by the volume. That is the first input's gradient.

    The second input's is the same with every displacement mirrored.
    """
    strips = _Strips(maps, options, _CPU_PIECES_BACKWARD, mirrored)
    for samples, columns in strips.chunks:
        box = strips.box(samples, columns)
        weights = strips.banded((_arriving if mirrored else _leaving)(volume, strips.y, strips.x, *box))
        tiles = torch.bmm(weights, strips.windows(maps, *box)).unflatten(1, (strips.y.tile, -1))
        written = range(len(samples)), range(maps.shape[1]), box[1], range(len(box[2]))
        store(boxed(sums, (samples, None, None, columns)), strips.joined(tiles, samples), written)
        del weights, tiles


def _leaving(volume: Tensor, y: _Axis, x: _Axis, samples: range, rows: range, columns: range) -> Tensor:
    """The elements whose displacements start at each pixel of a box."""
    return boxed(volume, (samples, y.displacements, x.displacements, rows, columns))


def _arriving(volume: Tensor, y: _Axis, x: _Axis, samples: range, rows: range, columns: range) -> Tensor:
    """The elements whose displacements end at each pixel of a box, in the order of the mirrored axes."""
    around = _leaving(volume, y, x, samples, y.halo(rows), x.halo(columns)).contiguous()
    if not around.is_cpu:  # An NPU restrides and flips only float32. On the CPU a half type saves memory.
        around = around.to(precision(around))
    sample, p, q, row = (around.shape[axis:].numel() for axis in (1, 2, 3, 4))
    strides = sample, p - y.step * row, q - x.step, row, 1
    start = (y.last - y.first) * y.step * row + (x.last - x.first) * x.step
    return restrided(around, (*around.shape[:3], len(rows), len(columns)), strides, start).flip(1, 2)


def _has_taps(options: Options) -> bool:
    return (options.kernel_size, options.stride, options.padding) != ((1, 1), (1, 1), (0, 0))


def _taps(options: Options, axis: int, size: int, device: torch.device, backward: bool) -> Tensor:
    """The pixels that each output sums, or the outputs that sum each pixel, as (taps, size). Some are off the map."""
    kernel, _, stride, padding, dilation, _ = (option[axis] for option in options)
    places = torch.arange(size, device=device)
    shifts = torch.arange(kernel, device=device)[:, None] * dilation - padding
    if not backward:
        return places * stride + shifts
    starts = places - shifts
    return torch.where(starts % stride == 0, starts // stride, -1)


def _sum_taps(source: Tensor, options: Options, target: Tensor, backward: bool = False) -> None:
    """Sum each plane of a cost volume over the kernel's taps, or spread its gradient over them."""
    source, target = source.flatten(0, 2), target.flatten(0, 2)
    taps = [_taps(options, axis, target.shape[1 + axis], target.device, backward) for axis in (0, 1)]
    taps = [index.clamp(-1, size) + 1 for index, size in zip(taps, source.shape[1:], strict=True)]  # Zeros lie around.
    height, width = map(max, source.shape[1:], target.shape[1:])
    cost = (height + 2) * (width + 2) * (max(options.kernel_size) + 2)
    for (planes,) in chunks(source, (len(source),), (1,), cost):
        # With the planes last, each index moves a long run.
        sums = F.pad(source[planes.start : planes.stop].movedim(0, 2), (0, 0, 1, 1, 1, 1)).to(precision(source))
        for axis, index in enumerate(taps):
            sums = sums.index_select(axis, index.flatten()).unflatten(axis, index.shape).sum(axis)
        target[planes.start : planes.stop].copy_(sums.movedim(2, 0))


def _volumes(input: Tensor, options: Options) -> Iterator[tuple[slice, Tensor]]:
    """Some samples at a time, with room for their cost volume at every pixel."""
    shape = torch.Size((*options.patch_size, *input.shape[2:]))
    for (samples,) in chunks(input, (len(input),), (1,), shape.numel()):
        yield slice(samples.start, samples.stop), input.new_empty((len(samples), *shape), dtype=precision(input))


def _subsampled(options: Options) -> tuple[Options, Pair]:
    """A stride that divides the step is a smaller map, with no taps. Returns the options for that, and its spacing."""
    if options.kernel_size != (1, 1) or any(options.padding):
        return options, (1, 1)
    (stride_y, stride_x), (step_y, step_x) = options.stride, options.dilation_patch
    sy = 1 if step_y % stride_y else stride_y
    sx = 1 if step_x % stride_x else stride_x
    smaller = options._replace(stride=(stride_y // sy, stride_x // sx), dilation_patch=(step_y // sy, step_x // sx))
    return smaller, (sy, sx)


@op.kernel("portable")
def forward(input1: Tensor, input2: Tensor, options: Options, out: Tensor) -> None:
    options, (sy, sx) = _subsampled(options)
    input1, input2 = input1[:, :, ::sy, ::sx], input2[:, :, ::sy, ::sx]
    if not _has_taps(options):
        _correlate(input1, input2, options, out)
        return
    for samples, volume in _volumes(input1, options):
        _correlate(input1[samples], input2[samples], options, volume)
        _sum_taps(volume, options, out[samples])


@op.kernel("portable", backward=True)
def backward(grad: Tensor, input1: Tensor, input2: Tensor, options: Options, needs: Sequence[bool]) -> Tensors:
    """The second gradient takes more temporaries, so it is done before the first one has any memory."""
    for_second = _gradient(grad, input1, options, mirrored=True) if needs[1] else None
    for_first = _gradient(grad, input2, options, mirrored=False) if needs[0] else None
    return [for_first, for_second]


def _gradient(grad: Tensor, other: Tensor, options: Options, mirrored: bool) -> Tensor:
    options, (sy, sx) = _subsampled(options)
    maps = other[:, :, ::sy, ::sx]
    sums = maps.new_empty(maps.shape)
    if _has_taps(options):
        for samples, volume in _volumes(maps, options):
            _sum_taps(grad[samples], options, volume, backward=True)
            _weighted_sums(volume, maps[samples], options, sums[samples], mirrored)
    else:
        _weighted_sums(grad, maps, options, sums, mirrored)
    return sums if sums.shape == other.shape else spaced_out(sums, spacing=(sy, sx), shape=other.shape)


def spaced_out(maps: Tensor, spacing: Pair, shape: torch.Size) -> Tensor:
    """Maps of this shape, with zeros between these pixels. Ascend would give a strided write to its AI CPU."""
    _, _, height, width = shape
    below, beside = min(spacing[0], height) - 1, min(spacing[1], width) - 1
    cells = F.pad(maps.flatten(0, 1)[:, :, None, :, None], (0, beside, 0, 0, 0, below))
    return cells.flatten(3).flatten(1, 2)[:, :height, :width].reshape(shape)
