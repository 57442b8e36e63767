"""DCNv3: where its taps are, for the bilinear sampler."""

from collections.abc import Sequence

import torch
from torch import Tensor

from accelops.extend import Tensors

from .. import _sampler
from .._boxes import precision
from .._taps import Taps
from . import Options, op


class Bordered(_sampler.Layout):
    """Each map has a border one cell wide. A cell's corners are then at fixed shifts, and none needs a test."""

    border = 2, 2
    cost = 24  # A tap has four each of rows, weights and dot products, and the CPU sorts one of its rows.

    def __init__(self, input: Tensor, options: Options) -> None:
        self.input = input
        self.options = options

    def place(self, pairs: Tensor, pixels: _sampler.Box, numbers: Tensor) -> Taps:
        distances = self.input.new_empty(pairs.shape, dtype=precision(self.input))
        torch.add(pairs, self._steps(), out=distances)
        scale = self.options.offset_scale
        if scale != 1:
            distances.mul_(scale)
        distances.nan_to_num_(_sampler.FAR)
        (cells, _), weights = _sampler.neighbours(distances)
        # The cells are counted from -1. A tap at exactly -1 does not count, so it moves one cell further out.
        edges = self._edges(pixels)
        cells.sub_(edges).sub_(distances.le_(edges))
        height, width = self.input.shape[1:3]
        cells[0].clamp_(-1, width + 1)
        cells[1].clamp_(-1, height + 1)
        x, y = cells.to(numbers.dtype)
        pitch = numbers.shape[3]
        # The pitch is read from the numbers, since an Ascend computes `add` with an `alpha` in float32.
        x.addcmul_(y, numbers[0, 0, 1, 0])
        first_corners = numbers[:, None, None, :, 1:3, 1:3].flatten(4)
        rows = first_corners.unsqueeze(5) + x.unsqueeze(4)
        return Taps(rows.view(-1, 4 * pairs.shape[-1]), weights, scale, shifts=(0, 1, pitch, pitch + 1))

    def _steps(self) -> Tensor:
        """Each tap's (x, y) from its anchor, as `(2, 1, 1, 1, 1, P)`."""
        options = self.options
        firsts = -options.centre(0), -options.centre(1)
        y, x = map(self._counted, firsts, options.dilation, options.kernel_size)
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
            axes.append(self._counted(-1 - anchor, -stride, span.stop - span.start))
        y, x = torch.meshgrid(*axes, indexing="ij")
        return torch.stack([x, y]).view(2, 1, *x.shape, 1, 1)

    def _counted(self, first: int, step: int, count: int) -> Tensor:
        """The numbers are made on the device, since a copy from the host would wait."""
        step = step if count > 1 else 1  # A step that is never taken may be of any size.
        end = first + (count - 1) * step + (1 if step > 0 else -1)
        return torch.arange(first, end, step, out=self.input.new_empty(count, dtype=precision(self.input)))


def _operands(input: Tensor, offset: Tensor, mask: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """The sampler's maps, pairs and mask."""
    return options.by_group(input), offset.unflatten(3, (options.groups, -1, 2)), options.by_group(mask)


@op.kernel("portable")
def forward(input: Tensor, offset: Tensor, mask: Tensor, options: Options, out: Tensor) -> None:
    _sampler.sample(Bordered(input, options), *_operands(input, offset, mask, options), options.by_group(out))


@op.kernel("portable", backward=True)
def backward(
    grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor, options: Options, needs: Sequence[bool]
) -> Tensors:
    operands = options.by_group(grad), *_operands(input, offset, mask, options)
    results = _sampler.gradients(Bordered(input, options), *operands, needs)
    return [None if result is None else result.flatten(3) for result in results]
