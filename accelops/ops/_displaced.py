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
        edges = self._edges(distances, pixels)
        return self.located(distances, edges, numbers.mT if self.y_first else numbers, 1, self.open_border)

    def _edges(self, like: Tensor, pixels: _sampler.Box) -> Tensor:
        """The distances to -1 from the taps' anchors, as `(2, 1, Ho, Wo, 1, K)`. Both axes are views of one count."""
        shape = *(span.stop - span.start for span in pixels), *self.kernel_size
        steps = [step if size > 1 else 0 for step, size in zip((*self.stride, *self.dilation), shape, strict=True)]
        firsts = [self.origin[axis] + pixels[axis].start * self.stride[axis] for axis in (0, 1)]
        lasts = [firsts[axis] + sum((shape[each] - 1) * steps[each] for each in (axis, 2 + axis)) for axis in (0, 1)]
        least = min(firsts)
        count = _sampler.counted(like, -1 - least, -1, max(lasts) - least + 1)
        y = count.as_strided(shape, (steps[0], 0, steps[2], 0), firsts[0] - least)
        x = count.as_strided(shape, (0, steps[1], 0, steps[3]), firsts[1] - least)
        return torch.stack([y, x] if self.y_first else [x, y]).view(2, 1, *shape[:2], 1, -1)
