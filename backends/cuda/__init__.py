"""The kernels of `csrc_cuda` on NVIDIA's GPUs."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from ..native._hardware import Hardware


class Cuda(Hardware):
    name = "cuda"

    def __init__(self, directory: Path = Path(__file__).parent) -> None:
        super().__init__(directory)

    def absence(self) -> str | None:
        if not torch.version.cuda:
            return f"torch {torch.__version__} is not a CUDA build"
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
        listed = " TORCH_CUDA_ARCH_LIST={}.{}".format(*torch.cuda.get_device_capability(device)) if device else ""
        return f"reinstall accelops with ACCELOPS_BUILD=cuda{listed}, and CUDA_HOME at a toolkit that the driver runs"

    def driver(self, version: int) -> str:
        return f"driver for CUDA {version // 1000}.{version % 1000 // 10}"
