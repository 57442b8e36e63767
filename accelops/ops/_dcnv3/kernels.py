"""DCNv3: where its taps are, for the bilinear sampler."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from accelops.extend import Tensors

from .. import _sampler
from .._boxes import precision
from .._taps import Taps
from . import Options, op


class Grid(_sampler.Bordered):
    def __init__(self, input: Tensor, options: Options) -> None:
        self.input = input
        self.options = options

    def place(self, pairs: Tensor, pixels: _sampler.Box, numbers: Tensor) -> Taps:
        distances = self.input.new_empty(pairs.shape, dtype=precision(self.input))
        torch.add(pairs, self._steps(), out=distances)
        scale = self.options.offset_scale
        if scale != 1:
            distances.mul_(scale)
        return self.located(distances, self._edges(pixels), numbers, scale, open_border=True)

    def _steps(self) -> Tensor:
        """Each tap's (x, y) from its anchor, as `(2, 1, 1, 1, 1, P)`."""
        options = self.options
        firsts = -options.centre(0), -options.centre(1)
        y, x = map(partial(_sampler.counted, self.input), firsts, options.dilation, options.kernel_size)
        steps = torch.stack(torch.meshgrid(x, y, indexing="ij")).view(2, 1, 1, 1, 1, -1)
        if not options.remove_center:
            return steps
        half = options.tap_count() // 2
        return torch.cat([steps[..., :half], steps[..., half + 1 :]], -1)

    def _edges(self, pixels: _sampler.Box) -> Tensor:
        """The (x, y) from each pixel's anchor to -1, as `(2, 1, Ho, Wo, 1, 1)`."""
        axes = []
        for axis, span in enumerate(pixels):
            stride = self.options.stride[axis]
            anchor = span.start * stride - self.options.padding[axis] + self.options.centre(axis)
            axes.append(_sampler.counted(self.input, -1 - anchor, -stride, span.stop - span.start))
        y, x = torch.meshgrid(*axes, indexing="ij")
        return torch.stack([x, y]).view(2, 1, *x.shape, 1, 1)


def _operands(input: Tensor, offset: Tensor, mask: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """The sampler's maps, pairs and mask."""
    return options.by_group(input), offset.unflatten(3, (options.groups, -1, 2)), options.by_group(mask)


@op.kernel("portable")
def forward(input: Tensor, offset: Tensor, mask: Tensor, options: Options, out: Tensor) -> None:
    _sampler.sample(Grid(input, options), *_operands(input, offset, mask, options), options.by_group(out))


@op.kernel("portable", backward=True)
def backward(
    grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor, options: Options, needs: Sequence[bool]
) -> Tensors:
    operands = options.by_group(grad), *_operands(input, offset, mask, options)
    results = _sampler.gradients(Grid(input, options), *operands, needs)
    return [None if result is None else result.flatten(3) for result in results]
