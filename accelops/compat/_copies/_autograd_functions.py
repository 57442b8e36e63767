"""Hands a program's `autograd.Function` around a stand-in over to the operator itself.

The program then has second gradients and compiles, computes only the gradients that it needs, and gets past the
function's own limits, such as BasicSR's to CUDA tensors. A function that a fork has edited stays as it is written.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...extend import IntOrPair, converted
from .._channelnorm_cuda import channel_norm
from .._deform_conv_ext import Convolution
from .._resample2d_cuda import resample2d
from .._stand_in import is_ours
from . import _wrappers
from ._trial import SaysCuda, example, trying
from ._wrappers import Ours

_log = logging.getLogger("accelops")


def _v1(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    deformable_groups: int = 1,
    im2col_step: int = 64,
) -> Tensor:
    return Convolution(input, offset, weight, None, None, stride, padding, dilation, groups, deformable_groups).output()


def _v2(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    deformable_groups: int = 1,
) -> Tensor:
    return Convolution(input, offset, weight, bias, mask, stride, padding, dilation, groups, deformable_groups).output()


def _dcn_v2(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: IntOrPair,
    padding: IntOrPair,
    dilation: IntOrPair,
    deformable_groups: int,
) -> Tensor:
    return _v2(input, offset, mask, weight, bias, stride, padding, dilation, 1, deformable_groups)


def _mmcv_v1(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor | None:
    if bias is not False:
        return None
    return _mmcv_v2(input, offset, None, weight, None, stride, padding, dilation, groups, deform_groups)


def _mmcv_v2(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor | None:
    """mmcv casts everything to the offset's dtype, and has a path of its own for the NPU."""
    if input.device.type == "npu":
        return None
    input, mask, weight, bias = converted((input, mask, weight, bias), offset.dtype)
    return _v2(input, offset, mask, weight, bias, stride, padding, dilation, groups, deform_groups)


_INPUT, _OFFSET, _MASK, _WEIGHT, _BIAS = (1, 2, 3, 4), (1, 8, 5, 5), (1, 4, 5, 5), (3, 2, 1, 2), (3,)
#: For each function, ours and the arguments of a trial. A tuple there is a tensor's shape.
_KNOWN: dict[str, tuple[Ours, list[tuple[int, ...] | int]]] = {
    "DeformConvFunction": (_v1, [_INPUT, _OFFSET, _WEIGHT, 2, 3, 1, 1, 2]),
    "DeformConv2dFunction": (_mmcv_v1, [_INPUT, _OFFSET, _WEIGHT, 2, 3, 1, 1, 2]),
    "ModulatedDeformConvFunction": (_v2, [_INPUT, _OFFSET, _MASK, _WEIGHT, _BIAS, 2, 3, 1, 1, 2]),
    "ModulatedDeformConv2dFunction": (_mmcv_v2, [_INPUT, _OFFSET, _MASK, _WEIGHT, _BIAS, 2, 3, 1, 1, 2]),
    "_DCNv2": (_dcn_v2, [_INPUT, _OFFSET, _MASK, _WEIGHT, _BIAS, 2, 3, 1, 2]),
    "Resample2dFunction": (resample2d, [_INPUT, _INPUT]),
    "ChannelNormFunction": (channel_norm, [_INPUT]),
}


def amend(module: ModuleType) -> None:
    for name, (ours, arguments) in _KNOWN.items():
        node = vars(module).get(name)
        if not isinstance(node, type) or node.__module__ != module.__name__:
            continue
        if unknown := _wrappers.unknown_parts(module, [name], trusted=["_pair", "Variable", *_KNOWN]):
            _log.info("%s keeps its own %s: it uses %r", module.__name__, name, unknown[0])
        elif not _is_as_published(module, node, ours, arguments):
            _log.info("%s keeps its own %s: it differs from the published one", module.__name__, name)
        else:
            hand_over(module, node, ours)


def hand_over(module: ModuleType, node: Any, ours: Ours) -> None:
    """The class stays, and a subclass keeps its own `apply`. A name for `node.apply` in the module is changed too.

    A call that ours refuses is an error, since theirs would only pass it to the same operator, or to cupy.
    """
    theirs = node.apply

    def served(*args: object, **kwargs: object) -> Tensor:
        result = ours(*args, **kwargs)
        return theirs(*args, **kwargs) if result is None else result

    def apply(cls: type, /, *args: object, **kwargs: object) -> Tensor:
        return (served if cls is node else super(node, cls).apply)(*args, **kwargs)

    aliases = [name for name, value in vars(module).items() if type(value) is type(theirs) and value == theirs]
    vars(module).update(dict.fromkeys(aliases, served))
    node.apply = classmethod(apply)


class _Probe:
    """The stand-in during a trial. Its backward entries give marks for gradients, so autograd's engine never starts."""

    def __init__(self, extension: ModuleType, grad: Tensor) -> None:
        self.extension = extension
        self.grad = grad

    def __getattr__(self, name: str) -> Callable[..., object]:
        return self.mark if "backward" in name else functools.partial(self.run, getattr(self.extension, name))

    def run(self, entry: Callable[..., object], *args: object, **kwargs: object) -> object:
        return entry(*(each.as_subclass(Tensor) if isinstance(each, Tensor) else each for each in args), **kwargs)

    def mark(self, *args: object, **kwargs: object) -> list[Tensor]:
        tensors = [each.as_subclass(Tensor) for each in args if isinstance(each, Tensor)]
        if not any(each.equal(self.grad) for each in tensors):
            raise ValueError("the output's gradient was changed")
        for blank in (each for each in tensors if not each.any()):
            blank.copy_(_marks(blank))
        return [_marks(self.grad)] * 5


def _marks(like: Tensor) -> Tensor:
    return example(*like.shape) * 1000  # Large values find a clamp.


def _is_as_published(module: ModuleType, node: Any, ours: Ours, arguments: Sequence[tuple[int, ...] | int]) -> bool:
    """Whether it has our parameters and our result, and passes gradients to and from the extension unchanged."""
    extensions = {name: value for name, value in vars(module).items() if is_ours(value)}
    if not extensions or not _wrappers.takes_the_calls_of(functools.partial(node.forward, None), ours):
        return False
    with trying(), torch.enable_grad():
        given = [example(*each) if isinstance(each, tuple) else each for each in arguments]
        leaves = [each.as_subclass(SaysCuda).requires_grad_() for each in given if isinstance(each, Tensor)]
        try:
            expected = ours(*given)
            assert expected is not None
            grad = _marks(expected) * 2
            vars(module).update({name: _Probe(value, grad) for name, value in extensions.items()})
            result = node.apply(*leaves, *given[len(leaves) :])
            with torch.no_grad():
                grads = result.grad_fn.apply(grad.as_subclass(SaysCuda))[: len(leaves)]
            return bool(result.equal(expected)) and all(each.equal(_marks(each)) for each in grads)
        except Exception:
            return False
        finally:
            vars(module).update(extensions)
