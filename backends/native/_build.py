"""Building the native libraries with ninja. `setup.py` runs this file, so it needs neither torch nor accelops."""

import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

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


class Target(NamedTuple):
    library: str
    compiler: Sequence[str]  # with its flags
    sources: Sequence[Path]


def cpu_target(root: Path, isa: str, flags: Sequence[str]) -> Target:
    """`root` holds `csrc_cpu`."""
    compiler = [*shlex.split(os.environ.get("CXX") or "c++"), *_CPU_FLAGS.split(), f"-I{Path(__file__).parent}", *flags]
    return Target(f"libaccelops_cpu_{isa}.so", compiler, sorted((root / "csrc_cpu").glob("*.cpp")))


def cpu_targets(root: Path) -> list[Target]:
    sets = _INSTRUCTION_SETS.get(platform.machine(), {"baseline": _INSTRUCTION_SETS["x86_64"]["baseline"]})
    return [cpu_target(root, isa, flags) for isa, flags in sets.items()]


def build(targets: Sequence[Target], directory: Path) -> list[Path]:
    """Bring the libraries in `directory` up to date."""
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "build.ninja").open("w", encoding="utf-8") as file:
        writer = ninja_syntax.Writer(file, width=sys.maxsize)  # type: ignore[arg-type]
        writer.rule("compile", "$compiler -MMD -MF $out.d -c $in -o $out", "$out", depfile="$out.d", deps="gcc")
        writer.rule("link", "$compiler -shared $in -o $out", "$out")
        for target in targets:
            variables = {"compiler": ninja_syntax.escape(shlex.join(target.compiler))}
            objects = [f"{target.library}.{source.stem}.o" for source in target.sources]
            for source, output in zip(target.sources, objects, strict=True):
                writer.build([output], "compile", [ninja_syntax.escape(str(source.resolve()))], variables=variables)
            writer.build([target.library], "link", objects, variables=variables)
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if subprocess.run([sys.executable, "-m", "ninja", "-j", jobs], cwd=directory, check=False).returncode:
        raise RuntimeError("the native build failed, as printed above; it needs a C++17 compiler with OpenMP (set CXX)")
    return [directory / target.library for target in targets]
