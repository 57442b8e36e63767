"""triton-ascend's own pipeline without CANN, as far as the final HIVM, and what a kernel needs of an NPU."""

import math
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import ascendnpuir
from triton.backends import backends
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

TARGET = GPUTarget("npu", "Ascend910B2", 0)  # The A2 and A3 chips all have the same unified buffer.
MOST_PROGRAMS = 65535
_BUFFER = r"pointer_cast\((.*?)\).*: memref<((?:\d+x)*)[a-z]+(\d+),"


def prepare() -> None:
    """Stand in for the two things that triton-ascend asks of CANN: the chip's name, and `hivmc`."""
    folders = Path(__file__).with_name("bin"), Path(ascendnpuir.__file__).with_name("bin")
    os.environ["PATH"] = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
    compiler = backends["ascend"].compiler.add_stages.__globals__  # Triton keeps this module out of sys.modules.
    compiler["NPUUtils"] = lambda: SimpleNamespace(get_arch=lambda: TARGET.arch)
    compiler["subprocess"] = SimpleNamespace(run=_run_without_retries)


def _run_without_retries(command: list[str], **options: bool) -> subprocess.CompletedProcess[bytes]:
    """After an overflow, this bishengir-compile tries again with fewer optimisations. CANN's own copy may not."""
    done = subprocess.run(command, **options)
    if b"overflow" in done.stderr:
        raise RuntimeError(f"{done.stderr.decode()}\n[NOTE] It must fit without a second try.")
    return done


def figures(kernel: CompiledKernel) -> dict[str, int]:
    """The end of the highest buffer that the compiler has placed, and the places that move one element alone."""
    hivm = kernel.asm["npubin"].decode()
    constants = dict(re.findall(r"(%\w+) = arith\.constant (\d+) : i64", hivm))
    ends = []
    for line in re.findall(r"pointer_cast.*address_space<ub>.*", hivm):
        ((addresses, shape, bits),) = re.findall(_BUFFER, line)
        size = math.ceil(math.prod(map(int, shape.split("x")[:-1])) * int(bits) / 8)
        ends += [int(constants[address]) + size for address in addresses.split(", ")]
    (available,) = re.findall(r'"UB_SIZE", (\d+)', hivm)
    return {
        "buffer_bytes": max(ends, default=0),
        "available_bytes": int(available) // 8,
        "scalar_accesses": len(re.findall(r"memref\.(?:load|store) .*address_space<gm>", hivm)),
    }


def faults(kernel: CompiledKernel, needs: dict[str, int]) -> Iterator[str]:
    if needs["buffer_bytes"] > needs["available_bytes"]:
        yield f"needs {needs['buffer_bytes']} bytes of the unified buffer, which has {needs['available_bytes']}"
