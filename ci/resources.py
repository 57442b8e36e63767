"""Compile the GPU kernels with a real compiler, and say what each needs: registers, occupancy, spills and round trips.

python ci/resources.py cuda|rocm DIRECTORY builds the library, for the architectures in the usual variables.
python ci/resources.py sm_90|gfx942|... SOURCE... compiles only those sources' device code, into build/machine.

It fails on a spill to memory, and on vector accesses that have gone missing. On gfx942 it also fails on a spill to
other registers, and on a tuned kernel whose loads are serial.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
from backends.builder import _build, _hipcc, _nvcc  # noqa: E402
from ci.machine import reports, waits  # noqa: E402

# The accesses, with their widths in bytes, that each tuned kernel must have. Tiles take half types a span at a time.
_REQUIRED = {
    r"Sample<.*Tuned<": "load16 store16",
    r"Gradients<.*Tuned<float": "load16",
    r"Gradients<.*Tuned<B?Float16": "load8",
    r"TiledGradients<": "tile16",
    r"Narrow<Vectors<": "load16 store8",
    r"(GatherLists|Band)<.*Vectors<": "load16 store16",
    r"BandGradient<.*Vectors<": "load16",
    r"(TileFilter|StripFilter|StripGradients)<": "load16 store16 tile16",
    r"TilePartials<": "load16 tile16",
    r"BothGradients<|ChannelsLastFilter<float, Stencil<float, 4,": "load16 store16",
    r"(TileFilter|TilePartials)<float": "load8",
    r"Tiled(Volume|Gather)<float": "load16 store16",
    r"Tiled(Volume|Gather)<B?Float16": "load8 store8",
    r"TiledResampling<": "load16 load8",
    r"TiledResampling<.*, 1>": "store16 store8 tile16",
    r"ChannelsLastResampling<|Pointwise<Vectors<": "load16 store16",
    r"FusedTiles<": "tile16",
    r"In(Planes|Columns)<.*Vectors<": "load16 store16",
    r"LookUp<Vectors<float, 4": "load16",
    r"(TileGradients|GatherLevel)<Vectors<float, 4": "load16 store16",
    r"PatchColumns<Vectors<": "load16 store16",
    r"PatchGradients<Vectors<": "load16",
    r"(Divide|Differentiate)<Vectors<float, 4": "load16 store16",
    r"Differentiate<Vectors<B?Float16, 4": "load8 store8",
    r"Matrix(Volume|Gather)<": "",  # They are empty where there are no matrix units.
}
_EXPECTED = (
    *("TiledVolume", "Sample<.*Tuned", "Band<Vectors", "StripFilter", "TiledResampling", "FusedTiles"),
    *("LookUp<Vectors", "PatchColumns<Vectors", "Divide<Vectors"),
)
_TUNED_FOR = "gfx942"
_MOST_SERIAL = 2  # One load may well need another's result, as an index.
_NVCC_FLAGS = ["--keep", "--resource-usage", "--Werror=all-warnings"]


def faults(kernel: reports.Kernel) -> Iterator[str]:
    if kernel.spilled:
        yield f"spills {kernel.spilled} bytes"
    for pattern, required in _REQUIRED.items():
        if re.search(pattern, kernel.name) and (missing := set(required.split()) - kernel.accesses):
            yield f"has no {' or '.join(sorted(missing))}"
    if kernel.architecture != _TUNED_FOR:
        return
    if kernel.spilled_sgprs or kernel.spilled_vgprs:
        yield f"spills {kernel.spilled_sgprs} SGPRs and {kernel.spilled_vgprs} VGPRs"
    tuned = any(re.search(pattern, kernel.name) for pattern in _REQUIRED)
    if tuned and (trips := waits.serial(kernel.batches)) > _MOST_SERIAL:
        yield f"waits for {trips} loads one after another"


def absent(kernels: Sequence[reports.Kernel]) -> Iterator[str]:
    for operator in _EXPECTED:
        if not any(re.search(operator, kernel.name) for kernel in kernels):
            yield f"the compiler's report has no {operator}"


def table(kernels: Sequence[reports.Kernel]) -> str:
    lines = [
        "target   registers occupancy instructions spilled: bytes SGPRs VGPRs  kernel [loads x bytes of each wait]"
    ]
    for k in kernels:
        needs = f"{k.architecture:8} {k.registers:9} {k.occupancy:9} {k.instructions:12}"
        spills = f"{k.spilled:14} {k.spilled_sgprs:5} {k.spilled_vgprs:5}"
        batches = f" [{' '.join(map(str, k.batches))}]" if k.batches else ""
        lines.append(f"{needs} {spills}  {k.name}{batches}")
    return "\n".join(lines) + "\n"


def _is_current(folder: Path, source: Path) -> bool:
    headers = [path for name in ("cuda", "hip", "common") for path in (ROOT / f"csrc_{name}").rglob("*.h")]
    newest = max(path.stat().st_mtime for path in (source, *headers, Path(_hipcc.__file__), Path(_nvcc.__file__)))
    return (folder / "log").exists() and newest < (folder / "started").stat().st_mtime


def device_code(architecture: str, source: Path, directory: Path = ROOT / "build/machine") -> Path:
    """A folder with one source's machine code and log. A change to the source or to a header compiles it again."""
    folder = directory / architecture / source.stem
    if _is_current(folder, source):
        return folder
    if architecture.startswith("sm_"):
        nvcc = next(iter(_nvcc.target([architecture], _NVCC_FLAGS).compilers.values()))
        command = [*nvcc, "-cubin", "-o", f"{source.stem}.{architecture}.cubin"]
    else:
        os.environ.setdefault("ROCM_PATH", str(ROOT / "build/toolchains/rocm7"))
        clang = next(iter(_hipcc.target([architecture]).compilers.values()))
        command = [*clang, "--cuda-device-only", "-S", "-o", f"{source.stem}-amdgcn-{architecture}.s"]
        command.append("-Wno-unused-command-line-argument")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "started").touch()
    compiled = subprocess.run([*command, source.absolute()], cwd=folder, capture_output=True, text=True, check=False)
    if compiled.returncode:
        raise SystemExit(compiled.stdout + compiled.stderr)
    (folder / "log").write_text(compiled.stdout + compiled.stderr)
    return folder


def kernels_in(folder: Path) -> list[reports.Kernel]:
    kernels = [*reports.nvidia((folder / "log").read_text(), folder), *reports.amd(folder)]
    return sorted(kernels, key=lambda kernel: (kernel.architecture, kernel.name))


def check_sources(architecture: str, *sources: str) -> list[str]:
    kernels = [kernel for source in sources for kernel in kernels_in(device_code(architecture, Path(source)))]
    print(table(kernels))
    return [f"{kernel.name} {fault}" for kernel in kernels for fault in faults(kernel)]


def check_library(toolchain: str, folder: str) -> list[str]:
    target = {
        "cuda": lambda: _nvcc.target(flags=_NVCC_FLAGS),
        "rocm": lambda: _hipcc.target(flags=["-save-temps"]),
    }[toolchain]
    directory = Path(folder).absolute()
    shutil.rmtree(directory, ignore_errors=True)  # A compiler that has nothing to do reports nothing.
    directory.mkdir(parents=True)
    with (directory / "log").open("w") as log:
        try:
            _build.build([target()], directory, log)
        except RuntimeError as error:
            return [(directory / "log").read_text()[-6000:], str(error)]
    kernels = kernels_in(directory)
    (directory / "resources.txt").write_text(table(kernels))
    for architecture in dict.fromkeys(kernel.architecture for kernel in kernels):
        registers = [kernel.registers for kernel in kernels if kernel.architecture == architecture]
        print(f"{architecture}: {len(registers)} kernels, compiled only, with at most {max(registers)} registers")
    print(f"see {directory / 'resources.txt'}")
    found = [f"{kernel.name} {fault} on {kernel.architecture}" for kernel in kernels for fault in faults(kernel)]
    return [*found, *absent(kernels)]


def main(arguments: Sequence[str]) -> int:
    if len(arguments) == 2 and arguments[0] in ("cuda", "rocm"):
        found = check_library(*arguments)
    elif len(arguments) >= 2 and arguments[0].startswith(("sm_", "gfx")):
        found = check_sources(*arguments)
    else:
        raise SystemExit(__doc__)
    print(*found, f"{len(found)} faults", sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
