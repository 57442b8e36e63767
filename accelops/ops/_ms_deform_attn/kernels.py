"""Deformable attention: where its taps are, for the bilinear sampler."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from accelops.extend import Tensors

from .. import _sampler
from .._boxes import precision
from .._sampling import MAX_SIDE
from .._taps import Taps
from . import Options, op


class _Pyramid(_sampler.Layout):
    """The host may not know the levels' sizes, so no level has a border. A corner outside reads the table's row 0."""

    border = 1, 0
    cost = 44  # A tap has four each of rows, weights and dot products, and the CPU sorts all four rows.

    def __init__(self, value: Tensor, shapes: Tensor | None, options: Options) -> None:
        self.value = value
        self.options = options
        self.unchecked = None if shapes is None else _Unchecked(shapes, pixels=value.shape[1])

    def place(self, pairs: Tensor, pixels: _sampler.Box, numbers: Tensor) -> Taps:
        levels = self._levels(numbers[0, 0])
        sizes = levels[:2].view(2, 1, 1, 1, -1)
        positions = self.value.new_empty(pairs.shape, dtype=precision(self.value))
        torch.mul(pairs.to(positions.dtype), sizes, out=positions)
        positions.sub_(0.5).nan_to_num_(_sampler.FAR)
        # Whatever is at -1 or before it moves beyond the other end, where one test finds it.
        wholes, weights = _sampler.neighbours(torch.threshold_(positions, -1, _sampler.FAR))
        outside = torch.threshold_(wholes, -1, _sampler.FAR) >= sizes
        indices = wholes.to(numbers.dtype)
        xs, ys = indices.unbind(1)
        first_rows = numbers[:, None, :, 1:2] + levels[2]
        torch.addcmul(first_rows, ys, sizes[0], out=ys)
        indices.masked_fill_(outside, torch.iinfo(numbers.dtype).min // 2)
        *slots, taps = pairs.shape[1:]
        rows = numbers.new_empty(*slots, 2, 2, taps)
        torch.add(ys.unsqueeze(1), xs, out=rows.movedim((-3, -2), (0, 1)))
        rows.clamp_(0, numbers.numel() - 1)  # The upper limit keeps wrong sizes from reading out of bounds.
        return Taps(rows.view(-1, 4 * taps), self.spoiled(weights), scale=levels[:2].T)

    def spoiled(self, tensor: Tensor) -> Tensor:
        """Wrong sizes fill it with NaN."""
        return tensor if self.unchecked is None else tensor.masked_fill_(self.unchecked.is_wrong, torch.nan)

    def _levels(self, count: Tensor) -> Tensor:
        """The width, height and first pixel of each tap's level, as `(3, P)`.

        A number that the host knows is read from `count`, which runs from 0 to S. A copy from the host would wait.
        """
        if self.unchecked is None:
            sizes = self.options.levels()
            firsts = accumulate((height * width for height, width in sizes[:-1]), initial=0)
            columns = [[count[number] for number in column] for column in (*zip(*sizes, strict=True), firsts)]
        else:
            columns = [*map(list, self.unchecked.sizes.T), [count[0], *self.unchecked.ends[:-1]]]
        heights, widths, starts = (map(Tensor.expand, column, self.options.points_per_level) for column in columns)
        return torch.cat([*widths, *heights, *starts]).view(3, -1)


class _Unchecked:
    """The levels' sizes in a tensor that the host does not read."""

    def __init__(self, shapes: Tensor, pixels: int) -> None:
        self.sizes = shapes.clamp(1, MAX_SIDE)
        self.sizes.masked_fill_(self.sizes != shapes, pixels + 1)  # A side that is out of range makes too many pixels.
        self.ends = (self.sizes[:, 0] * self.sizes[:, 1]).cumsum(0)
        self.is_wrong = self.ends[-1] != pixels


@op.kernel("portable")
def forward(
    value: Tensor, points: Tensor, weights: Tensor, shapes: Tensor | None, options: Options, out: Tensor
) -> None:
    _sampler.sample(_Pyramid(value, shapes, options), value, points, weights, out.unflatten(2, value.shape[2:]))


@op.kernel("portable", backward=True)
def backward(
    grad: Tensor,
    value: Tensor,
    points: Tensor,
    weights: Tensor,
    shapes: Tensor | None,
    options: Options,
    needs: Sequence[bool],
) -> Tensors:
    pyramid = _Pyramid(value, shapes, options)
    for_value, *others = _sampler.gradients(pyramid, grad.unflatten(2, value.shape[2:]), value, points, weights, needs)
    return [None if for_value is None else pyramid.spoiled(for_value), *others]
