"""The package `DCNv4`, with its `functions`, `modules` and `ext`."""

from typing import Any

from torch import Tensor

from .. import nn
from ..ops._dcnv4 import dcnv4
from . import _native
from ._dcnv3 import options

__all__ = ["DCNv4", "DCNv4Function", "dcnv4_backward", "dcnv4_forward"]


def _options(input: Tensor, geometry: tuple[object, ...], remove_center: int, *tuning: object) -> tuple[Any, ...]:
    """`tuning` is d_stride, block_thread and softmax."""
    if any(tuning[2:]):
        raise ValueError("softmax is True, which DCNv4's own code never passes; apply it to the weights first")
    return options(input, geometry, remove_center)


def dcnv4_forward(input: Tensor, offset_mask: Tensor, *rest: Any) -> Tensor:
    """`rest` is DCNv3's geometry, im2col_step, remove_center and the tuning."""
    return _native.forward("dcnv4", (input, offset_mask), _options(input, rest[:11], *rest[12:]))


def dcnv4_backward(input: Tensor, offset_mask: Tensor, *rest: Any) -> list[Tensor]:
    """`rest` is DCNv3's geometry, im2col_step, grad_output, remove_center and the tuning."""
    return _native.backward("dcnv4", rest[12], (input, offset_mask), _options(input, rest[:11], *rest[13:]))


class DCNv4Function:
    @staticmethod
    def apply(input: Tensor, offset_mask: Tensor, *rest: Any) -> Tensor:
        return dcnv4(input, offset_mask, *_options(input, rest[:11], *rest[12:]))


class DCNv4(nn.DCNv4):
    """The original ignores keywords that it does not know, and FlashInternImage passes some.

    Pickled models refer to this class: keep its name and its module.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        known = nn.DCNv4.__init__.__annotations__
        super().__init__(*args, **{name: value for name, value in kwargs.items() if name in known})
