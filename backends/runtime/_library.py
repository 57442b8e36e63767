"""Calling a native library through the C ABI of `csrc_common/abi.h`."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int64, c_void_p
from enum import Enum
from functools import cache, lru_cache
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _store

if TYPE_CHECKING:
    from accelops.extend import Plan

ABI_VERSION = 4
MAX_RANK = 12
_DTYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)
_NEEDS_WORKSPACE = 1
_ABSENT = -1


class _Tensor(ctypes.Structure):
    _fields_ = (("dtype", c_int64), ("rank", c_int64), ("shape", c_int64 * MAX_RANK), ("strides", c_int64 * MAX_RANK))


class _Option(ctypes.Structure):
    _fields_ = (("count", c_int64), ("integers", POINTER(c_int64)), ("reals", POINTER(c_double)), ("text", c_char_p))


class Call(ctypes.Structure):
    """Without the tensors' `data`, which follows in a subclass for each number of them."""

    _fields_ = (
        ("tensors", POINTER(_Tensor)),
        ("tensor_count", c_int64),
        ("lengths", POINTER(c_int64)),
        ("length_count", c_int64),
        ("options", POINTER(_Option)),
        ("option_count", c_int64),
        ("dtype", c_int64),
        ("stream", c_void_p),
        ("device", c_int64),
        ("deterministic", c_int64),
        ("threads", c_int64),
        ("workspace", c_void_p),
        ("workspace_bytes", c_int64),
        ("message", c_char_p),
        ("tasks", c_int64),
        ("passes", c_int64),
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

    def has(self, kernel: str) -> bool:
        """Whether it exports this kernel: an operator's name, with `_backward` for its gradients."""
        return hasattr(self.symbols, f"accelops_{kernel}")

    def entry(self, plan: "Plan") -> Callable[[Any], int]:
        """The function that takes a pointer to the plan's call, and returns a status."""
        function: Callable[[Any], int] = getattr(self.symbols, f"accelops_{plan.kernel}")
        return function

    def without_data(self, plan: "Plan") -> Call:
        _, copy, template = _prepare(self, plan, 0, False)
        return copy(template)

    def describe(self) -> dict[str, str | None]:
        return {"library": str(self.path), "library_sha256": self.manifest["sha256"]}

    def workspace(self, size: int, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=device)

    def launch(
        self, plan: "Plan", tensors: Sequence[Tensor | None], threads: int = 0, stream: int | None = None
    ) -> Call:
        """Run the plan's kernel on its inputs and outputs: with `threads` on a CPU, or in a `stream` on a GPU."""
        deterministic = stream is not None and torch.are_deterministic_algorithms_enabled()
        function, copy, template = _prepare(self, plan, threads, deterministic)
        call = copy(template)
        pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        if 0 in pointers:
            raise ValueError(
                f"input {pointers.index(0)} of {plan.kernel} has no storage; pass a tensor that holds data"
            )
        call.data[:] = pointers
        if stream:
            call.stream = stream
        status = _NEEDS_WORKSPACE if call.workspace_bytes else function(ctypes.byref(call))
        while status == _NEEDS_WORKSPACE:
            workspace = self.workspace(call.workspace_bytes, plan.device)
            call.workspace = workspace.data_ptr()
            status = function(ctypes.byref(call))
            template.workspace_bytes = call.workspace_bytes  # so that the next call need not ask first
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
def _prepare(
    library: Library, plan: "Plan", threads: int, deterministic: bool
) -> tuple[Any, Callable[[Call], Call], Call]:
    """The kernel, a way to copy its call, and that call without data. The original keeps its copies' arrays alive."""
    tensors = []
    for index, spec in enumerate(plan.inputs):
        name = f"input {index} of {plan.kernel}"
        tensors.append(_Tensor() if spec is None else _tensor(name, spec.shape, spec.dtype, spec.strides or ()))
    for index, output in enumerate(plan.outputs):
        if output is None:
            tensors.append(_Tensor())
        else:
            strides = torch.empty(output.shape, device="meta", memory_format=output.memory_format).stride()
            tensors.append(_tensor(f"output {index} of {plan.kernel}", output.shape, output.dtype, strides))
    lengths = plan.lengths
    options = [_option(value) for value in plan.options]

    kind = _call_type(len(tensors))
    call = kind(dtype=_dtype(plan.kernel, plan.dtype), device=plan.device.index or 0)
    call.threads, call.deterministic = threads, deterministic
    call.tensors, call.tensor_count = _array(_Tensor, tensors), len(tensors)
    call.lengths, call.length_count = _array(c_int64, lengths), len(lengths)
    call.options, call.option_count = _array(_Option, options), len(options)
    return library.entry(plan), kind.from_buffer_copy, call


@cache
def _call_type(tensors: int) -> type[Call]:
    return type("Call", (Call,), {"_fields_": (("data", c_void_p * tensors),)})


def _array(kind: Any, values: Sequence[object]) -> object:
    return (kind * len(values))(*values)


def _dtype(name: str, dtype: torch.dtype) -> int:
    if dtype not in _DTYPES:
        raise TypeError(f"{name} has dtype {dtype}, which native kernels lack; use {', '.join(map(str, _DTYPES))}")
    return _DTYPES.index(dtype)


def _tensor(name: str, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int]) -> _Tensor:
    if len(shape) > MAX_RANK:
        raise ValueError(f"{name} has {len(shape)} axes, past the native kernels' limit of {MAX_RANK}; flatten some")
    return _Tensor(_dtype(name, dtype), len(shape), tuple(shape), tuple(strides))


def _option(value: object) -> _Option:
    if value is None:
        return _Option(_ABSENT)
    if isinstance(value, (str, Enum)):
        text = (value.name if isinstance(value, Enum) else value).encode()
        return _Option(len(text), text=text)
    values = value if isinstance(value, (tuple, list)) else [value]
    option = _Option(len(values), reals=_array(c_double, values))
    if all(isinstance(each, Integral) and -(2**63) <= int(each) < 2**63 for each in values):  # ctypes would wrap it
        option.integers = _array(c_int64, values)
    return option
