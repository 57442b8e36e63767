"""NVIDIA's `upfirdn2d`, `bias_act` and `filtered_lrelu`, which call their plugins only for CUDA tensors.

Each function is replaced in its own module, where the module's other functions find it.
"""

import inspect
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial, wraps
from types import ModuleType
from typing import Any, get_args

import torch
from torch import Tensor

from ..._core.capture import is_captured
from ...extend import IntOrPair
from ...ops._bias_act import bias_act
from ...ops._bias_act.activations import Name
from ...ops._filtered_lrelu import filtered_lrelu
from ...ops._upfirdn2d import upfirdn2d
from .._fallback import ours_or_theirs
from .._native import without_autocast
from ._trial import Arguments, example, matches
from ._wrappers import USUAL_GAIN, Ours, Theirs

#: An activation that uses any other name may have the usual values and a gradient of its own.
_PLAIN_NAMES = {"torch", "nn", "functional", "F", "leaky_relu", "silu", *get_args(Name)}


class _Thread(threading.local):
    in_reference = False  # The reference of `filtered_lrelu` calls the other two functions, and passes no `impl`.


_thread = _Thread()


def amend_upfirdn2d(module: ModuleType) -> None:
    x = example(1, 1, 5, 6)
    examples: list[Arguments] = [
        {"x": x, "f": example(3, 4).float(), "up": [2, 3], "down": [3, 2], "padding": [3, -1, 2, 4], "gain": 3},
        {"x": x, "f": example(3).float(), "padding": [1, 2], "flip_filter": True, "gain": 2},
    ]
    if _matches(module, "upfirdn2d", our_upfirdn2d, examples):
        _replace(module, "upfirdn2d", our_upfirdn2d)


def amend_filtered_lrelu(module: ModuleType) -> None:
    tensors = {"x": example(1, 1, 5, 6), "fu": example(4).float(), "fd": example(2, 3).float(), "b": example(1)}
    examples: list[Arguments] = [
        {**tensors, "up": 2, "down": 3, "padding": [3, -1, 2, 4]},
        {**tensors, "padding": 2, "gain": 3, "slope": 0.5, "clamp": 4, "flip_filter": True},
    ]
    if _matches(module, "filtered_lrelu", our_filtered_lrelu, examples):
        _replace(module, "filtered_lrelu", our_filtered_lrelu)


def amend_bias_act(module: ModuleType) -> None:
    """The module's table stays in charge, since forks add activations, and change them and their defaults."""
    table = module.activation_funcs
    known = {act: table[act].func for act in get_args(Name) if _is_plain(table.get(act))}

    def ours(
        x: Tensor,
        b: Tensor | None = None,
        dim: int = 1,
        act: Name = "linear",
        alpha: float | None = None,
        gain: float | None = None,
        clamp: float | None = None,
    ) -> Tensor | None:
        entry = module.activation_funcs[act]
        if entry.func is not known.get(act):
            return None
        alpha = float(entry.def_alpha if alpha is None else alpha)
        gain = float(entry.def_gain if gain is None else gain)
        return our_bias_act(x, b, dim, act, alpha, gain, None if clamp is None else float(clamp))

    for act in list(known):
        plain = {"x": example(3, 4), "b": example(4), "act": act}
        if not _matches(module, "bias_act", ours, [plain, {**plain, "alpha": 0.5, "gain": 3, "clamp": 2}]):
            del known[act]
    if known:
        _replace(module, "bias_act", ours)


def _is_plain(entry: object) -> bool:
    function = getattr(entry, "func", None)
    return inspect.isfunction(function) and _PLAIN_NAMES.issuperset(function.__code__.co_names)


def our_upfirdn2d(
    x: Tensor,
    f: Tensor | None,
    up: IntOrPair = 1,
    down: IntOrPair = 1,
    padding: int | Sequence[int] = 0,
    flip_filter: bool = False,
    gain: float = 1,
) -> Tensor:
    """The plugin is blind to autocast. Off CUDA the original is a convolution, which autocast lowers, like ours."""
    with without_autocast(x) if torch.is_autocast_enabled("cuda") else nullcontext():
        return upfirdn2d(x, f, up, down, padding, bool(flip_filter), gain)


def our_bias_act(
    x: Tensor, b: Tensor | None, dim: int, act: Name, alpha: float | None, gain: float | None, clamp: float | None
) -> Tensor:
    if b is None and act == "linear" and gain == 1 and clamp is None:
        return x
    if isinstance(b, Tensor) and b.dtype != x.dtype:  # Under autocast, a matrix product is half and its bias is not.
        dtype = torch.promote_types(x.dtype, b.dtype)
        x, b = x.to(dtype), b.to(dtype)
    with without_autocast(x):
        return bias_act(x, b, 0 if b is None else dim, act, alpha, gain, clamp)


def our_filtered_lrelu(
    x: Tensor,
    fu: Tensor | None = None,
    fd: Tensor | None = None,
    b: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: int | Sequence[int] = 0,
    gain: float = USUAL_GAIN,
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
) -> Tensor:
    options = up, down, padding, float(gain), float(slope), None if clamp is None else float(clamp), bool(flip_filter)
    with without_autocast(x):
        return filtered_lrelu(x, fu, fd, b, *options)


def _replace(module: ModuleType, name: str, ours: Ours) -> None:
    """Their last parameter, `impl`, chooses between ours and their reference."""
    theirs: Theirs = getattr(module, name)
    reference = partial(_reference, theirs)
    parameters = inspect.signature(theirs).parameters
    impl_index = len(parameters) - 1
    default = parameters["impl"].default

    @wraps(theirs)
    def served(*args: Any, **kwargs: Any) -> Tensor:
        if len(args) == impl_index + 1 and "impl" not in kwargs:
            args, impl = args[:impl_index], args[impl_index]
        else:
            impl = kwargs.pop("impl", default)
        x = args[0] if args else kwargs.get("x")
        if impl not in ("ref", "cuda") or not isinstance(x, Tensor):
            return theirs(*args, **kwargs, impl=impl)
        if impl == "ref" or _thread.in_reference or is_captured(x):
            return reference(*args, **kwargs)
        result = ours_or_theirs(name, ours, reference, *args, **kwargs)
        return theirs(*args, **kwargs, impl=impl) if result is None else result

    setattr(module, name, served)


def _reference(theirs: Theirs, /, *args: object, **kwargs: object) -> Tensor:
    outer = _thread.in_reference
    _thread.in_reference = True
    try:
        return theirs(*args, **kwargs, impl="ref")
    finally:
        _thread.in_reference = outer


def _matches(module: ModuleType, name: str, ours: Ours, examples: Sequence[Arguments]) -> bool:
    theirs: Theirs = getattr(module, name)
    return matches(module, theirs, ours, examples, reference=partial(_reference, theirs))
