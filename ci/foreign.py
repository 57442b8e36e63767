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

from accelops import _backend
from accelops.cli._main import main
from accelops_backends.cpu import Cpu
from accelops_backends.emulated import CudaEmulated
from accelops_backends.native import _build, _store
from accelops_backends.native._library import MAX_TENSORS, Call, Library

COMPILER = "aarch64-linux-gnu-g++"


class Foreign(Library):
    def __init__(self, path: Path) -> None:
        self.path, self.manifest, self.symbols = path, _store.manifest(path), self
        assert self.manifest["machine"] == "aarch64"
        (server := Path(sys.argv[1], "server")).parent.mkdir(parents=True, exist_ok=True)
        source = Path(__file__).with_suffix(".cpp")
        subprocess.run([COMPILER, "-std=c++17", "-O1", _build.ABI, source, "-o", server], check=True)
        qemu = "qemu-aarch64", "-cpu", "cortex-a72", "-L", "/usr/aarch64-linux-gnu"  # no extension past ARMv8.0
        self.process: Any = subprocess.Popen([*qemu, server, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __getattr__(self, symbol: str) -> Any:
        return partial(self.exchange, symbol)

    def launch(self, plan: Any, tensors: Sequence[Tensor | None], *arguments: Any, **named: Any) -> Call:
        self.tensors = [*tensors, *[None] * (MAX_TENSORS - len(tensors))]
        return super().launch(plan, tensors, *arguments, **named)

    def exchange(self, symbol: str, reference: Any) -> int:
        call, requests, answers = reference._obj, self.process.stdin, self.process.stdout
        storages = [tensor.untyped_storage() for tensor in self.tensors if tensor is not None]
        memories = [(ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()) for storage in storages]
        requests.write(struct.pack("64s", symbol.encode()))
        for t in self.tensors:
            extent = (0, 0) if t is None else (t.untyped_storage().nbytes(), t.storage_offset() * t.itemsize)
            requests.write(struct.pack("2q", *extent))
        requests.writelines([call, ctypes.string_at(call.integers, 8 * call.integer_count), *memories])
        requests.flush()
        (status,) = struct.unpack("q", answers.read(8))
        answers.readinto(call)
        call.message = answers.read(256).rstrip(b"\0")
        for memory in memories:
            answers.readinto(memory)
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
    _backend.AVAILABLE |= {backend.name: backend for backend in (Neon(), Lowered(), Fibers())}
    sys.exit(main(sys.argv[2:]))
