"""Building `csrc_cuda` for AMD's GPUs. The headers of `csrc_hip` stand in for CUDA's, so no source is rewritten."""

import re
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..runtime import _kfd
from . import _toolkits
from ._build import Target, gpu_sources, host_compiler, includes
from ._toolkits import listed, output

_INSTINCT = "gfx908", "gfx90a", "gfx942", "gfx950"
_RADEON = "gfx1030", "gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200", "gfx1201"
_DEFAULT = *_INSTINCT, *_RADEON  # A build has those that its compiler knows.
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
    raise RuntimeError("neither hipcc nor amdclang++ is on the PATH; install ROCm, or set ROCM_PATH to its folder")


def candidates(asked: Sequence[str] = (), flags: Sequence[str] = (), for_this_machine: bool = True) -> list[Target]:
    """One for each toolkit. Those with torch's HIP come first, since torch can load no other."""
    homes = [*_toolkits.from_pip("_rocm_sdk_devel"), *_toolkits.from_pip("_rocm_sdk_core")]
    homes += _toolkits.versions("/opt/rocm", oldest=5)
    gpus = _kfd.architectures() if for_this_machine and present() else []
    tools = _toolkits.find_tools(["hipcc", "amdclang++"], "ROCM_PATH", homes)
    found = _toolkits.usable(tools, partial(_target, asked=asked, flags=flags, gpus=gpus))
    return sorted(found, key=lambda each: each.manifest["runtime"].partition(".")[0] != _torchs_hip())


def _driver(path: str) -> list[str]:
    """The start of a command that compiles HIP."""
    if Path(path).name == "hipcc":
        return ["env", "HIP_PLATFORM=amd", path]  # It would hand over to nvcc wherever that is installed.
    # Clang searches its ROCm's headers last, so the distribution's own HIP would win. It may lie in lib/llvm/bin.
    homes = [home for home in Path(path).parents[1:4] if (home / "include/hip").is_dir() and home != Path("/usr")]
    return [path, "-xhip", *([f"--rocm-path={homes[0]}", f"-isystem{homes[0]}/include"] if homes else [])]


def _version(path: str) -> str:
    """That of HIP, as in "6.4.43482". Only hipcc tells it, so amdclang++ is made to read the header."""
    command = [*_driver(path), "--offload-arch=gfx90a"]
    if Path(path).name == "hipcc":
        found = re.findall(r"HIP version: (\d+\.\d+.*)", output(*command, "--version"))[:1]
    else:
        macros = output(*command, "--cuda-host-only", "-E", "-dM", "-include", "hip/hip_version.h", "/dev/null")
        found = [number for _, number in sorted(re.findall(r"#define HIP_VERSION_(MAJOR|MINOR|PATCH) (\d+)", macros))]
    if not found:
        raise RuntimeError(f"{path} does not tell its HIP version; set ROCM_PATH to a whole install of ROCm")
    return ".".join(found)


def _known(path: str) -> list[str]:
    """The default architectures for which it has both a code generator and a device library."""
    command = [*_driver(path), "-xhip", "--cuda-device-only", "-nogpuinc", "-E", "/dev/null"]
    known = [
        name
        for name in _DEFAULT
        if subprocess.run([*command, f"--offload-arch={name}"], capture_output=True, check=False).returncode == 0
    ]
    if not known:
        raise RuntimeError(f"{path} can build for none of {', '.join(_DEFAULT)}; install ROCm's device libraries")
    return known


def _target(path: str, asked: Sequence[str], flags: Sequence[str], gpus: Sequence[str]) -> Target:
    version = _version(path)
    major, minor = re.findall(r"\d+", version)[:2]
    origin, words = ("--arch", asked) if asked else ("PYTORCH_ROCM_ARCH", listed("PYTORCH_ROCM_ARCH"))
    architectures = sorted(words or gpus or _known(path))
    for name in architectures:
        if not re.fullmatch(r"gfx[0-9a-f]{3,4}(:\w+[+-])*", name):
            raise RuntimeError(f"{origin} has {name!r}; list architectures, as in 'gfx90a;gfx942'")
    command = [*_driver(path), *FLAGS, *(f"--offload-arch={name}" for name in architectures), *flags]
    # It is linked to no runtime: the loader binds it to torch's, whose streams it must share.
    return Target(
        f"libaccelops_rocm{major}.so",
        dict.fromkeys(gpu_sources(), command),
        host_compiler(),
        "a ROCm that knows these architectures (set ROCM_PATH, or PYTORCH_ROCM_ARCH)",
        {
            "compiler": f"{Path(path).name} of HIP {version}",
            "runtime": f"{major}.{minor}",
            "architectures": architectures,
        },
    )
