"""Running the linalg that triton-ascend makes of a launch on the CPU, with every load and store checked."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

from torch import Tensor
from triton.compiler import CompiledKernel

from . import lowering
from .launches import Launch

# The compiler leaves the start of a row to the padding of a copy, of which an NPU has this much.
_MOST_PADDING_BYTES = 32
_SCALARS = {"i1": ctypes.c_bool, "i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}


class Stray(ctypes.Structure):
    _fields_ = (("tensor", ctypes.c_int64), ("offset", ctypes.c_int64), ("writes", ctypes.c_int64))


class Processor:
    """It runs a launch's programs one after another."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.functions: dict[str, Callable[..., None]] = {}
        self.library = folder.absolute() / "memory.so"
        lowering.build_memory(self.library)
        self.memory = ctypes.CDLL(str(self.library))
        self.memory.lend.argtypes = ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64
        self.memory.lend.restype = ctypes.c_int64
        self.stray = Stray.in_dll(self.memory, "stray")
        self.bad_slices = ctypes.c_int64.in_dll(self.memory, "bad_slices")
        self.most_padding = ctypes.c_int64.in_dll(self.memory, "most_padding")

    def run(self, launch: Launch, kernel: CompiledKernel) -> None:
        function = self._function(launch.kernel.__name__, kernel)
        constants = {key if isinstance(key, str) else launch.kernel.arg_names[key] for key in kernel.src.constants}
        types = {name: kind for name, kind in kernel.src.signature.items() if name not in constants}
        given = launch.kernel.signature.bind_partial(**launch.arguments)
        given.apply_defaults()
        tensors = [name for name, kind in types.items() if kind.startswith("*")]
        arguments = [*_memref(0), *_memref(0)]  # Every kernel starts with a lock and a workspace, which these lack.
        for name, kind in types.items():
            value = given.arguments[name]
            if name in tensors:
                arguments += _memref(self.memory.lend(1 + tensors.index(name), value.data_ptr(), _span_bytes(value)))
            else:
                arguments.append(_SCALARS[kind](value))
        self.stray.tensor = self.bad_slices.value = self.most_padding.value = 0
        for program in range(launch.programs):
            self.memory.free_buffers()
            function(*arguments, launch.programs, 1, 1, program, 0, 0)
            if fault := self._fault(tensors, launch):
                raise IndexError(f"program {program} of {launch.kernel.__name__} {fault}")

    def _fault(self, tensors: list[str], launch: Launch) -> str | None:
        if self.bad_slices.value:
            return "takes a slice that is not in its tile"
        if self.most_padding.value > _MOST_PADDING_BYTES:
            return f"masks the first {self.most_padding.value} bytes of a row, which an NPU's copy cannot skip"
        if not self.stray.tensor:
            return None
        action = "writes" if self.stray.writes else "reads"
        if not 1 <= self.stray.tensor <= len(tensors):
            return f"{action} far from every tensor"
        name = tensors[self.stray.tensor - 1]
        tensor = launch.arguments[name]
        place, span = self.stray.offset // tensor.itemsize, _span_bytes(tensor) // tensor.itemsize
        return f"{action} element {place} of `{name}`, which has {span}"

    def _function(self, name: str, kernel: CompiledKernel) -> Callable[..., None]:
        linalg = re.sub(r" \{tt\.[^}]*\}", "", kernel.asm["ttadapter"])  # Many kernels differ only in these hints.
        if linalg not in self.functions:
            stem = self.folder.absolute() / f"{name}-{kernel.hash[:8]}"
            stem.with_suffix(".ttadapter").write_text(kernel.asm["ttadapter"])
            library = stem.with_suffix(".so")
            lowering.build_kernel(linalg, self.library, library)
            self.functions[linalg] = ctypes.CDLL(str(library))[name]
            library.unlink()
        return self.functions[linalg]


def _memref(address: int) -> list[ctypes.c_int64]:
    """Its two pointers, its offset, its size and its stride. The kernel casts it to another shape before any use."""
    return [ctypes.c_int64(field) for field in (address, address, 0, 0, 1)]


def _span_bytes(tensor: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0
