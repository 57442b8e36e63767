"""Dynamic convolution as batched matmul: a tile of steps' weights lie along the band of a matrix, which multiplies the
rows that the tile reaches. The work and the memory are linear in time, where one band for the sequence is quadratic.

A chunk has some tiles of some samples. A chunk of one tile reads its rows in place, so the CPU cuts a short sequence
into as many tiles as chunks.
"""

from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from accelops.extend import Tensors, ceil_div, even_size

from .._boxes import boxed, few_chunks, precision, read, restrided, store
from . import Options, op

_TILE = 64  # steps
_LEAST_TILE = 32  # The products of a smaller tile are too small to be fast.
_GROUP = 256  # The input's gradient takes this many taps at once, and memory in the square of that.
_PIECES = 4  # the most chunks that keep a backward call within 60 launches


class _Chunk:
    """Whole tiles of some samples. Tensors are (T, B, H, D or K); matrices come by tile, sample and head."""

    def __init__(self, tile: int, steps: range, samples: range) -> None:
        self.tile, self.tiles, self.samples = tile, ceil_div(len(steps), tile), samples
        self.steps = range(steps.start, steps.start + self.tiles * tile)

    def reach(self, shift: int, taps: int) -> range:
        """The rows from the first step's first tap to the last step's last."""
        return range(self.steps.start + shift, self.steps.stop + shift + taps - 1)

    def windows(self, tensor: Tensor, shift: int, taps: int) -> tuple[Tensor, int]:
        """Each tile's reach, and the first row of it that is there. A lone tile needs no padding, and so no copy."""
        reach = self.reach(shift, taps)
        rows = range(max(reach.start, 0), min(reach.stop, len(tensor)))
        if self.tiles == 1 and rows:
            return _matrices(boxed(tensor, (rows, self.samples)).movedim(0, 2)), rows.start - reach.start
        return _matrices(boxed(tensor, (reach, self.samples)).unfold(0, self.tile + taps - 1, self.tile).mT), 0

    def tiled(self, steps: Tensor) -> Tensor:
        """(tiles, B, H, steps, ·), as a view."""
        return torch.unflatten(steps, 0, (self.tiles, self.tile)).movedim(1, 3)

    def own(self, tensor: Tensor) -> Tensor:
        return boxed(tensor, (self.steps, self.samples))

    def write(self, tensor: Tensor, matrices: Tensor) -> None:
        tiles = torch.unflatten(matrices, 0, (self.tiles, len(self.samples), -1)).movedim(3, 1)
        target = boxed(tensor, (range(self.steps.start, min(self.steps.stop, len(tensor))), self.samples))
        store(target, tiles, [*map(range, (len(self.steps), *target.shape[1:]))])

    def product(self, weights: Tensor, tensor: Tensor, shift: int) -> Tensor:
        """Ascend would write a band on its AI CPU. So zeros follow each step's weights, and rows that are read one
        element too short move the weights into place."""
        weights, taps = self.tiled(weights), weights.shape[3]
        length = self.tile + taps
        padded = weights.new_zeros((*weights.shape[:4], length), dtype=precision(tensor))
        padded[..., :taps].copy_(weights)
        windows, first = self.windows(tensor, shift, taps)
        shape = len(windows), self.tile, windows.shape[1]
        return torch.bmm(restrided(padded, shape, (self.tile * length, length - 1, 1), first), windows)

    def dots(self, grad: Tensor, input: Tensor, shift: int, taps: int) -> Tensor:
        """The weight's gradient, which is the band of a product."""
        windows, first = self.windows(input, shift, taps)
        products = torch.bmm(_matrices(self.tiled(self.own(grad))), windows.mT)
        del windows
        length = self.tile + taps - 1
        whole = boxed(products, (None, None, range(-first, length - first)))
        return restrided(whole, (len(whole), self.tile, taps), (self.tile * length, length + 1, 1))


def _matrices(view: Tensor) -> Tensor:
    """With one batch axis and in the precision of sums, by one copy at the most."""
    return view.to(precision(view), memory_format=torch.contiguous_format).flatten(0, -3)


def _chunks(target: Tensor, taps: int) -> Iterator[_Chunk]:
    steps, batch, heads, depth = target.shape
    tile = even_size(steps, _TILE)
    if target.is_cpu:
        tile = even_size(steps, min(max(ceil_div(steps, _PIECES), _LEAST_TILE), _TILE))
    cost = heads * ((tile + taps) * (depth + tile + min(taps, _GROUP) // 2) + tile * depth)
    for box in few_chunks(target, (steps, batch), (tile, 1), cost, _PIECES):
        yield _Chunk(tile, *box)


def _by_head(weight: Tensor, steps: int, *tensors: Tensor) -> list[Tensor]:
    heads = weight.shape[2]
    return [weight.expand(steps, tensors[0].shape[1], -1, -1), *(each.unflatten(2, (heads, -1)) for each in tensors)]


@op.kernel("portable")
def forward(input: Tensor, weight: Tensor, options: Options, out: Tensor) -> None:
    weight, input, output = _by_head(weight, len(out), input, out)
    for chunk in _chunks(output, weight.shape[3]):
        chunk.write(output, chunk.product(chunk.own(weight), input, options.history - options.padding_l))


@op.kernel("portable", backward=True)
def backward(grad: Tensor, input: Tensor, weight: Tensor, options: Options, out: Tensors) -> None:
    for_input, for_weight = out
    weight, grad, input = _by_head(weight, len(grad), grad, input)
    heads, taps = weight.shape[2:]
    shift = options.history - options.padding_l
    if for_input is not None:
        for_input = for_input.view(input.shape)
        group = even_size(taps, _GROUP)
        for chunk in _chunks(for_input, group):
            parts = (
                _input_gradient(chunk, grad, weight[..., first : first + group], shift + first)
                for first in range(0, taps, group)
            )
            chunk.write(for_input, reduce(Tensor.add_, parts))
    if for_weight is not None and options.shared:
        parts = (
            chunk.dots(grad, input, shift, taps).unflatten(0, (-1, heads)).sum((0, 2)) for chunk in _chunks(grad, taps)
        )
        for_weight.copy_(reduce(Tensor.add_, parts))
    elif for_weight is not None:
        for chunk in _chunks(grad, taps):
            chunk.write(for_weight, chunk.dots(grad, input, shift, taps))


def _input_gradient(chunk: _Chunk, grad: Tensor, weight: Tensor, shift: int) -> Tensor:
    """What some of the taps give. The weights that read a row lie along a diagonal: a step later, and a tap earlier."""
    taps = weight.shape[3]
    back = 1 - taps - shift
    later = read(weight, (chunk.reach(back, taps), chunk.samples)).contiguous()
    row, *strides = (later.shape[axis:].numel() for axis in (1, 2, 3))
    skewed = restrided(later, (len(chunk.steps), *later.shape[1:]), (row, *strides, row - 1), taps - 1)
    return chunk.product(skewed, grad, back)
