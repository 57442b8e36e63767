"""Building `csrc_cuda` for NVIDIA's GPUs."""

import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from ._build import ABI, Target, find_tools, gpu_sources, listed, output, versions
from ._store import SOURCES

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
_PIP = 'pip install "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"'


def query(field: str) -> str:
    """The driver's answer, with a line for each of this machine's GPUs."""
    return output("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader") if shutil.which("nvidia-smi") else ""


def present() -> list[int]:
    """The compute capabilities of this machine's GPUs, as 90 for 9.0."""
    return sorted({int(a + b) for a, b in re.findall(r"^(\d+)\.(\d)$", query("compute_cap"), re.MULTILINE)})


def compilers() -> list[str]:
    from_pip = [home for folder in sys.path for home in sorted(Path(folder).glob("nvidia/cu[0-9]*"), reverse=True)]
    return find_tools("nvcc", "CUDA_HOME", [*from_pip, *versions("/usr/local/cuda", 12)])


def _architectures(asked: Sequence[str], supported: Sequence[int], nvcc: str, devices: bool) -> list[str]:
    """Each is `sm_90` for machine code, or `compute_90` for PTX, which the driver compiles for any later GPU."""
    origin, words = ("--arch", asked) if asked else ("TORCH_CUDA_ARCH_LIST", listed("TORCH_CUDA_ARCH_LIST"))
    entries = [entry for word in words for entry in _NAMED.get(word, word).split()]
    wanted = []
    for entry in entries:
        if not (parts := re.fullmatch(r"(?:sm_)?(\d+)\.?(\d)[af]?(\+PTX)?", entry)):
            raise RuntimeError(f"{origin} has {entry!r}; list compute capabilities, as in '8.0 9.0+PTX'")
        wanted += [(kind, int(parts[1] + parts[2])) for kind in ("sm", "compute")[: 1 + bool(parts[3])]]
    if not entries:
        numbers = (devices and present()) or [number for number in _DEFAULT if number in supported]
        wanted = [("sm", number) for number in numbers if number in supported or number < min(supported)]
        wanted.append(("compute", max(number for number in supported if number <= max(*numbers, min(supported)))))
    for _, number in wanted:
        if number not in supported:
            raise RuntimeError(
                f"{nvcc} cannot build for compute capability {number / 10}; set CUDA_HOME to a toolkit that can "
                f"(CUDA 12 for a V100), or leave it out of {origin}"
            )
    return [f"{kind}_{number}" for kind, number in sorted(set(wanted), key=lambda each: (each[0] != "sm", each[1]))]


def target(asked: Sequence[str] = (), flags: Sequence[str] = (), compiler: str = "", devices: bool = True) -> Target:
    if not (nvcc := compiler or next(iter(compilers()), "")):
        raise RuntimeError(f"nvcc is not on the PATH; set CUDA_HOME to its toolkit's folder, or run `{_PIP}`")
    release = re.search(r"release ((\d+)\.\d+).*", output(nvcc, "--version"))
    if not release or int(release[2]) < 12:
        raise RuntimeError(f"{nvcc} is not from CUDA 12 or later; set CUDA_HOME to a toolkit that is")
    supported = [int(number) for number in re.findall(r"compute_(\d+)\b", output(nvcc, "--list-gpu-arch"))]
    architectures = _architectures(asked, supported, nvcc, devices)
    codes = [f"-gencode=arch=compute_{each.partition('_')[2]},code={each}" for each in architectures]
    command = [nvcc, *_FLAGS.split(), ABI, f"-I{SOURCES / 'csrc_cuda/nvidia'}", *codes, *flags]
    # Our own, hidden runtime shares the driver's contexts and streams with torch's, whatever version that is.
    linker = [nvcc, "-cudart=static", "--no-device-link", "-Xlinker=--exclude-libs,ALL", "-Wno-deprecated-gpu-targets"]
    return Target(
        f"libaccelops_cuda{release[2]}.so",
        dict.fromkeys(gpu_sources(), command),
        [*linker, f"-L{Path(nvcc).parent.parent / 'lib'}"],  # where pip's toolkit has it
        "an nvcc that accepts this machine's C++ compiler (set CUDA_HOME, or NVCC_CCBIN)",
        {"compiler": f"nvcc {release[0]}", "runtime": release[1], "architectures": architectures},
    )
