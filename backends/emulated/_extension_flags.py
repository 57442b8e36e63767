"""Which of an extension's options for nvcc, the host compiler and the linker mean something on the emulator."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_LONG_NAMES = {
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--include-path": "-I",
    "--system-include": "-I",
    "-isystem": "-I",
    "--std": "-std=",
    "-std": "-std=",
    "--pre-include": "-include",
}
_WITH_VALUE = "-D", "-U", "-I", "-std=", "-include", "-Xcompiler", "-Xptxas", "--compiler-options"

# The emulator chooses the optimisation, the warnings and the ABI. Only an extension's CPU path could use OpenMP.
_OURS = (
    "-O",
    "-g",
    "-W",
    "-w",
    "-fopenmp",
    "-flto",
    "-fdiagnostics",
    "-fPIC",
    "-fvisibility",
    "-DPy_LIMITED_API",
    "-D_GLIBCXX_USE_CXX11_ABI",
    "-DTORCH_EXTENSION_NAME",
)
_CUDA_LIBRARY = re.compile(r"-l(cuda|cudart\w*|cudadevrt|cublas\w*|cusparse|curand|nvrtc|c10_cuda|torch_cuda\w*)")

# A folder with one of these is torch's, Python's or the CUDA toolkit's, whose place the emulator's own paths take.
_NOT_THE_EXTENSIONS = "ATen/ATen.h", "torch/torch.h", "Python.h", "cuda_runtime_api.h"


class Options(NamedTuple):
    macros: list[str]
    folders: list[Path]
    standard: int  # 17 for C++17, or 0
    others: list[str]


def for_compiler(flags: Sequence[str], *, nvcc: bool) -> Options:
    """As in torch, one string may hold several options, and the shell's quotes."""
    words = iter(shlex.split(" ".join(flags)))
    macros, folders, others = [], [], []
    standard = 0
    for word in words:
        name, _, value = word.partition("=")
        if name in _LONG_NAMES:
            word = _LONG_NAMES[name] + value
        if word in _WITH_VALUE:
            word += next(words, "")
        if word.startswith(_OURS):
            continue
        if word.startswith(("-D", "-U")):
            macros.append(word)
        elif word.startswith("-I"):
            folders.append(Path(os.path.abspath(word[2:])))
        elif word.startswith("-std="):
            standard = int(word[-2:]) if word[-2:].isdigit() else 0
        elif word.startswith("-include"):
            raise ValueError(f"the emulator does not take the option -include {word[8:]}; use #include in the source")
        elif not nvcc and not word.startswith("/"):  # Many scripts pass MSVC's options on every system.
            others.append(word)
    folders = [folder for folder in folders if not any((folder / name).exists() for name in _NOT_THE_EXTENSIONS)]
    return Options(macros, folders, standard, others)


def for_linker(flags: Sequence[str]) -> tuple[list[str], list[Path]]:
    """The options without CUDA's libraries, and the files among them, whose content goes into the library."""
    words = [word for word in shlex.split(" ".join(flags)) if not _CUDA_LIBRARY.fullmatch(word)]
    words = [f"-L{os.path.abspath(word[2:])}" if word.startswith("-L") and word[2:] else word for word in words]
    words = [os.path.abspath(word) if os.path.exists(word) else word for word in words]
    return words, [Path(word) for word in words if os.path.isfile(word)]
