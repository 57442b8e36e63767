"""Building `csrc_cuda` for AMD's GPUs. The headers of `csrc_hip` stand in for CUDA's, so no source is rewritten."""

import re
import subprocess
from collections.abc import Sequence

from . import _kfd
from ._build import ABI, SOURCES, Target, find_tool, gpu_sources, host_compiler, listed

_DEFAULT = {"gfx908": 5, "gfx90a": 5, "gfx1030": 5, "gfx942": 6, "gfx1100": 6}  # each from that ROCm on
FLAGS = [
    *["-std=c++17", "-O3", "-ffp-contract=off", "-munsafe-fp-atomics", "-fPIC", "-fvisibility=hidden", "-Wall"],
    ABI,
    f"-I{SOURCES / 'csrc_hip'}",
]
present = _kfd.architectures


def target(flags: Sequence[str] = ()) -> Target:
    path = find_tool("hipcc", "ROCM_PATH", "/opt/rocm")
    hipcc = ["env", "HIP_PLATFORM=amd", path]  # it would hand over to nvcc wherever that is installed
    about = subprocess.run([*hipcc, "--offload-arch=gfx90a", "--version"], capture_output=True, text=True, check=False)
    if not (version := re.search(r"HIP version: ((\d+)\.\d+)", about.stdout)):
        raise RuntimeError(f"{path} does not tell its HIP version; set ROCM_PATH to a whole install of ROCm")
    default = [name for name, first in _DEFAULT.items() if int(version[2]) >= first]
    architectures = listed("PYTORCH_ROCM_ARCH") or present() or default
    for name in architectures:
        if not re.fullmatch(r"gfx[0-9a-f]{3,4}(:\w+[+-])*", name):
            raise RuntimeError(f"PYTORCH_ROCM_ARCH has {name!r}; list architectures, as in 'gfx90a;gfx942'")
    compiler = [*hipcc, *FLAGS, *(f"--offload-arch={name}" for name in architectures), *flags]
    # It is linked to no runtime: the loader binds it to torch's, whose streams it must share.
    return Target(
        f"libaccelops_rocm{version[2]}.so",
        dict.fromkeys(gpu_sources(), compiler),
        host_compiler(),
        "a hipcc that knows these architectures (set ROCM_PATH, or PYTORCH_ROCM_ARCH)",
        {"runtime": version[1], "architectures": architectures},
    )
