"""Any function or module on a device, against itself in float64 on the CPU."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .._core import backends
from .._core.definition import DTYPES
from ..extend import Random
from ._side import Conversion, Side, Tensors
from ._tolerance import compare, general_tolerance, tf32


def assert_matches_cpu(
    fn_or_module: Callable[..., Any],
    *inputs: Any,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    tolerance: float | Mapping[torch.dtype, float] | None = None,
    gradients: bool = True,
    kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Raise AssertionError, naming the worst element, unless outputs and gradients are near the CPU's in float64.

    Both sides run on copies of the inputs and the module, rounded to `dtype`; None leaves each tensor's own. `device`
    is a torch device or a backend's name, and by default that of `accelops.backend()`. An element may be off by
    `tolerance * (|expected| + rms(expected))`, with a default for each dtype. The gradients are those of the trainable
    parameters, and of the inputs that require one; if none does, of all floating-point inputs.

    The outputs are whatever is returned, with the numbers, arrays and objects in it. The module's buffers and the
    inputs are compared as the call leaves them.

    >>> assert_matches_cpu(torch.nn.Linear(8, 4), torch.randn(3, 8), dtype=torch.bfloat16)
    """
    __tracebackhide__ = True
    if dtype not in (None, *DTYPES):
        raise TypeError(f"dtype is {dtype!r}; pass one of {', '.join(map(str, DTYPES))}")
    backends.settle()
    place, in_effect = _place(device)
    on_the_device = Conversion(dtype=dtype, device=place, widened=False)
    in_float64 = Conversion(dtype=dtype, device=torch.device("cpu"), widened=True)
    actual = Side(fn_or_module, inputs, kwargs or {}, on_the_device, gradients)
    expected = Side(fn_or_module, inputs, kwargs or {}, in_float64, gradients)
    cpu = backends.AVAILABLE.get("cpu") or backends.find("reference")
    with backends.using(cpu), expected.refusing_closures():
        before = torch.get_rng_state()
        expected.forward()
        if not torch.equal(before, torch.get_rng_state()):
            raise ValueError("fn_or_module draws random numbers; call .eval() on it, or pass them in as inputs")
    with in_effect:
        actual.forward()
        lowest = _lowest([*actual.operands(), *actual.outputs.values()])
        factor = _tolerance(tolerance, lowest, place)
        # A narrow buffer rounds what is stored in it, but excuses no error in an output.
        for_state = _tolerance(tolerance, _lowest([*actual.state.values(), *actual.outputs.values()]), place)
        faults = _faults(actual.outputs, expected.outputs, factor)
        faults += _unequal(actual.constants, expected.constants)
        faults += _faults(actual.state, expected.state, for_state, nan_may_stay=True)
        if not faults:
            # The same on both sides, and exact in every dtype.
            seeds = {
                name: torch.as_tensor(Random(0, name).integers(output.shape, -64, 64) / 64)
                for name, output in expected.outputs.items()
                if output.requires_grad
            }
            found = actual.backward(seeds)
            with backends.using(cpu):
                faults = _faults(found, expected.backward(seeds), factor)
    if faults:
        heading = f"{lowest} on {device or place} does not match float64 on the CPU within {factor:g}:"
        raise AssertionError("\n  ".join([heading, *faults]))


def _lowest(tensors: Iterable[Tensor]) -> torch.dtype:
    return max((tensor.dtype for tensor in tensors if tensor.dtype in DTYPES), key=DTYPES.index, default=torch.float64)


def _place(device: torch.device | str | None) -> tuple[torch.device, AbstractContextManager[object]]:
    if device is None:
        return backends.backend().device, nullcontext()
    if isinstance(device, str) and device != "cuda" and device in backends.KNOWN:  # that one is ROCm's device too
        return backends.find(device, "device").device, backends.use_backend(device)
    try:
        return torch.zeros(1, device=device).device, nullcontext()
    except Exception as error:  # torch raises five kinds here
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"device {device!r} is not usable ({reason}); see `accelops doctor`") from None


def _tolerance(given: float | Mapping[torch.dtype, float] | None, dtype: torch.dtype, device: torch.device) -> float:
    value = given.get(dtype) if isinstance(given, Mapping) else given
    if value is None:
        own = [each for each in backends.AVAILABLE.values() if each.device.type == device.type]
        rounds = any(each.rounds_factors(device) for each in own)
        return general_tolerance(dtype, rounds or (device.type == "cuda" and any(tf32().values())))
    if not isinstance(value, (int, float)) or not 0 <= value < math.inf:
        raise ValueError(f"tolerance is {value!r}; pass a finite number from 0 up, or a dict of them by dtype")
    return value


def _unequal(actual: Mapping[str, object], expected: Mapping[str, object]) -> list[str]:
    def shown(side: Mapping[str, object], name: str) -> str:
        return repr(side[name]) if name in side else "nothing"

    return [
        f"{name} is {shown(actual, name)}, expected {shown(expected, name)}"
        for name in {**expected, **actual}
        if name not in actual or name not in expected or actual[name] != expected[name]
    ]


def _faults(actual: Tensors, expected: Tensors, factor: float, nan_may_stay: bool = False) -> list[str]:
    """The worst first. A buffer that nothing has written yet may hold NaN on both sides."""
    shapes = [{name: list(tensor.shape) for name, tensor in side.items()} for side in (actual, expected)]
    if shapes[0] != shapes[1]:
        differing = [
            {name: side[name] for name in side if shapes[0].get(name) != shapes[1].get(name)} for side in shapes
        ]
        return [f"the shapes are {differing[0]}, expected {differing[1]}"]
    values = {name: _real(tensor) for name, tensor in expected.items() if tensor.numel()}
    sizes = _sizes(values)
    deviations = []
    for name, value in values.items():
        found = _real(actual[name])
        if not (value.is_floating_point() and found.is_floating_point()):
            deviations.append(compare(name, found, value, None))
            continue
        underflow = torch.finfo(found.dtype).smallest_normal * torch.finfo(found.dtype).eps * bool(factor)
        allowed = factor * (value.double().abs().nan_to_num(0, 0) + sizes[name]) + underflow
        agreed = value.isinf() & (found == value)
        if nan_may_stay:
            agreed |= value.isnan() & found.isnan()
        deviations.append(compare(name, found.masked_fill(agreed, 0), value.masked_fill(agreed, 0), allowed))
    deviations.sort(key=lambda each: -each.tolerance_share)
    return [str(each) for each in deviations if each.mismatches]


def _sizes(values: Tensors) -> dict[str, float]:
    """The scale of each tensor's rounding errors. It is the root mean square, unless the tensor's sums cancel."""
    sizes = {name: float(value.double().nan_to_num(0, 0, 0).square().mean().sqrt()) for name, value in values.items()}
    largest = max(sizes.values(), default=0)
    for name, size in sizes.items():
        if name.startswith("the gradient") and 0 < size < 1e-10 * largest:  # as for a bias before a normalisation
            sizes[name] = largest
        elif name.endswith("running_mean"):  # Its error is the default momentum's share of the summed values'.
            variance = sizes.get(name.removesuffix("mean") + "var", 0)
            sizes[name] = max(size, 0.1 * math.sqrt(variance))
    return sizes


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu().to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
