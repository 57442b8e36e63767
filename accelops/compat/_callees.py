"""The functions and classes that `accelerate` replaces inside the methods of a layer, whose own code is kept."""

from collections.abc import Callable
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .._core.capture import is_captured
from ..ops import _deform_conv2d
from ..ops._ms_deform_attn import check_starts, ms_deform_attn
from . import _raft
from ._fallback import ours_or_theirs
from ._rebinding import Substitute, is_foreign, rebound
from ._trial import Operator, parameters_of, random_source, train_alike


class CallsOperators(nn.Module):
    """A layer whose methods call what this file knows. Pickled models refer to this class: keep its name."""


def called(kind: type) -> dict[str, bool]:
    """The names that the class's methods use and that we know, and whether each passed its trial."""
    verdicts = {}

    def note(name: str, value: object) -> object:
        if make := _maker(value):
            verdicts[name] = make(value) is not value
        return value

    methods(kind, note)
    return verdicts


def _substitute(name: str, value: object) -> object:
    make = _maker(value)
    return make(value) if make else value


def methods(kind: type, substitute: Substitute = _substitute) -> dict[str, Callable[..., object]]:
    """Those methods of the class that change, in their new form."""
    members = {name: member for base in reversed(kind.__mro__) for name, member in vars(base).items()}
    twins = {
        name: rebound(member, substitute)
        for name, member in members.items()
        if type(member) is FunctionType and not name.startswith("__") and is_foreign(member)
    }
    return {name: twin for name, twin in twins.items() if twin is not members[name]}


def _maker(value: Any) -> Callable[[Any], object] | None:
    """What tries a thing of this name, and returns either its substitute or the thing itself."""
    is_class = issubclass(type(value), type)
    if not (is_class or type(value) is FunctionType) or not is_foreign(value):
        return None
    if is_class and "CorrBlock" in value.__name__ and not issubclass(value, nn.Module):
        return _raft.for_block_class
    return (_CLASSES if is_class else _FUNCTIONS).get(value.__name__)


def _or_theirs(ours: Operator, theirs: Operator) -> Operator:
    def served(*args: object, **kwargs: object) -> Tensor:
        if any(map(is_captured, [*args, *kwargs.values()])):
            return theirs(*args, **kwargs)
        return ours_or_theirs(ours.__name__, ours, theirs, *args, **kwargs)

    return served


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """As torchvision's, whose result is contiguous, and which works in float32 under autocast."""
    operands = input, offset, weight, bias, mask
    options = _deform_conv2d.Options(stride, padding, dilation, channels_last=False)
    device = input.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return _deform_conv2d.op(*operands, tuple(options))
    widened = [each if each is None or each.dtype == torch.float64 else each.float() for each in operands]
    with torch.autocast(device, enabled=False):
        return _deform_conv2d.op(*widened, tuple(options)).to(input.dtype)


@cache
def for_deform_conv2d(theirs: Operator) -> Operator:
    def convolve(
        function: Operator, input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor, mask: Tensor
    ) -> Tensor:
        """Zero offsets put taps at exactly -1, where the originals' gradients differ."""
        modulated = function(input, offset, weight, bias, (2, 1), (1, 2), (1, 2), mask)
        return modulated + function(input, offset - offset.detach(), weight, None, (2, 1), (1, 2), (1, 2))

    random = random_source(torch.device("cpu"))
    inputs = random(2, 4, 5, 6), random(2, 36, 3, 6), random(6, 2, 3, 3), random(6), random(2, 18, 3, 6)
    is_same = parameters_of(theirs) == parameters_of(deform_conv2d) and train_alike(
        partial(convolve, theirs), partial(convolve, deform_conv2d), inputs
    )
    return _or_theirs(deform_conv2d, theirs) if is_same else theirs


def multi_scale_deformable_attn_pytorch(
    value: Tensor, value_spatial_shapes: Tensor, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    return ms_deform_attn(value, value_spatial_shapes, sampling_locations, attention_weights)


def _attends_alike(theirs: Operator) -> bool:
    random, shapes = random_source(torch.device("cpu")), torch.tensor([(3, 4), (2, 2)], device="cpu")
    return train_alike(
        lambda value, locations, weights: theirs(value, shapes, locations, weights),
        lambda value, locations, weights: ms_deform_attn(value, shapes, locations, weights),
        [random(2, 16, 3, 4), 0.5 + 0.5 * random(2, 5, 3, 2, 4, 2), random(2, 5, 3, 2, 4)],
    )


@cache
def _for_attention(theirs: Operator) -> Operator:
    """mmcv's path for the CPU."""
    ours = multi_scale_deformable_attn_pytorch
    is_same = parameters_of(theirs) == parameters_of(ours) and _attends_alike(theirs)
    return _or_theirs(ours, theirs) if is_same else theirs


@cache
def _for_attention_function(theirs: Any) -> object:
    """mmcv's path for an accelerator. Its own extension cannot run the trial on the CPU, so it is taken at its word."""

    def attend(value: Tensor, shapes: Tensor, locations: Tensor, weights: Tensor) -> Any:
        return theirs.apply(value, shapes, shapes.new_tensor([0, 12]), locations, weights, 64)

    def apply(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, step: int) -> Tensor:
        check_starts(shapes, starts)
        return ms_deform_attn(value, shapes, locations, weights)

    if theirs.__module__ != "mmcv.ops.multi_scale_deform_attn" and not _attends_alike(attend):
        return theirs
    return type(theirs.__name__, (), {"apply": staticmethod(_or_theirs(apply, theirs.apply))})


_FUNCTIONS: dict[str, Callable[[Any], object]] = {
    "deform_conv2d": for_deform_conv2d,
    "multi_scale_deformable_attn_pytorch": _for_attention,
}
_CLASSES: dict[str, Callable[[Any], object]] = {"MultiScaleDeformableAttnFunction": _for_attention_function}
