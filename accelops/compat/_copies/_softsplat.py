"""A copy of softmax splatting's `softsplat.py`, old or new. `_without_cupy.py` has run it."""

import functools
import inspect
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...ops._softsplat import EPS
from .._softsplat import NEW_NAMES, Names, old_names, splatted
from .._trial import parameters_of
from . import _wrappers
from ._autograd_functions import hand_over
from ._trial import example, trying

_log = logging.getLogger("accelops")


def amend(module: ModuleType, node: str) -> None:
    """The copy's kernels become ours. The function around them does too, if a trial shows which version it is."""
    function = vars(module)[node]
    widens = "float" in inspect.unwrap(function.forward).__code__.co_names
    splat = functools.partial(splatted, widens=widens)
    hand_over(module, function, splat)
    if node == "softsplat_func":
        name, versions = "softsplat", [NEW_NAMES]
    else:
        name, versions = "FunctionSoftsplat", [old_names("zeroeps"), old_names("addeps")]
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
    return len(parameters_of(theirs)) == 4


def _fused(theirs: Any, names: Names, splat: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Any unusual call still goes to the copy's function, which takes it or refuses it as before."""
    parameters = parameters_of(theirs)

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
