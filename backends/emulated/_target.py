"""Building `csrc_cuda` for the emulator."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ..builder._build import AVX2, Target, about, gpu_sources, host_compiler, includes
from ..runtime._store import SOURCES

_FLAGS = "-std=c++17 -O1 -ffp-contract=off -fno-strict-aliasing -fPIC -fvisibility=hidden -Wall -Wno-unknown-pragmas"
_WATCHED = ("-fsanitize=thread",)  # only its calls at every access: `memory.cpp` answers them


def target(name: str, warp: int, headers: str, sanitize: Sequence[str] = (), root: Path = SOURCES) -> Target:
    """Another sanitizer takes the place of the race check."""
    facts = about(host_compiler())
    quick = facts["machine"] == "x86_64" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    folders = includes("csrc_emulator", headers, "csrc_cuda/include", root=root)
    compiler = [*host_compiler(), *_FLAGS.split(), *AVX2 * quick, f"-DEMULATED_WARP={warp}", *folders, *sanitize]
    kernels = dict.fromkeys(gpu_sources(root), (*compiler, *(() if sanitize else _WATCHED), "-xc++"))
    runtime = dict.fromkeys(sorted((root / "csrc_emulator").glob("*.cpp")), (*compiler, "-O2"))
    facts["architectures"] = [f"warps of {warp}"]
    return Target(f"libaccelops_{name}.so", kernels | runtime, compiler, "a C++17 compiler (set CXX)", facts)
