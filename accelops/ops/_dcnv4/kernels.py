"""DCNv4 is DCNv3 on two views of one tensor."""

from torch import Tensor

from accelops.extend import Tensors

from .._dcnv3 import Options
from .._dcnv3 import kernels as dcnv3
from . import op


def _parts(packed: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    taps = options.tap_count()
    by_group = options.by_group(packed.narrow(3, 0, 3 * options.groups * taps))
    return by_group.narrow(4, 0, 2 * taps), by_group.narrow(4, 2 * taps, taps)


@op.kernel("portable")
def forward(input: Tensor, offset_mask: Tensor, options: Options, out: Tensor) -> None:
    dcnv3.forward(input, *_parts(offset_mask, options), options, out)


@op.kernel("portable", backward=True)
def backward(grad: Tensor, input: Tensor, offset_mask: Tensor, options: Options, out: Tensors) -> None:
    for_input, for_packed = out
    if for_packed is not None:
        for_packed[..., 3 * options.groups * options.tap_count() :].zero_()
    for_parts = (None, None) if for_packed is None else _parts(for_packed, options)
    dcnv3.backward(grad, input, *_parts(offset_mask, options), options, [for_input, *for_parts])
