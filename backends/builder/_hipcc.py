"""Building `csrc_cuda` for AMD's GPUs. The headers of `csrc_hip` stand in for CUDA's, so no source is rewritten."""

import re
import sys
from collections.abc import Sequence
from functools import partial

from ..runtime import _kfd
from . import _toolkits
from ._build import Target, gpu_sources, host_compiler, includes
from ._toolkits import listed, output

_DEFAULT = {"gfx908": 5, "gfx90a": 5, "gfx1030": 5, "gfx942": 6, "gfx1100": 6}  # each from that ROCm on
#: Our kernels get the first of these, and in its place a user's get the second. nvcc includes its runtime unasked.
OWN_FLAGS = ["-ffp-contract=off", "-Wall", *includes("csrc_hip", "csrc_cuda/include")]
USER_FLAGS = [*includes("csrc_hip"), "-include", "cuda_runtime.h"]
FLAGS = ["-std=c++17", "-O3", "-munsafe-fp-atomics", "-fPIC", "-fvisibility=hidden", *OWN_FLAGS]


def present() -> bool:
    return _kfd.present(torch_has_rocm=_torchs_hip() is not None)


def _torchs_hip() -> str | None:
    """The major version of torch's HIP. An install reads it from torch's file, since it cannot import torch."""
    if torch := sys.modules.get("torch"):
        return str(torch.version.hip).partition(".")[0] if torch.version.hip else None
    for path in _toolkits.from_pip("torch/version.py")[:1]:
        if version := re.search(r"^hip\b.*= *['\"](\d+)", path.read_text(encoding="utf-8"), re.MULTILINE):
            return version[1]
    return None


def target(asked: Sequence[str] = (), flags: Sequence[str] = ()) -> Target:
    """With the toolkit that suits this machine best."""
    if found := candidates(asked, flags):
        return found[0]
    raise RuntimeError("hipcc is not on the PATH; install it, or set ROCM_PATH to its toolkit's folder")


def candidates(asked: Sequence[str] = (), flags: Sequence[str] = (), for_this_machine: bool = True) -> list[Target]:
    """One for each toolkit. Those with torch's HIP come first, since torch can load no other."""
    homes = [*_toolkits.from_pip("_rocm_sdk_devel"), *_toolkits.from_pip("_rocm_sdk_core")]
    homes += _toolkits.versions("/opt/rocm", oldest=5)
    gpus = _kfd.architectures() if for_this_machine and present() else []
    tools = _toolkits.find_tools("hipcc", "ROCM_PATH", homes)
    found = _toolkits.usable(tools, partial(_target, asked=asked, flags=flags, gpus=gpus))
    return sorted(found, key=lambda each: each.manifest["runtime"].partition(".")[0] != _torchs_hip())


def _target(path: str, asked: Sequence[str], flags: Sequence[str], gpus: Sequence[str]) -> Target:
    hipcc = ["env", "HIP_PLATFORM=amd", path]  # it would hand over to nvcc wherever that is installed
    if not (version := re.search(r"HIP version: ((\d+)\.\d+).*", output(*hipcc, "--offload-arch=gfx90a", "--version"))):
        raise RuntimeError(f"{path} does not tell its HIP version; set ROCM_PATH to a whole install of ROCm")
    default = [name for name, first in _DEFAULT.items() if int(version[2]) >= first]
    origin, words = ("--arch", asked) if asked else ("PYTORCH_ROCM_ARCH", listed("PYTORCH_ROCM_ARCH"))
    architectures = sorted(words or gpus or default)
    for name in architectures:
        if not re.fullmatch(r"gfx[0-9a-f]{3,4}(:\w+[+-])*", name):
            raise RuntimeError(f"{origin} has {name!r}; list architectures, as in 'gfx90a;gfx942'")
    command = [*hipcc, *FLAGS, *(f"--offload-arch={name}" for name in architectures), *flags]
    # It is linked to no runtime: the loader binds it to torch's, whose streams it must share.
    return Target(
        f"libaccelops_rocm{version[2]}.so",
        dict.fromkeys(gpu_sources(), command),
        host_compiler(),
        "a hipcc that knows these architectures (set ROCM_PATH, or PYTORCH_ROCM_ARCH)",
        {"compiler": version[0], "runtime": version[1], "architectures": architectures},
    )
