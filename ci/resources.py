"""Build the GPU kernels with a real compiler, and fail on a spill or on vector accesses that have gone missing.

python ci/resources.py cuda|rocm|hip-headers DIRECTORY, with the architectures in the usual variables.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from backends.builder import _build, _hipcc, _nvcc, _toolkits

# The accesses, with their widths in bytes, that each tuned kernel must have. Tiles take half types a span at a time.
_REQUIRED = {
    r"(Sample|GatherLists|Band|Narrow)<.*Vectors<": "load16 store16",
    r"(TapGradients|BandGradient)<.*Vectors<": "load16",
    r"Scatter<.*Vectors<float": "load16",
    r"Scatter<.*Vectors<B?Float16": "load8",
    r"(TiledVolume|TiledGather|TileFilter|StripFilter)<": "load16 store16 tile16",
    r"(TilePartials|StripPartials)<": "load16 tile16",
    r"(TiledVolume|TiledGather|TileFilter|TilePartials)<float": "load8",
}
_KINDS = {"ld.global": "load", "st.global": "store", "st.shared": "tile"}
_KINDS |= {"global_load": "load", "global_store": "store", "ds_write": "tile", "ds_store": "tile"}


class Kernel(NamedTuple):
    architecture: str
    name: str
    registers: int
    spilled: int  # bytes of each thread's own memory, which also counts arrays that left the registers
    accesses: set[str]


def _name(symbol: str) -> str:
    plain = subprocess.check_output(["c++filt", symbol], text=True)
    return re.sub(r"\w+::|^void |grid_stride<|\s*>\(.*|\s(?=>)", "", plain).strip()


def nvidia(log: str, directory: Path) -> Iterator[Kernel]:
    accesses = {}
    for path in directory.glob("*.ptx"):
        architecture = re.findall(r"\.target (\w+)", text := path.read_text())[0]
        for symbol, body in re.findall(r"\.entry (\w+)(.*?)^}", text, re.DOTALL | re.MULTILINE):
            shapes = re.findall(r"(ld\.global|st\.global|st\.shared)[\w.:]*\.v(\d)\.[a-z](\d+)", body)
            accesses[architecture, symbol] = {f"{_KINDS[kind]}{int(n) * int(bits) // 8}" for kind, n, bits in shapes}
    report = r"entry function '(\w+)' for '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers"
    for symbol, architecture, stack, registers in re.findall(report, log, re.DOTALL):
        yield Kernel(architecture, _name(symbol), int(registers), int(stack), accesses[architecture, symbol])


def amd(log: str, directory: Path) -> Iterator[Kernel]:
    for path in directory.glob("*-amdgcn-*.s"):
        report = r"^(_Z\w+):(.*?); NumVgprs: (\d+).*?; ScratchSize: (\d+)"
        for symbol, body, registers, scratch in re.findall(report, path.read_text(), re.DOTALL | re.MULTILINE):
            shapes = re.findall(r"(global_load|global_store|ds_write|ds_store)_(?:dwordx(\d)|b(\d+))", body)
            accesses = {f"{_KINDS[kind]}{4 * int(words) if words else int(bits) // 8}" for kind, words, bits in shapes}
            yield Kernel(re.findall(r"gfx\w+", path.name)[0], _name(symbol), int(registers), int(scratch), accesses)


def faults(kernels: list[Kernel]) -> Iterator[str]:
    for kernel in kernels:
        if kernel.spilled:
            yield f"{kernel.name} spills {kernel.spilled} bytes on {kernel.architecture}"
        for pattern, required in _REQUIRED.items():
            if re.search(pattern, kernel.name) and (missing := set(required.split()) - kernel.accesses):
                yield f"{kernel.name} has no {' or '.join(sorted(missing))} on {kernel.architecture}"
    for operator in "TiledVolume", "Sample<.*Vectors", "Band<Vectors", "StripFilter":
        if not any(re.search(operator, kernel.name) for kernel in kernels):
            yield f"the compiler's report has no {operator}"


def _with_hip_headers() -> _build.Target:
    """Clang with the headers in HIP_INCLUDE and the bitcode in HIP_DEVICE_LIB_PATH, where there is no whole ROCm."""
    architectures = _toolkits.listed("PYTORCH_ROCM_ARCH")
    clang = [os.environ["HIP_CLANG"], "-xhip", "-nogpuinc", f"-isystem{os.environ['HIP_INCLUDE']}"]
    clang += ["-include__clang_hip_runtime_wrapper.h", "-D__HIP_PLATFORM_AMD__", "-save-temps"]
    compiler = [*clang, *_hipcc.FLAGS, *(f"--offload-arch={name}" for name in architectures)]
    compilers = dict.fromkeys(_build.gpu_sources(), compiler)
    return _build.Target("libaccelops_rocm.so", compilers, _build.host_compiler(), "Clang and HIP's headers", {})


def main(toolchain: str, folder: str) -> int:
    target, parse = {
        "cuda": (lambda: _nvcc.target(flags=["--keep", "--resource-usage", "--Werror=all-warnings"]), nvidia),
        "rocm": (lambda: _hipcc.target(flags=["-save-temps"]), amd),
        "hip-headers": (_with_hip_headers, amd),
    }[toolchain]
    directory = Path(folder).absolute()
    shutil.rmtree(directory, ignore_errors=True)  # a compiler that has nothing to do reports nothing
    directory.mkdir(parents=True)
    with (directory / "log").open("w") as log:
        try:
            _build.build([target()], directory, log)
        except RuntimeError as error:
            print((directory / "log").read_text()[-6000:], error, sep="\n")
            return 1
    kernels = sorted(parse((directory / "log").read_text(), directory))
    table = [f"{k.architecture:8} {k.registers:4} registers {k.spilled:4} spilled  {k.name}\n" for k in kernels]
    (directory / "resources.txt").write_text("".join(table))
    for architecture in dict.fromkeys(kernel.architecture for kernel in kernels):
        registers = [kernel.registers for kernel in kernels if kernel.architecture == architecture]
        print(f"{architecture}: {len(registers)} kernels, compiled only, with at most {max(registers)} registers")
    print(*(found := list(faults(kernels))), f"{len(found)} faults; see {directory / 'resources.txt'}", sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
