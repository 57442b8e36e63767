"""The SIMD kernels of `csrc_cpu`, in the best instruction set that this processor has."""

import ctypes
import os
import platform
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch

from accelops.extend import Backend, Plan, Tensors

from ..runtime import _store
from ..runtime._library import Library, first_that_opens

_INSTRUCTION_SETS = "avx512", "avx2", "neon", "baseline"  # best first; the last one built runs anywhere
_REMEDY = "run `accelops build cpu`, with a C++17 compiler on the PATH"


class Cpu(Backend):
    name = "cpu"
    device = torch.device("cpu")
    automatic = True

    def __init__(self, directory: Path = Path(__file__).parent, isa: str | None = None) -> None:
        self._directory = directory
        self._requested = isa or os.environ.get("ACCELOPS_CPU_ISA", "").strip().lower()

    @cached_property
    def _built(self) -> dict[str, list[Path]]:
        paths = _store.libraries(self._directory, "cpu_*")
        found = {isa: [path for path in paths if path.stem.endswith(f"_{isa}")] for isa in _INSTRUCTION_SETS}
        return {isa: each for isa, each in found.items() if each}

    def probe(self) -> str | None:
        if not (_store.installed(self._directory, "cpu_*") or self._built):
            return f"{self._directory} holds no library; {_REMEDY}"
        if self._requested and self._requested not in self._built:
            return f"ACCELOPS_CPU_ISA is {self._requested!r}; unset it, or choose one of {', '.join(self._built)}"
        return None

    def unfit(self, device: torch.device) -> str | None:
        """An instruction set that was asked for is not given up."""
        try:
            _ = self.library
        except RuntimeError as error:
            return None if self._requested else str(error)
        return None

    def diagnose(self) -> list[str]:
        if reason := self.probe():
            return [reason]
        return [f"{fault}; {_REMEDY}" for paths in self._built.values() for fault in _store.faults(paths[:1])]

    def build(self, architectures: Sequence[str]) -> dict[Path, dict[str, object]]:
        from ..builder import _build, _cache  # ninja is slow to import

        builds = [_build.cpu_targets(machine) for machine in architectures] or [_build.cpu_targets()]
        return {path: facts for targets in builds for path, facts in _cache.described(targets).items()}

    def _open(self, isa: str) -> Library:
        return first_that_opens(self._built[isa], Library, f"the CPU's {isa} library is unusable; {_REMEDY}")

    @cached_property
    def runnable(self) -> list[str]:
        """The instruction sets that are built and that this processor has, best first."""
        supports = self._open([*self._built][-1]).symbols.accelops_cpu_supports
        return [isa for isa in self._built if supports(isa.encode())]

    @cached_property
    def isa(self) -> str:
        if not self.runnable:
            raise RuntimeError(f"no library in {self._directory} fits this processor; {_REMEDY}")
        if self._requested and self._requested not in self.runnable:
            raise RuntimeError(
                f"ACCELOPS_CPU_ISA is {self._requested!r}, which this processor lacks; "
                f"unset it, or choose one of {', '.join(self.runnable)}"
            )
        return self._requested or self.runnable[0]

    @cached_property
    def library(self) -> Library:
        return self._open(self.isa)

    def describe(self, device: torch.device) -> dict[str, str | None]:
        model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        return {"device_name": model[1] if model else platform.machine(), "isa": self.isa, **self.library.describe()}

    def load_from_cache(self) -> int:
        """`accelops bench` times this. It returns the bytes that were loaded."""
        function = self.library.symbols.accelops_cpu_load_from_cache
        function.restype = ctypes.c_int64
        return int(function(torch.get_num_threads()))

    def supports(self, plan: Plan) -> bool:
        return self.library.has(plan.kernel)

    def run(self, plan: Plan, inputs: Tensors) -> tuple[Tensors, str]:
        outputs = plan.allocate()
        call = self.library.launch(plan, [*inputs, *outputs], torch.get_num_threads())
        return outputs, call.message.decode()
