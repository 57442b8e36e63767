"""Building `csrc_cuda` for NVIDIA's GPUs."""

import re
import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..runtime import _nvidia
from . import _toolkits
from ._build import Target, gpu_sources, includes
from ._toolkits import listed, output

_DEFAULT = 70, 75, 80, 90, 100, 120  # Code for x.0 runs on every x.y.
_NAMED = {  # as torch.utils.cpp_extension reads them
    "Pascal": "6.0 6.1+PTX",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0 8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0 12.0+PTX",
}
_FLAGS = "-std=c++17 -O3 -Xcompiler=-fPIC,-fvisibility=hidden -Wno-deprecated-gpu-targets"
#: Our kernels get the first of these, and in its place a user's get the second.
OWN_FLAGS = ["-fmad=false", *includes("csrc_cuda/nvidia", "csrc_cuda/include")]
USER_FLAGS = ["--expt-relaxed-constexpr", "--extended-lambda"]
_PIP = 'pip install "cuda-toolkit[nvcc,cudart,cccl,crt,nvvm]==13.0.*"'


def present() -> bool:
    return _nvidia.present()


def target(asked: Sequence[str] = (), flags: Sequence[str] = ()) -> Target:
    """With the toolkit that suits this machine best."""
    if found := candidates(asked, flags):
        return found[0]
    gpus = _nvidia.capabilities()
    if _nvidia.too_old(_nvidia.driver_version(), cuda="13") or (gpus and gpus[0] < 75):
        remedy = "this GPU or its driver needs CUDA 12, so install that toolkit and set CUDA_HOME to its folder"
    else:
        remedy = f"set CUDA_HOME to its toolkit's folder, or run `{_PIP}`"
    raise RuntimeError(f"nvcc is not on the PATH; {remedy}")


def candidates(asked: Sequence[str] = (), flags: Sequence[str] = (), for_this_machine: bool = True) -> list[Target]:
    """One for each toolkit that can build these architectures, the best first."""
    homes = [*_toolkits.from_pip("nvidia/cu[0-9]*"), *_toolkits.versions("/usr/local/cuda", oldest=12)]
    gpus = _nvidia.capabilities() if for_this_machine else []
    driver = _nvidia.driver_version() if for_this_machine else None
    tools = _toolkits.find_tools(["nvcc"], "CUDA_HOME", homes)
    found = _toolkits.usable(tools, partial(_target, asked=asked, flags=flags, gpus=gpus))

    def drawbacks(each: Target) -> tuple[bool, ...]:
        preprocess = [each.linker[0], "-E", "-x", "cu", "/dev/null"]
        refuses_the_host_compiler = subprocess.run(preprocess, capture_output=True, check=False).returncode != 0
        lacks_machine_code = any(f"sm_{gpu}" not in each.manifest["architectures"] for gpu in gpus)
        return refuses_the_host_compiler, _nvidia.too_old(driver, cuda=each.manifest["runtime"]), lacks_machine_code

    return sorted(found, key=drawbacks) if len(found) > 1 else found


def _architectures(asked: Sequence[str], supported: Sequence[int], nvcc: str, gpus: Sequence[int]) -> list[str]:
    """Each is `sm_90` for machine code, or `compute_90` for PTX, which the driver compiles for any later GPU."""
    origin, words = ("--arch", asked) if asked else ("TORCH_CUDA_ARCH_LIST", listed("TORCH_CUDA_ARCH_LIST"))
    entries = [entry for word in words for entry in _NAMED.get(word, word).split()]
    wanted = []
    for entry in entries:
        if not (parts := re.fullmatch(r"(?:sm_)?(\d+)\.?(\d)[af]?(\+PTX)?", entry)):
            raise RuntimeError(f"{origin} has {entry!r}; list compute capabilities, as in '8.0 9.0+PTX'")
        number = int(parts[1] + parts[2])
        wanted.append(("sm", number))
        if parts[3]:
            wanted.append(("compute", number))
    if not entries:
        numbers = gpus or [number for number in _DEFAULT if number in supported]
        # A GPU that is too old for this nvcc is an error below, and one that is too new gets the newest PTX.
        wanted = [("sm", number) for number in numbers if number in supported or number < min(supported)]
        wanted.append(("compute", max(number for number in supported if number <= max(*numbers, min(supported)))))
    for _, number in wanted:
        if number not in supported:
            raise RuntimeError(
                f"{nvcc} cannot build for compute capability {number / 10}; set CUDA_HOME to a toolkit that can "
                f"(CUDA 12 for a V100), or leave it out of {origin}"
            )
    return [f"{kind}_{number}" for kind, number in sorted(set(wanted), key=lambda each: (each[0] != "sm", each[1]))]


def _target(nvcc: str, asked: Sequence[str], flags: Sequence[str], gpus: Sequence[int]) -> Target:
    release = re.search(r"release ((\d+)\.\d+).*", output(nvcc, "--version"))
    if not release or int(release[2]) < 12:
        raise RuntimeError(f"{nvcc} is not from CUDA 12 or later; set CUDA_HOME to a toolkit that is")
    supported = [int(number) for number in re.findall(r"compute_(\d+)\b", output(nvcc, "--list-gpu-arch"))]
    architectures = _architectures(asked, supported, nvcc, gpus)
    codes = [f"-gencode=arch=compute_{each.partition('_')[2]},code={each}" for each in architectures]
    command = [nvcc, *_FLAGS.split(), *OWN_FLAGS, *codes, *flags]
    # Our own, hidden runtime shares the driver's contexts and streams with torch's, whatever version that is.
    linker = [nvcc, "-cudart=static", "--no-device-link", "-Xlinker=--exclude-libs,ALL", "-Wno-deprecated-gpu-targets"]
    return Target(
        f"libaccelops_cuda{release[2]}.so",
        dict.fromkeys(gpu_sources(), command),
        [*linker, f"-L{Path(nvcc).parent.parent / 'lib'}"],  # where pip's toolkit has it
        "an nvcc that accepts this machine's C++ compiler (set CUDA_HOME, or NVCC_CCBIN)",
        {"compiler": f"nvcc {release[0]}", "runtime": release[1], "architectures": architectures},
    )
