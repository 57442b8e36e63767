"""How near a result of unknown code must be to the float64 one. Both ways of `assert_matches_cpu` share this."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from .._core import backends
from .._core.definition import DTYPES
from ._sample import Named
from ._tolerance import general_tolerance, uses_tf32

Tolerance = float | Mapping[torch.dtype, float] | None


def lowest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The floating-point dtype of the lowest precision."""
    return max((dtype for dtype in dtypes if dtype in DTYPES), key=DTYPES.index, default=torch.float64)


def factor(given: Tolerance, dtype: torch.dtype, device: torch.device) -> float:
    value = given.get(dtype) if isinstance(given, Mapping) else given
    if value is None:
        own = [each for each in backends.AVAILABLE.values() if each.device.type == device.type]
        rounds = any(each.rounds_factors(device) for each in own)
        return general_tolerance(dtype, rounds or uses_tf32(device))
    if not isinstance(value, (int, float)) or not 0 <= value < math.inf:
        raise ValueError(f"tolerance is {value!r}; pass a finite number from 0 up, or a dict of them by dtype")
    return value


def allowed(expected: Tensor, size: float, factor: float, dtype: torch.dtype) -> Tensor:
    """The error that each element may have. A result that underflows may be off by the dtype's smallest step."""
    underflow = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps * bool(factor)
    return expected.double().abs().nan_to_num_(0, 0).add_(size).mul_(factor).add_(underflow)


def sizes(values: Named) -> dict[str, float]:
    """The scale of each tensor's rounding errors. It is the root mean square, unless the tensor's sums cancel."""
    found = {name: float(value.double().nan_to_num(0, 0, 0).square_().mean().sqrt()) for name, value in values.items()}
    largest = max(found.values(), default=0)
    for name, size in found.items():
        if name.startswith("the gradient") and 0 < size < 1e-10 * largest:
            found[name] = largest  # It cancels, as that of a bias before a normalisation does.
        elif name.endswith("running_mean"):  # Its error is the default momentum's share of the summed values'.
            variance = found.get(name.removesuffix("mean") + "var", 0)
            found[name] = max(size, 0.1 * math.sqrt(variance))
    return found


def real(tensor: Tensor) -> Tensor:
    """Its numbers, dense and on the CPU."""
    tensor = tensor.detach().cpu().to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def other_shapes(actual: Named, expected: Named) -> list[str]:
    def unlike(side: Named, other: Named) -> dict[str, list[int]]:
        return {
            name: [*each.shape] for name, each in side.items() if name not in other or other[name].shape != each.shape
        }

    found, wanted = unlike(actual, expected), unlike(expected, actual)
    return [f"the shapes are {found}, expected {wanted}"] if found or wanted else []


def unequal(actual: Mapping[str, object], expected: Mapping[str, object]) -> list[str]:
    def shown(side: Mapping[str, object], name: str) -> str:
        return repr(side[name]) if name in side else "nothing"

    return [
        f"{name} is {shown(actual, name)}, expected {shown(expected, name)}"
        for name in {**expected, **actual}
        if name not in actual or name not in expected or actual[name] != expected[name]
    ]
