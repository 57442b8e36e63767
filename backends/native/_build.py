"""Building the native libraries with ninja. `setup.py` imports this file, so it needs neither torch nor accelops."""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from ninja import ninja_syntax

# One library per instruction set, so that the linker can never hand an inline function's AVX copy to baseline code.
# The tunings stop GCC from splitting unaligned loads and from breaking up chains of FMAs.
AVX2 = "-mavx2", "-mfma", "-mf16c"
_INSTRUCTION_SETS: dict[str, dict[str, Sequence[str]]] = {
    "x86_64": {
        "baseline": ("-DACCELOPS_VECTOR_BYTES=16",),
        "avx2": ("-DACCELOPS_VECTOR_BYTES=32", *AVX2, "-mtune=haswell"),
        "avx512": (
            "-DACCELOPS_VECTOR_BYTES=64",
            *AVX2,
            *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl")),
            "-mtune=skylake-avx512",
            "-mprefer-vector-width=512",
        ),
    },
    "aarch64": {"neon": ("-DACCELOPS_VECTOR_BYTES=16",)},
}
_CPU_FLAGS = "-std=c++17 -O2 -ftree-vectorize -ffp-contract=fast -fopenmp -fPIC -fvisibility=hidden -Wall -Wno-psabi"


SOURCES = next(folder for folder in Path(__file__).resolve().parents if (folder / "csrc_cpu").is_dir())
ABI = f"-I{Path(__file__).resolve().parent}"


class Target(NamedTuple):
    library: str
    compilers: Mapping[Path, Sequence[str]]  # for each source, with its flags
    linker: Sequence[str]
    remedy: str
    manifest: Mapping[str, object] | None = None  # what the loader must know before it opens the library


def host_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def gpu_sources(root: Path = SOURCES) -> list[Path]:
    """The largest first, which keeps every core busy to the end."""
    sources = sorted((root / "csrc_cuda").glob("*.cu"))
    return sorted(sources, key=lambda path: -sum(each.stat().st_size for each in root.glob(f"csrc_cuda/{path.stem}*")))


def find_tool(name: str, variable: str, usual_home: str) -> str:
    """A compiler under the folder that the variable names; or else on the PATH, or in its usual place."""
    if home := os.environ.get(variable):
        if not (tool := shutil.which(name, path=f"{home}/bin")):
            raise RuntimeError(f"{variable} is {home!r}, which has no bin/{name}; unset it, or point it at the toolkit")
    elif not (tool := shutil.which(name) or shutil.which(name, path=f"{usual_home}/bin")):
        raise RuntimeError(f"{name} is not on the PATH; install it, or set {variable} to its toolkit's folder")
    return tool


def listed(variable: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^\s,;]+", os.environ.get(variable, ""))))


def cpu_target(isa: str, flags: Sequence[str]) -> Target:
    compiler = [*host_compiler(), *_CPU_FLAGS.split(), ABI, *flags]
    compilers = dict.fromkeys(sorted((SOURCES / "csrc_cpu").glob("*.cpp")), compiler)
    return Target(f"libaccelops_cpu_{isa}.so", compilers, compiler, "a C++17 compiler with OpenMP (set CXX)")


def cpu_targets() -> list[Target]:
    sets = _INSTRUCTION_SETS.get(platform.machine(), {"baseline": _INSTRUCTION_SETS["x86_64"]["baseline"]})
    return [cpu_target(isa, flags) for isa, flags in sets.items()]


def build(targets: Sequence[Target], directory: Path, log: IO[str] | int = 2) -> list[Path]:
    """Bring the libraries in `directory` up to date, with their manifests beside them. Compilers write to `log`."""
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "build.ninja").open("w", encoding="utf-8") as file:
        writer = ninja_syntax.Writer(file, width=sys.maxsize)  # type: ignore[arg-type]
        writer.rule("compile", "$tool -MMD -MF $out.d -c $in -o $out", "$out", depfile="$out.d", deps="gcc")
        writer.rule("link", "$tool -shared $in -o $out", "$out")

        def step(output: str, rule: str, inputs: list[str], tool: Sequence[str]) -> str:
            variables = {"tool": ninja_syntax.escape(shlex.join(tool))}
            writer.build([output], rule, list(map(ninja_syntax.escape, inputs)), variables=variables)
            return output

        for target in targets:
            objects = [
                step(f"{target.library}.{source.stem}.o", "compile", [str(source)], compiler)
                for source, compiler in target.compilers.items()
            ]
            step(target.library, "link", objects, target.linker)
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if subprocess.run([sys.executable, "-m", "ninja", "-j", jobs], cwd=directory, stdout=log, check=False).returncode:
        raise RuntimeError(f"the native build failed, as printed above; it needs {targets[0].remedy}")
    for target in targets:
        if target.manifest:
            (directory / target.library).with_suffix(".json").write_text(json.dumps(target.manifest), encoding="utf-8")
    return [directory / target.library for target in targets]
