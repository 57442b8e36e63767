"""Keeping the CPU's side in float64, whatever dtypes the model's own code names."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.torch_private import Operator

T = TypeVar("T")
Run = Callable[[Operator, Sequence[object], dict[str, object]], object]


def computes(operator: Operator) -> bool:
    """Whether it makes values, rather than a view of those that there are."""
    if operator is torch.ops.aten.lift_fresh.default:  # It makes a tensor of Python's numbers.
        return True
    return not operator.is_view and torch.Tag.inplace_view not in operator.tags


def run(operator: Operator, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """An operator that PyTorch lacks in float64, such as `grouped_mm`, runs in float32."""
    try:
        return operator(*args, **kwargs)
    except RuntimeError as error:
        dtypes = {tensor.dtype for tensor in floating(args)}
        if "Double" not in str(error) or dtypes != {torch.float64} or torch_private.mutates(operator):
            raise
    return operator(*mapped(Tensor.float, args), **kwargs)


def widened(operator: Operator, args: Sequence[object], result: object) -> object:
    """The result in float64. A cast keeps what would overflow, since a mask on this side is float64's lowest number."""
    if torch_private.mutates(operator):
        return result
    if name(operator) == "_to_copy" and (sources := floating(args)) and (casts := floating(result)):
        return casts[0].double().where(casts[0].isfinite(), sources[0])
    return mapped(Tensor.double, result)


def name(operator: Operator) -> str:
    """An operator that works in place has the name of the one that does not."""
    return str(operator.overloadpacket.__name__).removesuffix("_")


def floating(value: object) -> list[Tensor]:
    """The dense floating-point tensors among an operator's arguments or results."""
    if isinstance(value, (tuple, list)):
        return [tensor for each in value for tensor in floating(each)]
    return [value] if isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided else []


def mapped(function: Callable[[Tensor], Tensor], value: T) -> T:
    """With each of those tensors replaced."""
    if isinstance(value, (tuple, list)):
        return type(value)([mapped(function, each) for each in value])
    found = floating(value)
    return function(found[0]) if found else value  # type: ignore[return-value]
