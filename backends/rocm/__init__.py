"""The kernels of `csrc_cuda`, hipified by `csrc_hip`, on AMD's GPUs."""

import ctypes
import os
import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch

from ..runtime import _kfd
from ..runtime._hardware import Hardware

_FILTERS = "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"


class Rocm(Hardware):
    name = "rocm"
    vendor = "AMD"
    toolkit = "ROCm"
    runtime = "HIP"

    def __init__(self, directory: Path = Path(__file__).parent) -> None:
        super().__init__(directory)

    def toolchain(self) -> ModuleType:
        from ..builder import _hipcc

        return _hipcc

    def torch_runtime(self) -> str | None:
        return torch.version.hip

    def absence(self) -> str | None:
        if not (_kfd.architectures() and os.access("/dev/kfd", os.R_OK | os.W_OK)):
            return "this process may use no AMD GPU; if the node has one, get access to /dev/kfd"
        variable = next((name for name in _FILTERS if name in os.environ), "")
        return f"{variable} hides every GPU" if os.environ.get(variable) in ("", "-1") else None

    def architecture(self, device: torch.device) -> str:
        return str(torch.cuda.get_device_properties(device).gcnArchName)

    def misfit(self, runtime: str, architectures: Sequence[str], device: torch.device) -> str | None:
        """HIP may end the process over either of these, so it is not asked."""
        if runtime.partition(".")[0] != _major():
            return f"it was built with HIP {runtime}, and torch runs on HIP {torch.version.hip}"
        features = set(self.architecture(device).split(":"))  # as in gfx90a:sramecc+:xnack-
        if any(features.issuperset(name.split(":")) for name in architectures):
            return None
        return f"it has code for {', '.join(architectures)} only"

    def remedy(self, device: torch.device | None) -> str:
        listed = f" --arch {self.architecture(device).partition(':')[0]}" if device else ""
        release = getattr(torch.version, "rocm", None)  # ROCm's number is not HIP's: ROCm 10 has HIP 7.
        example = f", such as ROCm {release}" if release else ""
        return f"run `accelops build rocm{listed}`, with ROCM_PATH at a ROCm that has HIP {_major()}.x{example}"

    def share_runtime(self) -> None:
        """The library names no runtime, so it binds to the one that is made global here: a second would not know
        torch's streams."""
        loaded = set(re.findall(r"/.*/libamdhip64[^/\n]*$", Path("/proc/self/maps").read_text(), re.MULTILINE))
        if len(loaded) != 1:
            raise RuntimeError(f"this process has {len(loaded)} HIP runtimes, not just torch's: {sorted(loaded)}")
        ctypes.CDLL(loaded.pop(), os.RTLD_NOLOAD | os.RTLD_GLOBAL)

    def driver(self, version: int) -> str:
        return f"HIP {version // 10_000_000}.{version // 100_000 % 100}"


def _major() -> str:
    return str(torch.version.hip).partition(".")[0]
