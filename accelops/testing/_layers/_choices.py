"""The functions whose result or gradient jumps, so that one rounding of their input may change it by any amount."""

import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..._core import torch_private

_KINKS = "relu relu6 leaky_relu prelu elu selu threshold hardtanh hardswish hardsigmoid hardshrink softshrink abs"
_KINKS += " clamp clip clamp_min clamp_max maximum minimum l1_loss grid_sample"
_STEPS = "gt ge lt le greater less sign floor ceil round trunc frac fmod mod remainder floordiv floor_divide long int"
_STEPS += " bucketize searchsorted"
_SELECTIONS = "max min amax amin argmax argmin cummax cummin topk sort argsort kthvalue median"
_NAMES = {*_KINKS.split(), *_STEPS.split(), *_SELECTIONS.split()}

# PyTorch leaves open how these break a tie. Each has the position of its argument `dim`.
_DIM_AT = {"topk": 2, "sort": 1, "argsort": 1}
_PASSED_THROUGH = str(Path(torch.__file__).parent) + os.sep, str(Path(__file__).parents[2]) + os.sep


def name_of(function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> str | None:
    """None for a function that is smooth. An operator from outside PyTorch may do anything."""
    name = getattr(function, "__name__", "").strip("_").removesuffix(".default")
    if name in ("to", "type"):
        dtypes = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)]
        return name if dtypes and not dtypes[0].is_floating_point else None
    is_foreign = torch_private.namespace(function) not in (None, "aten", "profiler")
    return name if is_foreign or name in _NAMES or "max_pool" in name else None


def call_site() -> str:
    """The line of the model that is running."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PASSED_THROUGH) and frame.f_code.co_name != "forward":
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def order_in(name: str, result: object) -> Tensor | None:
    """The indices that a sort has returned."""
    indices = result[1] if isinstance(result, tuple) else result
    return indices if name in _DIM_AT and isinstance(indices, Tensor) else None


def in_order(name: str, args: Sequence[object], kwargs: Mapping[str, object], result: object, order: Tensor) -> object:
    """The result of a sort with the device's `order`, if that differs from its own only among equal values."""
    values = args[0] if args else kwargs.get("input")
    dim = args[_DIM_AT[name]] if len(args) > _DIM_AT[name] else kwargs.get("dim", -1)
    own = order_in(name, result)
    if not isinstance(values, Tensor) or not isinstance(dim, int) or own is None or own.shape != order.shape:
        return result
    if torch.equal(own, order) or kwargs.get("stable") or order.min() < 0 or order.max() >= values.shape[dim]:
        return result
    chosen, expected = values.gather(dim, order), values.gather(dim, own)
    is_sorted = args[4] if len(args) > 4 else kwargs.get("sorted", True)
    same = torch.equal(chosen, expected) if is_sorted else torch.equal(chosen.sort(dim)[0], expected.sort(dim)[0])
    if not same or not order.sort(dim)[0].diff(dim=dim).all():
        return result
    return type(result)((chosen, order.clone())) if isinstance(result, tuple) else order.clone()
