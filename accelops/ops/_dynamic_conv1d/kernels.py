"""Dynamic convolution as batched matmul: a tile of steps' weights lie along the band of a matrix, which multiplies the
rows that the tile reaches. The work and the memory are linear in time, where one band for the sequence is quadratic.

A chunk has some tiles of some samples. Tensors are (T, B, H, D or K), and matrices come by tile, sample and head.
"""

from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor

from accelops.extend import Tensors, ceil_div, even_size

from .._boxes import boxed, few_chunks, precision, restrided, store
from . import Options, op

_TILE = 64  # steps
_LEAST_TILE = 16  # The products of a smaller tile are too small to be fast.
_GROUP = 256  # The input's gradient takes this many taps at once, and memory in the square of that.
# Small chunks stay in the CPU's cache, so it gets the most that keep a call within 40 launches forward and 60 backward.
_CPU_PIECES_FORWARD, _CPU_PIECES_BACKWARD, _ACCELERATOR_PIECES = 8, 6, 3


class _Bands:
    """It makes banded matrices in one buffer, whose zeros serve every chunk.

    Ascend would write a band on its AI CPU. So zeros follow each step's weights, and reading the rows one element too
    closely moves the weights into place.
    """

    def __init__(self, tile: int) -> None:
        self.tile = tile
        self.buffer: Tensor | None = None

    def __call__(self, weights: Tensor, columns: int, first: int) -> Tensor:
        """In these matrices each step's weights start a column later. The first element is tap `first` of step 0."""
        steps, *_, taps = weights.shape
        count, length = weights.shape[1:4].numel(), taps + self.tile
        if self.buffer is None or self.buffer.shape[0] < steps * count or self.buffer.shape[1] != length:
            self.buffer = weights.new_zeros((steps * count, length), dtype=precision(weights))
        self.buffer[: steps * count, :taps].view(weights.shape).copy_(weights)
        return restrided(self.buffer, (count, steps, columns), (length, count * length - 1, 1), first)


class _Chunk:
    def __init__(self, bands: _Bands, steps: range, samples: range) -> None:
        self.banded, self.tile, self.samples = bands, bands.tile, samples
        self.tiles = ceil_div(len(steps), self.tile)
        self.steps = range(steps.start, steps.start + self.tiles * self.tile)

    def own(self, tensor: Tensor) -> Tensor:
        """Each tile's steps, as (steps, tiles, B, H, ·)."""
        return torch.unflatten(boxed(tensor, (self.steps, self.samples)), 0, (self.tiles, self.tile)).transpose(0, 1)

    def windows(self, tensor: Tensor, shift: int, taps: int) -> tuple[Tensor, int]:
        """The rows from each tile's first tap to its last, as (rows, tiles, B, H, ·), and how many are left out first.

        A lone tile leaves out the padding, so that it needs no copy.
        """
        start, stop = self.steps.start + shift, self.steps.stop + shift + taps - 1
        skipped = 0
        if self.tiles == 1:
            skipped = min(max(-start, 0), taps - 1)
            stop = max(min(stop, len(tensor)), start + skipped + 1)
        rows = boxed(tensor, (range(start + skipped, stop), self.samples))
        return rows.unfold(0, min(self.tile + taps - 1, len(rows)), self.tile).permute(4, 0, 1, 2, 3), skipped

    def write(self, tensor: Tensor, matrices: Tensor) -> None:
        tiles = torch.unflatten(matrices, 0, (self.tiles, len(self.samples), -1)).permute(0, 3, 1, 2, 4)
        target = tensor[self.steps.start : self.steps.stop, self.samples.start : self.samples.stop]
        store(target, tiles, [*map(range, (len(self.steps), *target.shape[1:]))])

    def output(self, input: Tensor, weight: Tensor, shift: int) -> Tensor:
        windows, skipped = self.windows(input, shift, weight.shape[3])
        return torch.bmm(self.banded(self.own(weight), len(windows), skipped), _matrices(windows))

    def input_gradient(self, grad: Tensor, weight: Tensor, shift: int) -> Tensor:
        """Here a tile is rows of the input, and its window is the steps that read them."""
        taps = weight.shape[3]
        back = 1 - taps - shift
        weights, skipped = self.windows(weight, back, taps)
        banded = self.banded(weights, self.tile, taps - 1 - skipped)
        return torch.bmm(banded.mT, _matrices(self.windows(grad, back, taps)[0]))

    def weight_gradient(self, grad: Tensor, input: Tensor, shift: int, taps: int) -> Tensor:
        """It is the band of a product."""
        windows, skipped = self.windows(input, shift, taps)
        products = torch.bmm(_matrices(self.own(grad)), _matrices(windows).mT)
        length = self.tile + taps - 1
        whole = boxed(products, (None, None, range(-skipped, length - skipped)))
        return restrided(whole, (len(whole), self.tile, taps), (self.tile * length, length + 1, 1))


def _matrices(view: Tensor) -> Tensor:
    """With one batch axis and in the precision of sums, by one copy at the most."""
    return view.permute(1, 2, 3, 0, 4).to(precision(view), memory_format=torch.contiguous_format).flatten(0, 2)


def _chunks(target: Tensor, taps: int, cpu_pieces: int) -> Iterator[_Chunk]:
    steps, batch, heads, depth = target.shape
    pieces = cpu_pieces if target.is_cpu else _ACCELERATOR_PIECES
    most = _TILE
    if target.is_cpu:  # With a lone tile in each chunk, short tiles cost no copy. They save products if taps are few.
        most = min(max(ceil_div(steps, pieces), 3 * taps // 2, _LEAST_TILE), _TILE)
    tile = even_size(steps, most)
    cost = heads * ((tile + taps) * (depth + tile + min(taps, _GROUP)) + tile * depth)
    bands = _Bands(tile)
    boxes = few_chunks(target, (steps, batch), (tile, 1), cost, pieces)
    for box in sorted(boxes, key=lambda box: box[1].start):  # Chunks that share rows follow one another.
        yield _Chunk(bands, *box)


def _by_head(weight: Tensor, steps: int, *tensors: Tensor) -> list[Tensor]:
    heads = weight.shape[2]
    return [weight.expand(steps, tensors[0].shape[1], -1, -1), *(each.unflatten(2, (heads, -1)) for each in tensors)]


@op.kernel("portable")
def forward(input: Tensor, weight: Tensor, options: Options, out: Tensor) -> None:
    weight, input, output = _by_head(weight, len(out), input, out)
    for chunk in _chunks(output, weight.shape[3], _CPU_PIECES_FORWARD):
        chunk.write(output, chunk.output(input, weight, options.history - options.padding_l))


@op.kernel("portable", backward=True)
def backward(grad: Tensor, input: Tensor, weight: Tensor, options: Options, out: Tensors) -> None:
    for_input, for_weight = out
    weight, grad, input = _by_head(weight, len(grad), grad, input)
    heads, taps = weight.shape[2:]
    shift = options.history - options.padding_l
    group = even_size(taps, _GROUP)
    shared_sum = None
    # Both gradients are done chunk by chunk, so that the second finds `grad` in the cache.
    for chunk in _chunks(grad if for_input is None else input, taps, _CPU_PIECES_BACKWARD):
        if for_input is not None:
            parts = (
                chunk.input_gradient(grad, weight[..., first : first + group], shift + first)
                for first in range(0, taps, group)
            )
            chunk.write(for_input.view(input.shape), reduce(Tensor.add_, parts))
        if for_weight is None or chunk.steps.start >= len(grad):
            continue
        if options.shared:
            part = chunk.weight_gradient(grad, input, shift, taps).unflatten(0, (-1, heads)).sum((0, 2))
            shared_sum = part if shared_sum is None else shared_sum.add_(part)
        else:
            chunk.write(for_weight, chunk.weight_gradient(grad, input, shift, taps))
    if for_weight is not None and shared_sum is not None:
        for_weight.copy_(shared_sum)
