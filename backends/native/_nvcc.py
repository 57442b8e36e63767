"""Building `csrc_cuda` for NVIDIA's GPUs."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ._build import ABI, SOURCES, Target, find_tool, gpu_sources, listed

_DEFAULT = 70, 75, 80, 90, 100, 120  # code for x.0 runs on every x.y
_NAMED = {  # as torch.utils.cpp_extension reads them
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}
_FLAGS = "-std=c++17 -O3 -fmad=false -Xcompiler=-fPIC,-fvisibility=hidden -Wno-deprecated-gpu-targets"


def _output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def present() -> list[int]:
    """The compute capabilities of this machine's GPUs, as 90 for 9.0."""
    if not shutil.which("nvidia-smi"):
        return []
    lines = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return sorted({int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", lines, re.MULTILINE)})


def _architectures(supported: Sequence[int], nvcc: str) -> list[str]:
    """Each is `sm_90` for machine code, or `compute_90` for PTX, which the driver compiles for any later GPU."""
    entries = [entry for word in listed("TORCH_CUDA_ARCH_LIST") for entry in _NAMED.get(word, word).split()]
    wanted = []
    for entry in entries:
        if not (parts := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)):
            raise RuntimeError(f"TORCH_CUDA_ARCH_LIST has {entry!r}; list compute capabilities, as in '8.0 9.0+PTX'")
        wanted += [(kind, int(parts[1] + parts[2])) for kind in ("sm", "compute")[: 1 + bool(parts[3])]]
    if not entries:
        numbers = present() or [number for number in _DEFAULT if number in supported]
        wanted = [("sm", number) for number in numbers if number in supported or number < min(supported)]
        wanted.append(("compute", max(number for number in supported if number <= max(*numbers, min(supported)))))
    for _, number in wanted:
        if number not in supported:
            raise RuntimeError(
                f"{nvcc} cannot build for compute capability {number / 10}; set CUDA_HOME to a toolkit that can "
                "(CUDA 12 for a V100), or leave it out of TORCH_CUDA_ARCH_LIST"
            )
    return [f"{kind}_{number}" for kind, number in dict.fromkeys(wanted)]


def target(flags: Sequence[str] = ()) -> Target:
    nvcc = find_tool("nvcc", "CUDA_HOME", "/usr/local/cuda")
    release = re.search(r"release ((\d+)\.\d+)", _output(nvcc, "--version"))
    if not release or int(release[2]) < 12:
        raise RuntimeError(f"{nvcc} is not from CUDA 12 or later; set CUDA_HOME to a toolkit that is")
    supported = [int(number) for number in re.findall(r"compute_(\d+)\b", _output(nvcc, "--list-gpu-arch"))]
    architectures = _architectures(supported, nvcc)
    codes = [f"-gencode=arch=compute_{each.partition('_')[2]},code={each}" for each in architectures]
    compiler = [nvcc, *_FLAGS.split(), ABI, f"-I{SOURCES / 'csrc_cuda/nvidia'}", *codes, *flags]
    # Our own, hidden runtime shares the driver's contexts and streams with torch's, whatever version that is.
    linker = [nvcc, "-cudart=static", "--no-device-link", "-Xlinker=--exclude-libs,ALL", "-Wno-deprecated-gpu-targets"]
    return Target(
        f"libaccelops_cuda{release[2]}.so",
        dict.fromkeys(gpu_sources(), compiler),
        [*linker, f"-L{Path(nvcc).parent.parent / 'lib'}"],  # where pip's toolkit has it
        "an nvcc that accepts this machine's C++ compiler (set CUDA_HOME, or NVCC_CCBIN)",
        {"runtime": release[1], "architectures": architectures},
    )
