"""Building an emulator on first use, into the user's cache."""

import fcntl
import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from ..native._build import ABI, AVX2, SOURCES, Target, build, gpu_sources, host_compiler

_FLAGS = "-std=c++17 -O1 -ffp-contract=off -fno-strict-aliasing -fPIC -fvisibility=hidden -Wall -Wno-unknown-pragmas"
_WATCHED = ("-fsanitize=thread",)  # only its calls at every access: `memory.cpp` answers them


def target(name: str, warp: int, headers: str, sanitize: Sequence[str] = (), root: Path = SOURCES) -> Target:
    """Another sanitizer takes the place of the race check."""
    quick = AVX2 if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") else ()
    folders = [f"-I{root / folder}" for folder in ("csrc_emulator", headers)]
    compiler = [*host_compiler(), *_FLAGS.split(), *quick, f"-DEMULATED_WARP={warp}", ABI, *folders, *sanitize]
    kernels = dict.fromkeys(gpu_sources(root), (*compiler, *(() if sanitize else _WATCHED), "-xc++"))
    runtime = dict.fromkeys(sorted((root / "csrc_emulator").glob("*.cpp")), (*compiler, "-O2"))
    return Target(f"libaccelops_{name}.so", kernels | runtime, compiler, "a C++17 compiler (set CXX)")


def cached(target: Target) -> Path:
    """Processes that share a cache build once. One that is killed leaves no lock, and no library."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "accelops")
    cache = Path(os.environ.get("ACCELOPS_CACHE_DIR") or usual).expanduser().absolute()
    library = cache / _key(target) / target.library
    if library.exists():
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        with (library.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                print(f"accelops: building {library}, once", file=sys.stderr, flush=True)
                with tempfile.TemporaryDirectory(dir=library.parent) as directory:
                    build([target], Path(directory))[0].replace(library)
    except OSError as error:
        raise RuntimeError(f"cannot build in {cache} ({error}); set ACCELOPS_CACHE_DIR to another folder") from error
    return library


def _key(target: Target) -> str:
    """Of the compiler, its flags, and every file in a folder that it reads. Where those lie does not count."""
    total = hashlib.sha256(subprocess.run([*host_compiler(), "-v"], capture_output=True, check=False).stderr)
    words = [word for command in target.compilers.values() for word in command]
    folders = [*(source.parent for source in target.compilers), *(Path(w[2:]) for w in words if w.startswith("-I"))]
    total.update(repr([word for word in words if not word.startswith("-I")]).encode())
    for folder in dict.fromkeys(folders):
        for file in sorted(path for path in folder.iterdir() if path.suffix in (".h", ".cu", ".cpp")):
            total.update(file.read_bytes())
    return total.hexdigest()[:16]
