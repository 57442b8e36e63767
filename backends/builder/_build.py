"""Building the native libraries with ninja. `setup.py` imports this file, so it needs neither torch nor accelops."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from ninja import ninja_syntax

from ..runtime._store import SOURCES, write_manifest
from ._toolkits import output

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
_ERROR = re.compile(r"\b(error|fatal)\b[^:\n]{0,12}:|undefined reference|multiple definition")
_CONTEXT = re.compile(r"(required|inlined|included) from|: in function")
_LINES_SHOWN = 30


class Target(NamedTuple):
    library: str
    compilers: Mapping[Path, Sequence[str]]  # Each source has its own command, with its flags.
    linker: Sequence[str]
    remedy: str
    manifest: Mapping[str, Any]  # The loader must know this before it opens the library.
    digest: str | None = (
        None  # It covers all that the sources read. Without it, the cache reads the folders around them.
    )


def host_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def about(compiler: Sequence[str]) -> dict[str, Any]:
    """A C++ compiler's version, and the processor family that it builds for."""
    if not shutil.which(compiler[0]):
        raise RuntimeError(f"{compiler[0]} is missing; install a C++17 compiler, or set CXX to one")
    version, triple = (output(*compiler, flag) for flag in ("--version", "-dumpmachine"))
    return {"compiler": version.partition("\n")[0], "machine": triple.partition("-")[0].replace("powerpc", "ppc")}


def includes(*folders: str, root: Path = SOURCES) -> list[str]:
    """The flags that find the headers of these folders, and those that every device shares."""
    return [f"-I{root / folder}" for folder in (*folders, "csrc_common")]


def _sources(folder: Path, suffix: str) -> list[Path]:
    return sorted([*folder.glob(f"*{suffix}"), *folder.glob(f"ops/*/*{suffix}")])


def gpu_sources(root: Path = SOURCES) -> list[Path]:
    """The largest first, which keeps every core busy to the end."""
    sources = _sources(root / "csrc_cuda", ".cu")
    return sorted(sources, key=lambda path: -sum(each.stat().st_size for each in path.parent.glob(f"{path.stem}*")))


def cpu_target(isa: str, flags: Sequence[str], tool: Sequence[str] = ()) -> Target:
    tool = tool or host_compiler()
    compiler = [*tool, *_CPU_FLAGS.split(), *includes("csrc_cpu/include"), *flags]
    compilers = dict.fromkeys(_sources(SOURCES / "csrc_cpu", ".cpp"), compiler)
    facts = about(tool) | {"architectures": [isa]}
    return Target(f"libaccelops_cpu_{isa}.so", compilers, compiler, "a C++17 compiler with OpenMP (set CXX)", facts)


def cpu_targets(machine: str | None = None) -> list[Target]:
    """For the compiler's own processor family; or for another, with Debian's name for a cross-compiler."""
    tool = host_compiler()
    if machine not in (None, *_INSTRUCTION_SETS):
        raise RuntimeError(f"{machine!r} is not a processor family; choose {' or '.join(_INSTRUCTION_SETS)}")
    if machine not in (None, about(tool)["machine"]):
        tool = [f"{machine}-linux-gnu-g++"]
    sets = _INSTRUCTION_SETS.get(about(tool)["machine"], {"baseline": _INSTRUCTION_SETS["x86_64"]["baseline"]})
    return [cpu_target(isa, flags, tool) for isa, flags in sets.items()]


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
            objects: list[str] = []
            for source, compiler in target.compilers.items():
                name = re.sub(r"[^\w.-]", "_", f"{target.library}.{source.parent.name}.{source.stem}")
                if f"{name}.o" in objects:  # A user may have both scan.cpp and scan.cu.
                    name += f".{len(objects)}"
                objects.append(step(f"{name}.o", "compile", [str(source)], compiler))
            step(target.library, "link", objects, target.linker)
    _run_ninja(directory, log, targets[0].remedy)
    for target in targets:
        write_manifest(directory / target.library, target.manifest)
    return [directory / target.library for target in targets]


def _run_ninja(directory: Path, log: IO[str] | int, remedy: str) -> None:
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    command = [sys.executable, "-m", "ninja", "-j", jobs]
    printed = []
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE) as ninja:
        for line in ninja.stdout or ():
            os.write(log if isinstance(log, int) else log.fileno(), line)
            printed.append(line.decode(errors="replace").rstrip())
    if ninja.returncode:
        ending = f"The rest is printed above. If the sources are right, it needs {remedy}"
        raise RuntimeError("\n".join(["the native build failed:", *_first_errors(printed), ending]))


def _first_errors(printed: Sequence[str]) -> list[str]:
    """From the first error on, after the lines that say which call or template has led to it."""
    failed = next((place for place, line in enumerate(printed) if line.startswith("FAILED: ")), -2)
    # The line after "FAILED" is the command. If there is no such line, everything counts.
    said = [line for line in printed[failed + 2 :] if not line.startswith("ninja: build stopped")]
    first = next((place for place, line in enumerate(said) if _ERROR.search(line)), 0)
    led_there = [line for line in said[:first] if _CONTEXT.search(line)]
    return [*led_there[-5:], *said[first : first + _LINES_SHOWN]]
