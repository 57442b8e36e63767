"""DCNv4 is DCNv3 on two views of one tensor."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from accelops.extend import Tensors

from .. import _sampler
from .._dcnv3 import Options
from .._dcnv3.kernels import Grid
from . import op


def _operands(input: Tensor, packed: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """The sampler's maps, pairs and mask."""
    taps = options.tap_count()
    offset, mask = options.by_group(packed.narrow(3, 0, 3 * options.groups * taps)).split([2 * taps, taps], 4)
    return options.by_group(input), offset.unflatten(4, (taps, 2)), mask


@op.kernel("portable")
def forward(input: Tensor, offset_mask: Tensor, options: Options, out: Tensor) -> None:
    _sampler.sample(Grid(input, options), *_operands(input, offset_mask, options), options.by_group(out))


@op.kernel("portable", backward=True)
def backward(grad: Tensor, input: Tensor, offset_mask: Tensor, options: Options, needs: Sequence[bool]) -> Tensors:
    """An accelerator pads the packed gradient afterwards, since an Ascend would write around that on its AI CPU."""
    *pixels, channels = offset_mask.shape
    used = 3 * options.groups * options.tap_count()
    for_packed = None
    out: Tensors = ()
    if needs[1]:
        for_packed = offset_mask.new_zeros(offset_mask.shape) if input.is_cpu else offset_mask.new_empty(*pixels, used)
        out = [None, *_operands(input, for_packed, options)[1:]]
    operands = options.by_group(grad), *_operands(input, offset_mask, options)
    for_maps, *_ = _sampler.gradients(Grid(input, options), *operands, [*needs, needs[1]], out)
    if for_packed is not None and for_packed.shape[3] < channels:
        for_packed = F.pad(for_packed, (0, channels - used))
    return [None if for_maps is None else for_maps.flatten(3), for_packed]
