"""The kernels of `csrc_cuda` on NVIDIA's GPUs."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch

from ..runtime import _nvidia
from ..runtime._hardware import Hardware


class Cuda(Hardware):
    name = "cuda"
    vendor = "NVIDIA"
    toolkit = runtime = "CUDA"

    def __init__(self, directory: Path = Path(__file__).parent) -> None:
        super().__init__(directory)

    def toolchain(self) -> ModuleType:
        from ..builder import _nvcc

        return _nvcc

    def diagnose(self) -> list[str]:
        failure = _nvidia.failure()
        return [failure] if failure else super().diagnose()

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
        with warnings.catch_warnings(record=True):  # torch warns of the same trouble.
            trouble = super().driver_trouble()
        version = _nvidia.driver_version()
        cuda = str(torch.version.cuda)
        if trouble and _nvidia.too_old(version, cuda):  # A compatibility package may stand in for an old driver.
            return (
                f"NVIDIA's driver {version} is too old for torch's CUDA {cuda}; "
                f"update it to {_nvidia.oldest_driver(cuda)} or later, or use a torch that is built for an older CUDA"
            )
        return trouble

    def driver(self, version: int) -> str:
        return f"driver for CUDA {version // 1000}.{version % 1000 // 10}"
