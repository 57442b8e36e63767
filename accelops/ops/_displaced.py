"""The portable sampler's layout for taps that are displaced in pixels from a convolution's grid.

Each tap is a slot of its own, so the sums are `(N, Ho, Wo, G, K, D)`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from accelops.extend import Pair

from . import _sampler
from ._boxes import precision
from ._taps import Taps


@dataclass
class Displaced(_sampler.Bordered):
    """By default, each pixel has one tap, which starts at that pixel."""

    as_columns = True

    kernel_size: Pair = (1, 1)
    stride: Pair = (1, 1)
    origin: Pair = (0, 0)
    dilation: Pair = (1, 1)
    open_border: bool = False
    y_first: bool = False  # The pairs are then (dy, dx).

    def place(self, pairs: Tensor, pixels: _sampler.Box, numbers: Tensor) -> Taps:
        distances = pairs.new_empty(pairs.shape, dtype=precision(pairs)).copy_(pairs)
        y, x = (self._edges(distances, axis, pixels[axis]) for axis in (0, 1))
        both = torch.broadcast_tensors(y[:, None, :, None], x[None, :, None, :])
        edges = torch.stack(both if self.y_first else both[::-1]).reshape(2, 1, len(y), len(x), 1, -1)
        return self.located(distances, edges, numbers.mT if self.y_first else numbers, 1, self.open_border)

    def _edges(self, like: Tensor, axis: int, span: slice) -> Tensor:
        """The distances to -1 from the anchors along an axis, by output pixel and then by tap."""
        sizes = span.stop - span.start, self.kernel_size[axis]
        steps = self.stride[axis] * (sizes[0] > 1), self.dilation[axis] * (sizes[1] > 1)
        first = self.origin[axis] + span.start * self.stride[axis]
        count = (sizes[0] - 1) * steps[0] + (sizes[1] - 1) * steps[1] + 1
        return _sampler.counted(like, -1 - first, -1, count).as_strided(sizes, steps)
