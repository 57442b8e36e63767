"""Building an ordinary torch extension for a GPU or for an emulator."""

import os
from collections.abc import Iterable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from .._core import backends

_GPUS = "cuda", "rocm"
_EMULATORS = "cuda-emulated", "rocm-emulated"
_CHECKS = "basic", "strict", "all"


def load_extension(
    name: str,
    sources: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    backend: str = "cuda-emulated",
    extra_cflags: Sequence[str] | None = None,
    extra_cuda_cflags: Sequence[str] | None = None,
    extra_ldflags: Sequence[str] | None = None,
    extra_include_paths: Sequence[str | os.PathLike[str]] | None = None,
    is_python_module: bool = True,
    verbose: bool = False,
    checks: str | None = None,
) -> ModuleType:
    """Build a torch C++/CUDA extension as it is written, or find it in the cache, and return its module.

    On an emulator it needs no GPU, no CUDA toolkit and no CUDA build of torch. The module then takes CPU tensors and
    runs its CUDA code on them, and `module.emulated_launches()` counts the launches of each kernel so far. Inside
    `with module.emulated_counts() as launches:` that list gains each launch, with what it asks of a GPU's memory.

    Args:
        name: The module's name, which the sources see as `TORCH_EXTENSION_NAME`.
        sources: Its `.cu` and `.cpp` files.
        backend: "cuda-emulated" or "rocm-emulated". With "cuda" or "rocm", `torch.utils.cpp_extension.load` builds it.
        extra_cflags: Options for the C++ files.
        extra_cuda_cflags: Options for the CUDA files. An emulator keeps `-D`, `-U`, `-I` and `-std`.
        extra_ldflags: Options for the linker.
        extra_include_paths: Folders of headers.
        is_python_module: False for a library that only adds to `torch.ops`. The module then has none of its functions.
        verbose: Whether to print the compiler's commands and messages.
        checks: How hard an emulator looks for bugs: "basic", "strict" or "all". None leaves it to the environment
            variable `ACCELOPS_EMULATOR_CHECKS`.
    """
    if backend not in (*_EMULATORS, *_GPUS):
        raise ValueError(f"backend is {backend!r}; choose one of {', '.join((*_EMULATORS, *_GPUS))}")
    if checks not in (None, *_CHECKS):
        raise ValueError(f"checks is {checks!r}; choose one of {', '.join(_CHECKS)}")
    if not isinstance(name, str) or not (name.isidentifier() and name.isascii()):
        raise ValueError(f"name is {name!r}; give an identifier, such as 'my_extension'")
    files = _strings("sources", [sources] if isinstance(sources, str | os.PathLike) else sources)
    if not files:
        raise ValueError("sources is empty; list the extension's .cu and .cpp files")
    options = {
        "extra_cflags": _strings("extra_cflags", extra_cflags),
        "extra_cuda_cflags": _strings("extra_cuda_cflags", extra_cuda_cflags),
        "extra_ldflags": _strings("extra_ldflags", extra_ldflags),
        "extra_include_paths": _strings("extra_include_paths", extra_include_paths),
    }
    if backend in _GPUS:
        return _by_torch(name, files, backend, options, is_python_module, verbose)
    backends.find(backend)  # It says why, if this node cannot run the emulator.
    emulated = import_module("accelops_backends.emulated._extension")  # The backends import this package.
    library = emulated.build(name, files, backend, verbose=verbose, **options)
    module: ModuleType = emulated.load(name, library, is_python_module=is_python_module, checks=checks)
    return module


def _strings(argument: str, values: Sequence[str | os.PathLike[str]] | None) -> list[str]:
    if values is None:
        return []
    if not isinstance(values, str) and isinstance(values, Iterable):
        listed = list(values)
        if all(isinstance(value, str | os.PathLike) for value in listed):
            return [os.fspath(value) for value in listed]
    raise TypeError(f"{argument} is {values!r}; give a list of strings or paths")


def _by_torch(
    name: str, sources: list[str], backend: str, options: dict[str, list[str]], is_python_module: bool, verbose: bool
) -> ModuleType:
    if not (torch.version.hip if backend == "rocm" else torch.version.cuda):
        raise backends.BackendUnavailable(
            f"backend is {backend!r}, but torch {torch.__version__} was not built for it; "
            f"install one that was, or choose '{backend}-emulated'"
        )
    from torch.utils.cpp_extension import load  # It is slow to import.

    keywords: dict[str, Any] = {**options, "is_python_module": is_python_module, "verbose": verbose}
    loaded = load(name, sources, **keywords)
    if isinstance(loaded, ModuleType):
        return loaded
    module = ModuleType(name)
    module.__file__ = loaded
    return module
