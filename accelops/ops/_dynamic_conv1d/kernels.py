"""Dynamic convolution as batched matmul: a tile of steps' weights lie along the band of a matrix, which multiplies the
rows that the tile reaches. The work and the memory are linear in time, where one band for the sequence is quadratic.

A lane is one head of one sample, and tensors are (T, lanes, D or K). A chunk has some tiles of some lanes, and a matrix
for each pair of them. A chunk of one tile reads its rows in place. One of several tiles copies them.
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
        self.places: dict[torch.Size, Tensor] = {}

    def __call__(self, weights: Tensor, columns: int, first: int) -> Tensor:
        """In these matrices each step's weights start a column later. The first element is tap `first` of step 0."""
        shape = weights.shape
        steps, count, taps = shape[0], shape[1:-1].numel(), shape[-1]
        length = taps + self.tile
        if shape not in self.places:
            if self.buffer is None or self.buffer.shape[0] < steps * count or self.buffer.shape[1] != length:
                self.places.clear()
                self.buffer = weights.new_zeros((steps * count, length), dtype=precision(weights))
            self.places[shape] = self.buffer[: steps * count, :taps].view(shape)
        place = self.places[shape].copy_(weights)
        return restrided(place, (count, steps, columns), (length, count * length - 1, 1), first)


class _Tile:
    """A chunk of one tile. It leaves out the rows that lie outside the sequence."""

    def __init__(self, bands: _Bands, steps: range, lanes: range) -> None:
        self.bands, self.steps, self.lanes = bands, steps, lanes
        self.box = slice(steps.start, steps.stop), slice(lanes.start, lanes.stop)
        self.tile = len(steps)

    def own(self, tensor: Tensor) -> Tensor:
        """Each tile's steps, along the first axis."""
        return tensor[self.box]

    def windows(self, tensor: Tensor, shift: int, taps: int) -> tuple[Tensor, int]:
        """The rows from each tile's first tap to its last, along the first axis, and how many are left out first."""
        start = self.steps.start + shift
        skipped = min(max(-start, 0), taps - 1)
        stop = max(min(start + self.tile + taps - 1, tensor.shape[0]), start + skipped + 1)
        return boxed(tensor, (range(start + skipped, stop), self.lanes)), skipped

    def matrices(self, rows: Tensor) -> Tensor:
        """With one batch axis first, and in the precision of sums."""
        return rows.transpose(0, 1).to(precision(rows), memory_format=torch.contiguous_format)

    def write(self, tensor: Tensor, matrices: Tensor) -> None:
        tensor[self.box].copy_(matrices.transpose(0, 1))

    def output(self, input: Tensor, weight: Tensor, shift: int) -> Tensor:
        windows, skipped = self.windows(input, shift, weight.shape[2])
        return torch.bmm(self.bands(self.own(weight), windows.shape[0], skipped), self.matrices(windows))

    def input_gradient(self, grad: Tensor, weight: Tensor, shift: int) -> Tensor:
        """Here a tile is rows of the input, and its window is the steps that read them."""
        taps = weight.shape[2]
        back = 1 - taps - shift
        weights, skipped = self.windows(weight, back, taps)
        grads, _ = self.windows(grad, back, taps)
        return torch.bmm(self.bands(weights, self.tile, taps - 1 - skipped).mT, self.matrices(grads))

    def weight_gradient(self, grad: Tensor, input: Tensor, shift: int, taps: int) -> Tensor:
        """It is the band of a product."""
        windows, skipped = self.windows(input, shift, taps)
        products = torch.bmm(self.matrices(self.own(grad)), self.matrices(windows).mT)
        count, steps, _ = products.shape
        length = steps + taps - 1
        whole = boxed(products, (None, None, range(-skipped, length - skipped))).contiguous()
        return restrided(whole, (count, steps, taps), (steps * length, length + 1, 1))


class _Tiles(_Tile):
    """A chunk of several tiles, which are along a second axis. Zeros give them all the same size."""

    def __init__(self, bands: _Bands, steps: range, lanes: range) -> None:
        super().__init__(bands, steps, lanes)
        self.tile = bands.tile
        self.whole_steps = ceil_div(len(steps), self.tile) * self.tile

    def own(self, tensor: Tensor) -> Tensor:
        return self.windows(tensor, shift=0, taps=1)[0]

    def windows(self, tensor: Tensor, shift: int, taps: int) -> tuple[Tensor, int]:
        start = self.steps.start + shift
        rows = boxed(tensor, (range(start, start + self.whole_steps + taps - 1), self.lanes))
        return rows.unfold(0, self.tile + taps - 1, self.tile).movedim(3, 0), 0

    def matrices(self, rows: Tensor) -> Tensor:
        return rows.movedim(0, 2).to(precision(rows), memory_format=torch.contiguous_format).flatten(0, 1)

    def write(self, tensor: Tensor, matrices: Tensor) -> None:
        tiles = torch.unflatten(matrices, 0, (-1, len(self.lanes))).transpose(1, 2)
        store(tensor[self.box], tiles, [*map(range, (self.whole_steps, *tiles.shape[2:]))])


def _chunks(target: Tensor, heads: int, taps: int, cpu_pieces: int) -> Iterator[_Tile]:
    steps, lanes, depth = target.shape
    pieces = cpu_pieces if target.is_cpu else _ACCELERATOR_PIECES
    most = _TILE
    if target.is_cpu:  # With one tile in each chunk, short tiles cost no copy. They save products if taps are few.
        most = min(max(ceil_div(steps, pieces), 3 * taps // 2, _LEAST_TILE), _TILE)
    tile = even_size(steps, most)
    cost = heads * ((tile + taps) * (depth + tile + min(taps, _GROUP)) + tile * depth)
    bands = _Bands(tile)
    boxes = few_chunks(target, (steps, lanes), (tile, heads), cost, pieces)
    for run, some in sorted(boxes, key=lambda box: box[1].start):  # Chunks that share rows follow one another.
        yield (_Tiles if len(run) > tile else _Tile)(bands, run, some)


def _by_lane(weight: Tensor, steps: int, *tensors: Tensor) -> list[Tensor]:
    """These are views, unless a tensor's samples and heads are not evenly spaced."""
    batch, heads = tensors[0].shape[1], weight.shape[2]
    weight = weight.expand(-1, batch, -1, -1).flatten(1, 2).expand(steps, -1, -1)
    return [weight, *(each.reshape(each.shape[0], batch * heads, -1) for each in tensors)]


@op.kernel("portable")
def forward(input: Tensor, weight: Tensor, options: Options, out: Tensor) -> None:
    heads, taps = weight.shape[2:]
    weight, input, output = _by_lane(weight, out.shape[0], input, out)
    for chunk in _chunks(output, heads, taps, _CPU_PIECES_FORWARD):
        chunk.write(output, chunk.output(input, weight, options.history - options.padding_l))


@op.kernel("portable", backward=True)
def backward(grad: Tensor, input: Tensor, weight: Tensor, options: Options, out: Tensors) -> None:
    heads, taps = weight.shape[2:]
    weight, grad, input = _by_lane(weight, grad.shape[0], grad, input)
    for_input = None if out[0] is None else out[0].view(input.shape)
    for_weight = None if out[1] is None else out[1].view(out[1].shape[0], -1, taps)
    shift = options.history - options.padding_l
    size = even_size(taps, _GROUP)
    groups = {shift + first: weight[..., first : first + size] for first in range(0, taps, size)}
    shared_sum = None
    # Both gradients are done chunk by chunk, so that the second finds `grad` in the cache.
    for chunk in _chunks(grad if for_input is None else input, heads, taps, _CPU_PIECES_BACKWARD):
        if for_input is not None:
            parts = (chunk.input_gradient(grad, group, its_shift) for its_shift, group in groups.items())
            chunk.write(for_input, reduce(Tensor.add_, parts))
        if for_weight is None or chunk.steps.start >= grad.shape[0]:
            continue
        if options.shared:
            part = chunk.weight_gradient(grad, input, shift, taps).unflatten(0, (-1, heads)).sum((0, 2))
            shared_sum = part if shared_sum is None else shared_sum.add_(part)
        else:
            chunk.write(for_weight, chunk.weight_gradient(grad, input, shift, taps))
    if for_weight is not None and shared_sum is not None:
        for_weight.copy_(shared_sum)
