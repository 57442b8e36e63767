"""The portable columns, which are the bilinear sampler's slots."""

import math

from torch import Tensor

from accelops.extend import Tensors

from .. import _sampler
from .._displaced import Displaced
from . import Options, op


def layout(options: Options) -> Displaced:
    return Displaced(
        options.kernel_size, options.stride, options.origin, options.dilation, options.open_border, y_first=True
    )


def views(input: Tensor | None, offset: Tensor | None, mask: Tensor | None, options: Options) -> Tensors:
    """The operands or their gradients, as the sampler's maps, pairs and mask."""
    taps = math.prod(options.kernel_size)
    return (
        None if input is None else input.movedim(1, 3),
        None if offset is None else offset.movedim(1, 3).unflatten(3, (-1, taps, 2)),
        None if mask is None else mask.movedim(1, 3).unflatten(3, (-1, taps)),
    )


def operands(input: Tensor, offset: Tensor, mask: Tensor | None, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    maps, pairs, factors = views(input, offset, mask, options)
    assert maps is not None
    assert pairs is not None
    return maps, pairs, pairs.new_ones(()).expand(pairs.shape[:5]) if factors is None else factors


@op.kernel("portable")
def forward(input: Tensor, offset: Tensor, mask: Tensor | None, options: Options, out: Tensor) -> None:
    _sampler.sample(layout(options), *operands(input, offset, mask, options), out.unflatten(1, offset.shape[2:]))


@op.kernel("portable", backward=True)
def backward(grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor | None, options: Options, out: Tensors) -> None:
    tensors = grad.unflatten(1, offset.shape[2:]), *operands(input, offset, mask, options)
    needs = [each is not None for each in out]
    _sampler.gradients(layout(options), *tensors, needs, views(out[0], out[1], out[2], options))
