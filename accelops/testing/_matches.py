"""Any function or module on a device, against itself in float64 on the CPU."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_leaves_with_path, tree_map

from .. import _backend
from .._cases import Random
from .._plan import DTYPES
from ._tolerance import compare, general_tolerance, tf32

Tensors = dict[str, Tensor]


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
    """
    __tracebackhide__ = True
    if dtype not in (None, *DTYPES):
        raise TypeError(f"dtype is {dtype!r}; pass one of {', '.join(map(str, DTYPES))}")
    place, in_effect = _place(device)
    given = {"inputs": inputs, "kwargs": dict(kwargs or {})}
    actual = _Side(fn_or_module, given, gradients, dtype, place, widened=False)
    expected = _Side(fn_or_module, given, gradients, dtype, torch.device("cpu"), widened=True)
    cpu = _backend.AVAILABLE.get("cpu") or _backend.find("reference")
    with _backend.using(cpu):
        before = torch.get_rng_state()
        expected.forward()
        if not torch.equal(before, torch.get_rng_state()):
            raise ValueError("fn_or_module draws random numbers; call .eval() on it, or pass them in as inputs")
    with in_effect:
        actual.forward()
        kinds = [tensor.dtype for tensor in (*actual.sources.values(), *actual.outputs.values())]
        lowest = max(filter(DTYPES.__contains__, kinds), key=DTYPES.index, default=torch.float64)
        factor = _tolerance(tolerance, lowest, place)
        if not (faults := _faults(actual.outputs, expected.outputs, factor)):
            # The same on both sides, and exact in every dtype.
            seeds = {
                name: torch.as_tensor(Random(0, name).integers(output.shape, -64, 64) / 64)
                for name, output in expected.outputs.items()
                if output.requires_grad
            }
            found = actual.backward(seeds)
            with _backend.using(cpu):
                faults = _faults(found, expected.backward(seeds), factor)
    if faults:
        heading = f"{lowest} on {device or place} does not match float64 on the CPU within {factor:g}:"
        raise AssertionError("\n  ".join([heading, *faults]))


def _place(device: torch.device | str | None) -> tuple[torch.device, AbstractContextManager[object]]:
    if device is None:
        return _backend.backend().device, nullcontext()
    if isinstance(device, str) and device != "cuda" and device in _backend.KNOWN:  # that one is ROCm's device too
        return _backend.find(device, "device").device, _backend.use_backend(device)
    try:
        return torch.zeros(1, device=device).device, nullcontext()
    except Exception as error:  # torch raises five kinds here
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"device {device!r} is not usable ({reason}); see `accelops doctor`") from None


def _tolerance(given: float | Mapping[torch.dtype, float] | None, dtype: torch.dtype, device: torch.device) -> float:
    value = given.get(dtype) if isinstance(given, Mapping) else given
    if value is None:
        own = [each for each in _backend.AVAILABLE.values() if each.device.type == device.type]
        rounds = any(each.rounds_factors(device) for each in own if hasattr(each, "rounds_factors"))
        return general_tolerance(dtype, rounds or (device.type == "cuda" and any(tf32().values())))
    if not isinstance(value, (int, float)) or not 0 <= value < math.inf:
        raise ValueError(f"tolerance is {value!r}; pass a finite number from 0 up, or a dict of them by dtype")
    return value


def _named(tree: Any, prefix: str) -> Tensors:
    return {prefix + keystr(path): leaf for path, leaf in tree_leaves_with_path(tree) if isinstance(leaf, Tensor)}


class _Side:
    def __init__(
        self, call: Any, given: Any, gradients: bool, dtype: torch.dtype | None, device: torch.device, widened: bool
    ) -> None:
        marked = any(tensor.requires_grad for tensor in _named(given, "").values())

        def convert(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if not value.is_floating_point():
                return value.detach().to(device, copy=True)
            rounded = value.detach().to(dtype or value.dtype).to(device, copy=True)
            needed = gradients and (value.requires_grad or not marked)
            return (rounded.double() if widened else rounded).requires_grad_(needed)

        self.given = tree_map(convert, given)
        self.sources = _named(self.given["inputs"], "input") | _named(self.given["kwargs"], "kwargs")
        if isinstance(module := getattr(call, "__self__", call), torch.nn.Module):  # or a method of one
            twin = copy.deepcopy(module).to(dtype=dtype).to(device)
            twin = twin.double() if widened else twin
            call = twin if module is call else getattr(twin, call.__name__)
            self.sources |= dict(twin.named_parameters())
        self.call, self.recording = call, partial(torch.set_grad_enabled, gradients)

    def forward(self) -> None:
        with self.recording():
            own = tree_map(lambda value: value.clone() if isinstance(value, Tensor) else value, self.given)
            self.outputs = _named(self.call(*own["inputs"], **own["kwargs"]), "output")  # it may write to them
        if not self.outputs:
            raise TypeError("fn_or_module returns no tensor; return one, or a tuple, list or dict of them")

    def backward(self, seeds: Tensors) -> Tensors:
        sources = {name: tensor for name, tensor in self.sources.items() if tensor.requires_grad}
        outputs = {name: self.outputs[name] for name in seeds if self.outputs[name].requires_grad}
        grads = [torch.zeros_like(tensor) for tensor in sources.values()]
        if outputs and sources:
            given = [seeds[name].to(output.dtype).to(output.device) for name, output in outputs.items()]
            grads = list(torch.autograd.grad([*outputs.values()], [*sources.values()], given, materialize_grads=True))
        return {f"the gradient of {name} at ": grad for name, grad in zip(sources, grads, strict=True)}


def _faults(actual: Tensors, expected: Tensors, factor: float) -> list[str]:
    """The worst first."""
    shapes = [{name: list(tensor.shape) for name, tensor in side.items()} for side in (actual, expected)]
    if shapes[0] != shapes[1]:
        return [f"the shapes are {shapes[0]}, expected {shapes[1]}"]
    pairs = {name: (_real(actual[name]), _real(expected[name])) for name in expected if expected[name].numel()}
    sizes = {name: pair[1].double().nan_to_num(0, 0, 0).square().mean().sqrt() for name, pair in pairs.items()}
    largest, deviations = max(sizes.values(), default=0), []
    for name, (found, value) in pairs.items():
        if not value.is_floating_point():
            deviations.append(compare(name, found, value, None))
            continue
        # A sum that cancels altogether, as for a bias before a normalisation, has no scale of its own.
        size = largest if name.startswith("the gradient") and 0 < sizes[name] < 1e-10 * largest else sizes[name]
        underflow = torch.finfo(found.dtype).smallest_normal * torch.finfo(found.dtype).eps * bool(factor)
        allowed = factor * (value.abs().nan_to_num(0, 0) + size) + underflow
        agreed = value.isinf() & (found == value)
        deviations.append(compare(name, found.masked_fill(agreed, 0), value.masked_fill(agreed, 0), allowed))
    deviations.sort(key=lambda each: -each.tolerance_share)
    return [str(each) for each in deviations if each.mismatches]


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu().to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
