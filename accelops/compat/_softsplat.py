"""Softmax splatting's file `softsplat.py`, with its new interface and its old one.

`__all__` serves a program that lacks the file. `amend` serves a copy that `_without_cupy.py` has run without cupy.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any, get_args

import torch
from torch import Tensor, nn

from ..extend import check_tensor, converted, sum_dtype
from ..ops._softsplat import EPS, Eps, Mode
from ..ops._softsplat import softsplat as _operator
from . import _native, _wrappers
from ._functions import hand_over
from ._stylegan_trial import example, trying

__all__ = ["FunctionSoftsplat", "ModuleSoftsplat", "_FunctionSoftsplat", "softsplat", "softsplat_func"]
_log = logging.getLogger("accelops")

Names = dict[str, tuple[Mode, Eps]]  # These give the meaning of each string that a function takes.
_NEW: Names = {mode: (mode, "addeps") for mode in get_args(Mode)}
_WITH_EPS: Names = {f"{mode}-{eps}": (mode, eps) for mode in get_args(Mode) for eps in get_args(Eps)}


def _old(eps: Eps) -> Names:
    names = zip(("summation", "average", "linear", "softmax"), get_args(Mode), strict=True)
    return {name: (mode, eps) for name, mode in names}


def _splat(
    input: Tensor, flow: Tensor, metric: Tensor | None = None, mode: Mode = "sum", eps: Eps = "addeps", *, widens: bool
) -> Tensor:
    """Every version works in float32 under autocast. One that `widens` does so for any half input."""
    check_tensor("tenIn", input)
    check_tensor("tenFlow", flow)
    metric = metric if mode in ("linear", "soft") else None
    dtype = torch.promote_types(input.dtype, metric.dtype) if isinstance(metric, Tensor) else input.dtype
    if widens or _native.is_autocast_enabled(input):
        dtype = sum_dtype(dtype)
    flow, metric = converted((flow, metric), sum_dtype(dtype))
    with _native.without_autocast(input):
        return _operator(input.to(dtype), flow, metric, mode, eps).contiguous()


def _meaning(argument: str, name: str, names: Names) -> tuple[Mode, Eps]:
    if name not in names:
        raise ValueError(f"{argument} is {name!r}; pass one of {', '.join(map(repr, names))}")
    return names[name]


def softsplat(tenIn: Tensor, tenFlow: Tensor, tenMetric: Tensor | None, strMode: str) -> Tensor:
    return _splat(tenIn, tenFlow, tenMetric, *_meaning("strMode", strMode, _NEW | _WITH_EPS), widens=True)


def FunctionSoftsplat(tenInput: Tensor, tenFlow: Tensor, tenMetric: Tensor | None, strType: str) -> Tensor:
    return _splat(tenInput, tenFlow, tenMetric, *_meaning("strType", strType, _old("zeroeps")), widens=True)


class ModuleSoftsplat(nn.Module):
    """Pickled models refer to this class: keep its name and its module."""

    def __init__(self, strType: str) -> None:
        super().__init__()
        self.strType = strType

    def forward(self, tenInput: Tensor, tenFlow: Tensor, tenMetric: Tensor | None) -> Tensor:
        return FunctionSoftsplat(tenInput, tenFlow, tenMetric, self.strType)


class softsplat_func:
    @staticmethod
    def apply(tenIn: Tensor, tenFlow: Tensor) -> Tensor:
        return _splat(tenIn, tenFlow, widens=True)


_FunctionSoftsplat = softsplat_func


def amend(module: ModuleType, node: str) -> None:
    """The copy's kernels become ours. The function around them does too, if a trial shows which version it is."""
    function = vars(module)[node]
    widens = "float" in inspect.unwrap(function.forward).__code__.co_names
    splat = functools.partial(_splat, widens=widens)
    hand_over(module, function, splat)
    if node == "softsplat_func":
        name, versions = "softsplat", [_NEW | _WITH_EPS]
    else:
        name, versions = "FunctionSoftsplat", [_old("zeroeps"), _old("addeps")]
    theirs = vars(module).get(name)
    is_plain = theirs is not None and all(each == EPS for each in _wrappers.unknown_parts(module, [name], [node]))
    names = next((each for each in versions if is_plain and _means(theirs, each, splat)), None)
    if names is None:
        _log.info("%s keeps its own %s, around accelops' kernels: it is not a published one", module.__name__, name)
    else:
        setattr(module, name, _fused(theirs, names, splat))


def _means(theirs: Any, names: Names, splat: Callable[..., Tensor]) -> bool:
    """Some of the trial's weights are tiny, which tells each eps from the others, and some are large.

    The published function is wrong for "avg" with an eps, so those are left out.
    """
    input, flow, metric = example(1, 2, 3, 4), example(1, 2, 3, 4).round() + 1e-7, example(1, 1, 3, 4) * 10
    with trying(), torch.no_grad():
        try:
            for name, (mode, eps) in names.items():
                given = input, flow, metric if mode in ("linear", "soft") else None
                if not name.startswith("avg-") and not theirs(*given, name).allclose(splat(*given, mode, eps)):
                    return False
        except Exception:
            return False
    return len(inspect.signature(theirs).parameters) == 4


def _fused(theirs: Any, names: Names, splat: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Any unusual call still goes to the copy's function, which takes it or refuses it as before."""
    parameters = [(each.name, each.default) for each in inspect.signature(theirs).parameters.values()]

    @functools.wraps(theirs)
    def served(*args: Any, **kwargs: Any) -> Tensor:
        rest = dict(parameters[len(args) :])
        given = [*args, *(kwargs.get(name, default) for name, default in rest.items())]
        if len(given) == 4 and all(name in rest for name in kwargs) and given[3] in names:
            input, flow, metric, name = given
            mode, eps = names[name]
            has_metric = isinstance(metric, Tensor) and metric.shape == input[:, :1].shape
            if has_metric if mode in ("linear", "soft") else metric is None:
                return splat(input, flow, metric, mode, eps)
        result: Tensor = theirs(*args, **kwargs)
        return result

    return served
