"""How the emulator compiles kernels: accelops' own in `csrc_cuda`, and anyone's ordinary CUDA."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from ..builder._build import AVX2, Target, about, gpu_sources, host_compiler, includes
from ..runtime._store import SOURCES
from ._source import mirrored

_FLAGS = "-ffp-contract=off -fno-strict-aliasing -fPIC -fno-plt -fvisibility=hidden -Wno-unknown-pragmas -Wno-psabi"
_CALL_PATHS = "-fno-omit-frame-pointer"  # The counters tell accesses apart by the calls that have led to them.
_OWN = "-std=c++17", "-O1", "-Wall", "-DEMULATED_OWN_KERNELS"
_AS_NVCC = "-D__CUDA_ARCH__=900"
# These only make the compiler call the hooks in `csrc_emulator/runtime/hooks.h`. No sanitizer's runtime is linked.
_WATCHED = "-fsanitize=thread"
# The hooks should see each access as the source has it: a float4 not as four floats, and in one copy of its code.
_AS_WRITTEN = "-fno-tree-sra", "-fno-thread-jumps"
_UNDEFINED = "-fsanitize=integer-divide-by-zero,shift-exponent,float-cast-overflow,bounds"
_WRAPPED = "memcpy", "memmove", "memset", "__assert_fail"
# The source pass gives these names to nvcc's macros in the user's files, so that torch's headers do not see them.
_NVCC_MACROS = {"CUDACC": 1, "NVCC": 1, "CUDA_ARCH": 900, "CUDACC_VER_MAJOR": 13, "CUDACC_VER_MINOR": 0}


@cache
def _about(compiler: tuple[str, ...]) -> dict[str, str]:
    return about(compiler)


def facts() -> dict[str, str]:
    return _about(tuple(host_compiler()))


def is_clang() -> bool:
    return "clang" in facts()["compiler"]


def _common(warp: int, root: Path = SOURCES) -> list[str]:
    has_avx2 = facts()["machine"] == "x86_64" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    vectors = AVX2 if has_avx2 else ()
    return [*_FLAGS.split(), _CALL_PATHS, *vectors, f"-DEMULATED_WARP={warp}", *includes("csrc_emulator", root=root)]


def _watching() -> list[str]:
    if is_clang():
        options = "-tsan-distinguish-volatile=1", "-tsan-instrument-func-entry-exit=0"
        reads = "-tsan-instrument-read-before-write=1"
        return [_WATCHED, *(word for option in (*options, reads) for word in ("-mllvm", option))]
    parameters = "--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0"
    return [_WATCHED, *parameters, "-Wno-tsan", *_AS_WRITTEN]


def host_flags(warp: int) -> list[str]:
    """For a user's file that has no kernel. The C library's checked copies would get past the linker's wrappers."""
    return [*_common(warp), "-fwrapv", "-U_FORTIFY_SOURCE"]


def kernel_flags(warp: int) -> list[str]:
    """For a user's `.cu` file. A fault's line comes from addr2line, which can misread DWARF 5."""
    macros = [f"-DEMULATED_{name}={value}" for name, value in _NVCC_MACROS.items()]
    as_lenient_as_nvcc = [] if is_clang() else ["-fpermissive"]
    return [
        *host_flags(warp),
        *macros,
        *as_lenient_as_nvcc,
        "-O1",
        "-gdwarf-4",
        "-g1",
        *_watching(),
        _UNDEFINED,
        "-xc++",
    ]


def _optimised() -> list[str]:
    """For the runtime, whose hooks read a thread-local variable at every access."""
    has_descriptors = facts()["machine"] == "x86_64" and not is_clang()
    return ["-O2", "-mtls-dialect=gnu2"] if has_descriptors else ["-O2"]


def runtime(warp: int) -> dict[Path, Sequence[str]]:
    command = [*host_compiler(), "-std=c++17", *host_flags(warp), *_optimised(), "-fopenmp", "-Wall"]
    return dict.fromkeys(sorted((SOURCES / "csrc_emulator").glob("*.cpp")), command)


def linker() -> list[str]:
    return [*host_compiler(), "-fopenmp", *(f"-Wl,--wrap={name}" for name in _WRAPPED)]


def user_target(
    library: str, sources: Sequence[Path], warp: int, include_dirs: Sequence[Path] = (), flags: Sequence[str] = ()
) -> Target:
    """For sources that need no torch."""
    mirror = mirrored(sources, include_dirs)
    for_kernels = [*kernel_flags(warp), "-include", "cuda_runtime.h"]
    for_host = ["-O1", *host_flags(warp)]
    compilers = {}
    for source in mirror.sources:
        own = for_kernels if source.suffix == ".cu" else for_host
        compilers[source] = [*host_compiler(), "-std=c++17", *own, *mirror.flags, *flags]
    manifest = facts() | {"architectures": [f"warps of {warp}"], "user_sources": mirror.digest}
    return Target(library, runtime(warp) | compilers, linker(), "a C++17 compiler with OpenMP (set CXX)", manifest)


def target(name: str, warp: int, headers: str, sanitize: Sequence[str] = (), root: Path = SOURCES) -> Target:
    """For accelops' own kernels. Another sanitizer takes the place of the race check."""
    folders = includes(headers, "csrc_cuda/include", root=root)
    as_nvcc = [_AS_NVCC] if warp == 32 else []
    compiler = [*host_compiler(), *_OWN, *as_nvcc, *_common(warp, root), *folders, *sanitize]
    kernels = dict.fromkeys(gpu_sources(root), (*compiler, *([] if sanitize else _watching()), "-xc++"))
    parts = dict.fromkeys(sorted((root / "csrc_emulator").glob("*.cpp")), (*compiler, *_optimised()))
    manifest = facts() | {"architectures": [f"warps of {warp}"]}
    return Target(f"libaccelops_{name}.so", kernels | parts, compiler, "a C++17 compiler (set CXX)", manifest)


def counting_target(name: str, warp: int, headers: str) -> Target:
    """accelops' own kernels with their loops unrolled, as on a GPU."""
    usual = target(name, warp, headers)
    return usual._replace(
        library=f"libaccelops_counting-{name}.so",
        compilers={source: (*command, "-DEMULATED_FOR_COUNTS") for source, command in usual.compilers.items()},
    )
