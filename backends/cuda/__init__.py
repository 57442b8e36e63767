"""The kernels of `csrc_cuda` on NVIDIA's GPUs."""

import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch

from ..native._hardware import Hardware

_OLDEST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA


class Cuda(Hardware):
    name, vendor, toolkit = "cuda", "NVIDIA", "CUDA"

    def __init__(self, directory: Path = Path(__file__).parent) -> None:
        super().__init__(directory)

    def toolchain(self) -> ModuleType:
        from ..native import _nvcc

        return _nvcc

    def torch_runtime(self) -> str | None:
        return torch.version.cuda

    def absence(self) -> str | None:
        # torch counts through NVML, which starts no context; but for a slice of a GPU it would ask the runtime.
        sliced = os.environ.get("CUDA_VISIBLE_DEVICES", "").startswith("MIG-")
        return None if sliced or torch.cuda.device_count() else "torch sees no NVIDIA GPU"

    def architecture(self, device: torch.device) -> str:
        return "sm_{}{}".format(*torch.cuda.get_device_capability(device))

    def misfit(self, runtime: str, architectures: Sequence[str], device: torch.device) -> str | None:
        major, minor = torch.cuda.get_device_capability(device)
        for kind, _, number in (name.partition("_") for name in architectures):
            if int(number) <= 10 * major + minor and (kind == "compute" or int(number) // 10 == major):
                return None
        return f"it has code for {', '.join(architectures)} only"

    def remedy(self, device: torch.device | None) -> str:
        listed = " --arch {}.{}".format(*torch.cuda.get_device_capability(device)) if device else ""
        return f"run `accelops build cuda{listed}`, with CUDA_HOME at a toolkit that the driver runs"

    def driver_trouble(self) -> str | None:
        with warnings.catch_warnings(record=True):  # torch's own, about the same
            trouble = super().driver_trouble()
        version = re.match(r"(\d+)\.[\d.]+", self.toolchain().query("driver_version"))
        oldest = _OLDEST_DRIVER.get(int(str(torch.version.cuda).partition(".")[0]), 0)
        if trouble and version and int(version[1]) < oldest:  # a compatibility package may stand in for an old one
            return (
                f"NVIDIA's driver {version[0]} is too old for torch's CUDA {torch.version.cuda}; "
                f"update it to {oldest} or later, or use a torch that is built for an older CUDA"
            )
        return trouble

    def driver(self, version: int) -> str:
        return f"driver for CUDA {version // 1000}.{version % 1000 // 10}"
