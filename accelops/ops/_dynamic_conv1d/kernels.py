"""Dynamic convolution as batched matmul: a tile of steps' weights lie along the band of a matrix, which multiplies the
rows that the tile reaches. The work and the memory are linear in time, where one band for the sequence is quadratic."""

from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from accelops.extend import Tensors, ceil_div, chunks, even_size

from .._boxes import overlap, read, restrided, summed_in, write
from . import Options, op

_TILE = 64  # steps
_GROUP = 256  # The input's gradient takes this many taps at once, and memory in the square of that.


class _Chunk:
    """Whole tiles of some heads. Tensors are (T, B, H, D or K); matrices come by tile, sample and head."""

    def __init__(self, tile: int, taps: int, steps: range, samples: range, heads: range) -> None:
        self.tile, self.taps, self.tiles = tile, taps, ceil_div(len(steps), tile)
        self.box = range(steps.start, steps.start + self.tiles * tile), samples, heads

    def reach(self, tensor: Tensor, shift: int) -> Tensor:
        """The rows from each step's first tap to the last one's last."""
        steps = self.box[0]
        return read(tensor, (range(steps.start + shift, steps.stop + shift + self.taps - 1), *self.box[1:]))

    def windows(self, tensor: Tensor, shift: int) -> tuple[Tensor, int]:
        """Each tile's reach, and the first row of it that is there. A lone tile needs no padding, and so no copy."""
        length = self.tile + self.taps - 1
        rows = range(max(first := self.box[0].start + shift, 0), min(first + length, len(tensor)))
        if self.tiles == 1 and rows:
            return read(tensor, (rows, *self.box[1:])).movedim(0, 2).flatten(0, 1), rows.start - first
        return self.reach(tensor, shift).unfold(0, length, self.tile).mT.flatten(0, 2), 0

    def matrices(self, steps: Tensor) -> Tensor:
        """(tiles, B, H, steps, ·), as a view."""
        return torch.unflatten(steps, 0, (self.tiles, self.tile)).movedim(1, 3)

    def steps(self, matrices: Tensor) -> Tensor:
        return torch.unflatten(matrices, 0, (self.tiles, *map(len, self.box[1:]))).movedim(3, 1).flatten(0, 1)

    def band(self, matrices: Tensor) -> Tensor:
        return restrided(
            matrices, (len(matrices), self.tile, self.taps), (matrices.stride(0), matrices.stride(1) + 1, 1)
        )

    def product(self, weights: Tensor, windows: Tensor, first: int) -> Tensor:
        banded, weights = windows.new_zeros(len(windows), self.tile, self.tile + self.taps - 1), self.matrices(weights)
        self.band(banded).unflatten(0, weights.shape[:3]).copy_(weights)
        return self.steps(torch.bmm(banded.narrow(2, first, windows.shape[1]), windows))

    def dots(self, grads: Tensor, windows: Tensor, first: int) -> Tensor:
        products = torch.bmm(self.matrices(grads).flatten(0, 2), windows.mT)
        whole = read(products, (None, None, range(-first, self.tile + self.taps - 1 - first)))
        return self.steps(self.band(whole))


def _chunks(target: Tensor, taps: int) -> Iterator[_Chunk]:
    steps, batch, heads, depth = target.shape
    tile = even_size(steps, _TILE)
    cost = (tile + taps) * (4 * depth + 2 * tile + min(taps, _GROUP))
    for samples, some, run in chunks(target, (batch, heads, steps), (1, 1, tile), cost):
        yield _Chunk(tile, taps, run, samples, some)


def _by_head(weight: Tensor, steps: int, *tensors: Tensor) -> list[Tensor]:
    heads = weight.shape[2]
    return [weight.expand(steps, tensors[0].shape[1], -1, -1), *(each.unflatten(2, (heads, -1)) for each in tensors)]


@op.kernel("portable")
def forward(input: Tensor, weight: Tensor, options: Options, out: Tensor) -> None:
    weight, input, output = _by_head(weight, len(out), input, out)
    for chunk in _chunks(output, weight.shape[3]):
        windows = chunk.windows(input, options.history - options.padding_l)
        write(output, chunk.box, chunk.product(read(weight, chunk.box), *windows))


@op.kernel("portable", backward=True)
def backward(grad: Tensor, input: Tensor, weight: Tensor, options: Options, out: Tensors) -> None:
    for_input, for_weight = out
    weight, grad, input = _by_head(weight, len(grad), grad, input)
    taps, shift = weight.shape[3], options.history - options.padding_l
    if for_input is not None:
        for_input = for_input.view(input.shape)
        group = even_size(taps, _GROUP)
        for chunk in _chunks(for_input, group):
            parts = (
                _input_gradient(chunk, grad, weight[..., first : first + group], shift + first)
                for first in range(0, taps, group)
            )
            write(for_input, chunk.box, reduce(Tensor.add_, parts))
    if for_weight is not None:
        total = summed_in(for_weight) if options.shared else for_weight
        for chunk in _chunks(grad, taps):
            sums = chunk.dots(read(grad, chunk.box), *chunk.windows(input, shift))
            if options.shared:
                Tensor.add_(*overlap(total, (None, None, chunk.box[2]), sums.sum((0, 1), keepdim=True)))
            else:
                write(total, chunk.box, sums)
        if total is not for_weight:
            for_weight.copy_(total)


def _input_gradient(rows: _Chunk, grad: Tensor, weight: Tensor, shift: int) -> Tensor:
    """What some of the taps give. The weights that read a row lie along a diagonal: a step later, and a tap earlier."""
    taps = weight.shape[3]
    chunk = _Chunk(rows.tile, taps, *rows.box)
    back = 1 - taps - shift
    later = chunk.reach(weight, back).contiguous()
    row, *strides = (later.shape[axis:].numel() for axis in (1, 2, 3))
    skewed = restrided(later, (len(chunk.box[0]), *later.shape[1:]), (row, *strides, row - 1), taps - 1)
    return chunk.product(skewed, *chunk.windows(grad, back))
