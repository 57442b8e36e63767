"""DCNv4 is DCNv3 on two views of one tensor."""

from typing import Any

from torch import Tensor

from . import _dcnv3


def _parts(options: Any, packed: Tensor | None) -> list[Any]:
    if packed is None:
        return [None, None]
    taps = options.tap_count()
    by_group = packed.narrow(3, 0, 3 * options.groups * taps).unflatten(3, (options.groups, 3 * taps))
    return [by_group.narrow(4, 0, 2 * taps), by_group.narrow(4, 2 * taps, taps)]


def forward(options: Any, input: Tensor, offset_mask: Tensor, output: Tensor) -> None:
    _dcnv3.forward(options, input, *_parts(options, offset_mask), output)


def backward(options: Any, grad: Tensor, input: Tensor, offset_mask: Tensor, *results: Tensor | None) -> None:
    for_input, for_packed = results
    if for_packed is not None:
        for_packed[..., 3 * options.groups * options.tap_count() :].zero_()
    _dcnv3.backward(options, grad, input, *_parts(options, offset_mask), for_input, *_parts(options, for_packed))
