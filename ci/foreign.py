"""`accelops verify` on kernels for processors that this machine is not.

python ci/foreign.py DIRECTORY verify --backend NAME

`cpu-aarch64` and `cuda-emulated-aarch64` are cross-compiled, and each call goes to a process under qemu.
`cpu-avx512-lowered` has the 64-byte vectors of the AVX-512 build, in this processor's instructions.
"""

import ctypes
import os
import struct
import subprocess
import sys
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accelops._core import backends
from accelops.cli._main import main
from accelops_backends.builder import _build
from accelops_backends.cpu import Cpu
from accelops_backends.emulated import CudaEmulated
from accelops_backends.runtime import _store
from accelops_backends.runtime._library import Call, Library

COMPILER = "aarch64-linux-gnu-g++"


class Foreign(Library):
    def __init__(self, path: Path) -> None:
        self.path, self.manifest, self.symbols = path, _store.manifest(path), self
        assert self.manifest["machine"] == "aarch64"
        server = Path(sys.argv[1], "server")
        server.parent.mkdir(parents=True, exist_ok=True)
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run([COMPILER, "-std=c++17", "-O1", *_build.includes(), source, "-o", server], check=True)
        qemu = "qemu-aarch64", "-cpu", "cortex-a72", "-L", "/usr/aarch64-linux-gnu"  # no extension past ARMv8.0
        self.process: Any = subprocess.Popen([*qemu, server, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __getattr__(self, symbol: str) -> Any:
        return partial(self.exchange, symbol)

    def has(self, kernel: str) -> bool:
        return f"accelops_{kernel}\0".encode() in self.path.read_bytes()

    def launch(self, plan: Any, tensors: Sequence[Tensor | None], *arguments: Any, **named: Any) -> Call:
        self.tensors = tensors
        return super().launch(plan, tensors, *arguments, **named)

    def send(self, address: Any, size: int) -> None:
        content = ctypes.string_at(address, size) if address else b""
        self.process.stdin.writelines([struct.pack("q", size if address else -1), content])

    def exchange(self, symbol: str, reference: Any) -> int:
        call, answers = reference._obj, self.process.stdout
        self.send(symbol.encode(), len(symbol) + 1)
        self.send(ctypes.addressof(call), ctypes.sizeof(call))
        self.send(call.tensors, call.tensor_count * ctypes.sizeof(call.tensors._type_))
        self.send(call.lengths, call.length_count * 8)
        self.send(call.options, call.option_count * ctypes.sizeof(call.options._type_))
        for option in call.options[: call.option_count]:
            self.send(option.integers, option.count * 8)
            self.send(option.reals, option.count * 8)
            self.send(option.text, option.count)
        storages = [tensor.untyped_storage() for tensor in self.tensors if tensor is not None]
        for storage in storages:
            self.send(ctypes.byref(ctypes.c_int64(storage.data_ptr())), 8)
            self.send(storage.data_ptr(), storage.nbytes())
        self.process.stdin.flush()
        status, call.workspace_bytes, call.tasks, call.passes = struct.unpack("4q", answers.read(32))
        call.message = answers.read(256).rstrip(b"\0")
        for storage in storages:
            answers.readinto((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
        return status


class Neon(Cpu):
    name, isa, automatic, execution = "cpu-aarch64", "neon", False, "emulated"

    @cached_property
    def library(self) -> Library:
        return Foreign(*self.build(["aarch64"]))

    def describe(self, device: torch.device) -> dict[str, str | None]:
        return super().describe(device) | {"device_name": "qemu"}


class Lowered(Cpu):
    name, isa, automatic, execution = "cpu-avx512-lowered", "lowered", False, "emulated"

    @cached_property
    def library(self) -> Library:
        flags = "-DACCELOPS_VECTOR_BYTES=64", "-O1", *_build.AVX2 * ("avx2" in self.runnable)
        return Library(*_build.build([_build.cpu_target("lowered", flags)], Path(sys.argv[1])))


class Fibers(CudaEmulated):
    name = "cuda-emulated-aarch64"

    def library(self, device: torch.device) -> Library:
        if self._library is None:
            os.environ["CXX"] = COMPILER
            self._library = Foreign(*self.build([]))
        return self._library


if __name__ == "__main__":
    backends.AVAILABLE |= {backend.name: backend for backend in (Neon(), Lowered(), Fibers())}
    sys.exit(main(sys.argv[2:]))
