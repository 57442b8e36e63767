"""DCNv4 is DCNv3's window on two views of one tensor."""

from torch import Tensor

from accelops.extend import Tensors

from .. import _triton_sampler
from .._dcnv3 import Options
from .._dcnv3.triton import serves, window
from . import op


def _parts(packed: Tensor, options: Options) -> list[Tensor]:
    taps = options.tap_count()
    by_group = options.by_group(packed.contiguous().narrow(3, 0, 3 * options.groups * taps))
    return list(by_group.split([2 * taps, taps], 4))


@op.kernel("triton", when=serves)
def forward(input: Tensor, offset_mask: Tensor, options: Options, out: Tensor) -> None:
    pairs, weights = _parts(offset_mask, options)
    _triton_sampler.sample(options.by_group(input), pairs, weights, window(options), out)


@op.kernel("triton", backward=True, when=serves)
def backward(grad: Tensor, input: Tensor, offset_mask: Tensor, options: Options, out: Tensors) -> None:
    for_input, for_packed = out
    if for_packed is not None and for_packed.shape[3] > 3 * options.groups * options.tap_count():
        for_packed.zero_()  # Ascend would leave a write of the padding alone to its slow AI CPU.
    pairs, weights = _parts(offset_mask, options)
    for_parts = (None, None) if for_packed is None else _parts(for_packed, options)
    _triton_sampler.gradients(grad, options.by_group(input), pairs, weights, window(options), (for_input, *for_parts))
