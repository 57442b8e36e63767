"""Calling a native library through the C ABI of `abi.h`."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int64, c_void_p
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _store

if TYPE_CHECKING:
    from accelops._plan import Plan

ABI_VERSION = 3
MAX_TENSORS = 9
_DTYPES = torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64
_NEEDS_WORKSPACE = 1


class _Tensor(ctypes.Structure):
    _fields_ = (("dtype", c_int64), ("shape", c_int64 * 6), ("strides", c_int64 * 6))


class Call(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p * MAX_TENSORS),
        ("stream", c_void_p),
        ("device", c_int64),
        ("deterministic", c_int64),
        ("threads", c_int64),
        ("workspace", c_void_p),
        ("workspace_bytes", c_int64),
        ("message", c_char_p),
        ("tasks", c_int64),
        ("passes", c_int64),
        ("tensors", _Tensor * MAX_TENSORS),
        ("integers", POINTER(c_int64)),
        ("integer_count", c_int64),
        ("reals", c_double * 2),
    )


class Library:
    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, _store.manifest(path)
        try:
            self.symbols = ctypes.CDLL(str(path))
            version = self.symbols.accelops_abi_version()
        except (OSError, AttributeError) as error:
            raise RuntimeError(f"{path}, built for {self.manifest['machine']}, does not load ({error})") from error
        if version != ABI_VERSION:
            raise RuntimeError(f"{path} has ABI version {version}, not {ABI_VERSION}")

    def describe(self) -> dict[str, str | None]:
        return {"library": str(self.path), "library_sha256": self.manifest["sha256"]}

    def workspace(self, size: int, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=device)

    def launch(
        self, plan: "Plan", tensors: Sequence[Tensor | None], threads: int = 0, stream: int | None = None
    ) -> Call:
        """Run the plan's kernel on its inputs and outputs: with `threads` on a CPU, or in a `stream` on a GPU."""
        function, template = _prepare(self, plan)
        call = Call.from_buffer_copy(template)
        pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        if 0 in pointers:
            raise ValueError(
                f"input {pointers.index(0)} of {plan.kernel} has no storage; pass a tensor that holds data"
            )
        call.data[: len(pointers)] = pointers
        call.threads = threads
        if stream is not None:
            call.stream, call.deterministic = stream, torch.are_deterministic_algorithms_enabled()
        status = function(ctypes.byref(call))
        if status == _NEEDS_WORKSPACE:
            workspace = self.workspace(call.workspace_bytes, plan.device)
            call.workspace = workspace.data_ptr()
            status = function(ctypes.byref(call))
        if status:
            raise RuntimeError(f"{plan.kernel} failed: {call.message.decode()}")
        return call


def first_that_opens(paths: Sequence[Path], open: Callable[[Path], Library], failure: str) -> Library:
    reasons = []
    for path in paths:
        try:
            return open(path)
        except RuntimeError as error:
            reasons.append(str(error))
    raise RuntimeError("\n  ".join([failure, *reasons]))


@lru_cache(maxsize=1024)
def _prepare(library: Library, plan: "Plan") -> tuple[Any, Call]:
    """The kernel, and its call without the tensors' pointers. That keeps the integers alive for its copies."""
    call = Call(device=plan.device.index or 0)
    specs: list[Any] = [spec and (spec.shape, spec.dtype, spec.strides) for spec in plan.inputs]
    for out in plan.outputs:
        specs.append(out and (*out[:2], torch.empty(out.shape, device="meta", memory_format=out[2]).stride()))
    for packed, spec in zip(call.tensors, specs, strict=False):
        if spec:
            shape, dtype, strides = spec
            packed.dtype, packed.shape, packed.strides = _DTYPES.index(dtype), tuple(shape), strides
    scalars = [value for option in plan.options for value in (option if isinstance(option, tuple) else [option])]
    integers = [value for value in scalars if not isinstance(value, float)]
    call.integers, call.integer_count = (c_int64 * len(integers))(*integers), len(integers)
    call.reals = tuple(value for value in scalars if isinstance(value, float))
    return getattr(library.symbols, f"accelops_{plan.kernel}"), call
