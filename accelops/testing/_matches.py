"""Any function or module on a device, against itself in float64 on the CPU."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._core import backends
from .._core.definition import DTYPES
from ..extend import Backend
from . import _layers, _whole
from ._comparison import Comparison


def assert_matches_cpu(
    fn_or_module: Callable[..., Any],
    *inputs: Any,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    tolerance: float | Mapping[torch.dtype, float] | None = None,
    gradients: bool = True,
    kwargs: Mapping[str, Any] | None = None,
    by_layer: bool = False,
) -> None:
    """Raise AssertionError, naming the worst element, unless outputs and gradients are near the CPU's in float64.

    Both sides run on copies of the inputs and the module, rounded to `dtype`; None leaves each tensor's own. `device`
    is a torch device or a backend's name, and by default that of `accelops.backend()`. An element may be off by
    `tolerance * (|expected| + rms(expected))`, with a default for each dtype. The gradients are those of the trainable
    parameters, and of the inputs that require one; if none does, of all floating-point inputs.

    The outputs are whatever is returned, with the numbers, arrays and objects in it. The module's buffers and the
    inputs are compared as the call leaves them.

    A whole model needs `by_layer`. Each layer, and the code between layers, is then compared on the inputs that it got
    on the device, so that errors do not pile up, and the failure names the first that differs.

    >>> assert_matches_cpu(torch.nn.Linear(8, 4), torch.randn(3, 8), dtype=torch.bfloat16)
    >>> model = torch.nn.TransformerEncoderLayer(16, nhead=2, dim_feedforward=32).eval()
    >>> assert_matches_cpu(model, torch.randn(5, 2, 16), dtype=torch.float16, by_layer=True)
    """
    __tracebackhide__ = True
    if dtype not in (None, *DTYPES):
        raise TypeError(f"dtype is {dtype!r}; pass one of {', '.join(map(str, DTYPES))}")
    backends.settle()
    place, backend = _place(device)
    comparison = Comparison(
        call=fn_or_module,
        inputs=inputs,
        kwargs=kwargs or {},
        device=place,
        backend=backend,
        dtype=dtype,
        tolerance=tolerance,
        gradients=gradients,
    )
    verdict = _layers.verdict(comparison) if by_layer else _whole.verdict(comparison)
    factor = comparison.factor(verdict.dtype)
    if verdict.faults:
        heading = f"{verdict.dtype} on {device or place} does not match float64 on the CPU within {factor:g}"
        where = f", first in {verdict.where}" if verdict.where else ""
        raise AssertionError("\n  ".join([f"{heading}{where}:", *verdict.faults]))


def _place(device: torch.device | str | None) -> tuple[torch.device, Backend | None]:
    if device is None:
        return backends.backend().device, None
    if isinstance(device, str) and device != "cuda" and device in backends.KNOWN:  # "cuda" is ROCm's device too.
        backend = backends.find(device, "device")
        return backend.device, backend
    return usable_device(device, argument="device"), None


def usable_device(device: torch.device | str, argument: str) -> torch.device:
    """The device with the index that its tensors have. The error for one that holds no data names the `argument`."""
    try:
        tensor = torch.zeros(1, device=device)
        tensor.item()
    except Exception as error:  # torch raises five kinds here.
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"{argument} {device!r} is not usable ({reason}); see `accelops doctor`") from None
    return tensor.device
