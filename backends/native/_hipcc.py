"""Building `csrc_cuda` for AMD's GPUs. The headers of `csrc_hip` stand in for CUDA's, so no source is rewritten."""

import re
from collections.abc import Sequence

from . import _kfd
from ._build import ABI, Target, find_tools, gpu_sources, host_compiler, listed, output, versions
from ._store import SOURCES

_DEFAULT = {"gfx908": 5, "gfx90a": 5, "gfx1030": 5, "gfx942": 6, "gfx1100": 6}  # each from that ROCm on
FLAGS = [
    *["-std=c++17", "-O3", "-ffp-contract=off", "-munsafe-fp-atomics", "-fPIC", "-fvisibility=hidden", "-Wall"],
    ABI,
    f"-I{SOURCES / 'csrc_hip'}",
]
present = _kfd.architectures


def compilers() -> list[str]:
    return find_tools("hipcc", "ROCM_PATH", versions("/opt/rocm", 5))


def target(asked: Sequence[str] = (), flags: Sequence[str] = (), compiler: str = "", devices: bool = True) -> Target:
    if not (path := compiler or next(iter(compilers()), "")):
        raise RuntimeError("hipcc is not on the PATH; install it, or set ROCM_PATH to its toolkit's folder")
    hipcc = ["env", "HIP_PLATFORM=amd", path]  # it would hand over to nvcc wherever that is installed
    if not (version := re.search(r"HIP version: ((\d+)\.\d+).*", output(*hipcc, "--offload-arch=gfx90a", "--version"))):
        raise RuntimeError(f"{path} does not tell its HIP version; set ROCM_PATH to a whole install of ROCm")
    default = [name for name, first in _DEFAULT.items() if int(version[2]) >= first]
    origin, words = ("--arch", asked) if asked else ("PYTORCH_ROCM_ARCH", listed("PYTORCH_ROCM_ARCH"))
    architectures = sorted(words or (devices and present()) or default)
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
