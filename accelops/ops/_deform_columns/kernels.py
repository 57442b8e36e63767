"""The portable columns, which are the bilinear sampler's slots."""

from collections.abc import Sequence

from torch import Tensor

from accelops.extend import Tensors

from .. import _sampler
from .._displaced import Displaced
from . import Options, op


def layout(options: Options) -> Displaced:
    return Displaced(
        options.kernel_size, options.stride, options.origin, options.dilation, options.open_border, y_first=True
    )


def operands(input: Tensor, offset: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The sampler's maps, pairs and mask."""
    groups = input.shape[1]
    pairs = offset.movedim(1, 3).unflatten(3, (groups, -1, 2))
    if mask is None:
        return input.movedim(1, 3), pairs, offset.new_ones(()).expand(pairs.shape[:5])
    return input.movedim(1, 3), pairs, mask.movedim(1, 3).unflatten(3, (groups, -1))


def as_channels(gradient: Tensor | None) -> Tensor | None:
    """The sampler's gradient of an operand, with that operand's channels as the second axis."""
    return None if gradient is None else gradient.flatten(3).movedim(3, 1)


@op.kernel("portable")
def forward(input: Tensor, offset: Tensor, mask: Tensor | None, options: Options, out: Tensor) -> None:
    _sampler.sample(layout(options), *operands(input, offset, mask), out.unflatten(1, offset.shape[2:]))


@op.kernel("portable", backward=True)
def backward(
    grad: Tensor, input: Tensor, offset: Tensor, mask: Tensor | None, options: Options, needs: Sequence[bool]
) -> Tensors:
    grad = grad.unflatten(1, offset.shape[2:])
    for_maps, *others = _sampler.gradients(layout(options), grad, *operands(input, offset, mask), needs)
    return None if for_maps is None else for_maps.movedim(3, 1), *map(as_channels, others)
