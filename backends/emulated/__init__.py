"""The GPU kernels and their launch code, unchanged, on CPU tensors. They show what is right, never how fast."""

import os
import platform
import shlex
import shutil
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from accelops.extend import Plan, Tensors

from ..runtime._gpu import Gpu
from ..runtime._library import Call, Library

_DEVICE = threading.RLock()  # an emulator runs one launch at a time


class _Poisoning(Library):
    """Outputs and workspace start as NaN, so that what a kernel leaves unwritten shows."""

    def workspace(self, size: int, device: torch.device) -> Tensor:
        return super().workspace(size, device).fill_(255)

    def launch(self, plan: Plan, tensors: Tensors, *arguments: Any, **named: Any) -> Call:
        for output in tensors[len(plan.inputs) :]:
            if output is not None and output.is_floating_point():
                output.fill_(torch.nan)
        return super().launch(plan, tensors, *arguments, **named)


class _Emulated(Gpu):
    name: str
    warp: int
    headers: str  # the vendor's own, among the sources
    device = torch.device("cpu")
    automatic = False
    execution = "emulated"

    def __init__(self, library: Path | None = None) -> None:
        self._path = library
        self._library: Library | None = None

    def probe(self) -> str | None:
        if platform.machine() not in ("x86_64", "aarch64"):
            return f"the emulator runs on x86-64 and aarch64, not on {platform.machine()}"
        compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
        return None if shutil.which(compiler) else f"it is built on first use, and {compiler} is missing; set CXX"

    def library(self, device: torch.device) -> Library:
        with _DEVICE:
            if self._library is None:
                self._library = _Poisoning(self._path or next(iter(self.build([]))))
            return self._library

    def build(self, architectures: Sequence[str]) -> dict[Path, dict[str, object]]:
        from ..builder._cache import described  # ninja is slow to import
        from ._target import target

        if architectures:
            raise ValueError(f"{self.name} is built for this node; leave out --arch")
        return described([target(self.name, self.warp, self.headers)])

    def current(self, device: torch.device) -> AbstractContextManager[object]:
        return _DEVICE

    def stream(self, device: torch.device) -> int:
        return 0

    def describe(self, device: torch.device) -> dict[str, str | None]:
        return {"device_name": f"no GPU: warps of {self.warp} fibers", **self.library(device).describe()}


class CudaEmulated(_Emulated):
    name, warp, headers = "cuda-emulated", 32, "csrc_cuda/nvidia"


class RocmEmulated(_Emulated):
    name, warp, headers = "rocm-emulated", 64, "csrc_hip"
