"""Softmax splatting's `softsplat.py`, with its new interface and its old one, for a program that lacks the file."""

from typing import get_args

import torch
from torch import Tensor, nn

from ..extend import check_tensor, converted, sum_dtype
from ..ops._softsplat import Eps, Mode
from ..ops._softsplat import softsplat as _operator
from . import _native

__all__ = ["FunctionSoftsplat", "ModuleSoftsplat", "_FunctionSoftsplat", "softsplat", "softsplat_func"]

Names = dict[str, tuple[Mode, Eps]]  # These give the meaning of each string that a function takes.
NEW_NAMES: Names = {mode: (mode, "addeps") for mode in get_args(Mode)}
NEW_NAMES |= {f"{mode}-{eps}": (mode, eps) for mode in get_args(Mode) for eps in get_args(Eps)}


def old_names(eps: Eps) -> Names:
    names = zip(("summation", "average", "linear", "softmax"), get_args(Mode), strict=True)
    return {name: (mode, eps) for name, mode in names}


def splatted(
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
    return splatted(tenIn, tenFlow, tenMetric, *_meaning("strMode", strMode, NEW_NAMES), widens=True)


def FunctionSoftsplat(tenInput: Tensor, tenFlow: Tensor, tenMetric: Tensor | None, strType: str) -> Tensor:
    return splatted(tenInput, tenFlow, tenMetric, *_meaning("strType", strType, old_names("zeroeps")), widens=True)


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
        return splatted(tenIn, tenFlow, widens=True)


_FunctionSoftsplat = softsplat_func
