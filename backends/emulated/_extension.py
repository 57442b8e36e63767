"""Building an ordinary torch extension for an emulator, and importing it."""

import ctypes
import hashlib
import importlib.util
import os
import re
import shlex
import sys
import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

import torch

from ..builder._build import host_compiler
from ..runtime import _store
from . import _extension_headers as headers
from . import _source, _target
from ._control import Control
from ._extension_devices import SET_ASIDE, on_cpu_tensors
from ._extension_flags import Options, for_compiler, for_linker
from ._extension_steps import Step, made

_WARPS = {"cuda-emulated": 32, "rocm-emulated": 64}
_SHIMS = _store.SOURCES / "csrc_emulator/torch"
_SUFFIXES = ".cu", ".cpp", ".cc", ".cxx"
_TORCH_FOLDERS = "ATen/", "c10/", "torch/", "THC/"
_FRONTEND = "torch/extension.h", "torch/torch.h", "torch/all.h", "torch/python.h"

# Torch gives these to nvcc, since at::Half has operators and conversions of its own.
_PLAIN_HALVES = [
    f"-D__CUDA_NO_{what}__"
    for what in ("HALF_OPERATORS", "HALF_CONVERSIONS", "HALF2_OPERATORS", "BFLOAT16_CONVERSIONS")
]

_ONCE = (
    "A process can define an operator or a C++ class only once, "
    "so load another build of it, for another emulator or after an edit, in a new process."
)

_LOADING = threading.RLock()
_controls: dict[Path, Control] = {}
_libraries: list[torch.library.Library] = []  # A registration lasts as long as its library.
_modules: dict[tuple[Path, bool], ModuleType] = {}


def build(
    name: str,
    sources: Sequence[str | Path],
    backend: str,
    *,
    extra_cflags: Sequence[str] = (),
    extra_cuda_cflags: Sequence[str] = (),
    extra_ldflags: Sequence[str] = (),
    extra_include_paths: Sequence[str | Path] = (),
    verbose: bool = False,
) -> Path:
    """The extension's library in the cache. Only the files that have changed are compiled."""
    warp = _WARPS[backend]
    paths = list(dict.fromkeys(Path(os.path.abspath(source)) for source in sources))
    for path in paths:
        if path.suffix not in _SUFFIXES:
            raise ValueError(f"sources has {str(path)!r}; list only files that end in {', '.join(_SUFFIXES)}")
        if not path.is_file():
            raise FileNotFoundError(f"sources has {str(path)!r}, which is not a file")
    folders = [f"-I{os.path.abspath(folder)}" for folder in extra_include_paths]
    for_kernels = for_compiler([*extra_cuda_cflags, *map(shlex.quote, folders)], nvcc=True)
    for_host = for_compiler([*extra_cflags, *map(shlex.quote, folders)], nvcc=False)
    platform = repr((_target.facts(), torch.__version__, torch.version.git_version, sys.version))
    shims = _store.digest(sorted(path for path in _SHIMS.rglob("*") if path.is_file()))

    # Where several files have an inline function, the linker keeps the first, which must be the one that is checked.
    paths.sort(key=lambda path: path.suffix != ".cu")
    objects = [
        _object(name, path, warp, for_kernels if path.suffix == ".cu" else for_host, platform, shims) for path in paths
    ]
    for source, command in _target.runtime(warp).items():
        objects.append(Step(f"{source.stem}.o", [*command, "-c", str(source)], reads=platform + _store.sources()))

    libraries, archives = for_linker(extra_ldflags)
    link = [
        *_target.linker(),
        "-shared",
        "-Wl,-Bsymbolic-functions",  # Torch's library has the members of Tensor too, but not as they are amended.
        *(str(each.path) for each in objects),
        *libraries,
        f"-L{headers.TORCH / 'lib'}",
        f"-Wl,-rpath,{headers.TORCH / 'lib'}",
        *("-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]
    return made(Step(f"{name}.so", link, reads=_store.digest(archives), needs=objects), verbose=verbose)


def _object(name: str, source: Path, warp: int, options: Options, platform: str, shims: str) -> Step:
    included: list[str] = []

    def rewrite(text: str) -> str:
        included.extend(quoted or angled for quoted, angled in _source.INCLUDE.findall(text))
        return on_cpu_tensors(text)

    mirror = _source.mirrored([source], options.folders, rewrite=rewrite)
    for header in included:
        if header.startswith("torch/csrc/stable/"):
            raise RuntimeError(f"{source} includes {header}, but the emulator does not model torch's stable ABI")

    kernels = source.suffix == ".cu"
    ours = [*_target.kernel_flags(warp)] if kernels else [*_target.host_flags(warp), "-O0"]
    common = [*options.others, f"-std=c++{max(options.standard, headers.standard())}", "-w", *headers.flags()]
    needs = []
    prelude = ["-include", "emulated/nvcc.h"] if kernels else []
    if any(header.startswith(_TORCH_FOLDERS) for header in included):
        frontend = not kernels or any(header in _FRONTEND for header in included)
        names = headers.EVERYTHING if frontend else headers.TENSORS
        files = {"torch.h": "".join(f"#include <{each}>\n" for each in names), **headers.amended(kernels=kernels)}
        needs = [_precompiled([*ours, *common], files, platform)]
        prelude = [f"-I{needs[0].path.parent}", "-include", str(needs[0].path.with_suffix(""))]
        prelude += ["-include", f"emulated/{'kernel_prelude' if kernels else 'prelude'}.h"]
    command = [
        *host_compiler(),
        *mirror.flags,
        f"-I{_SHIMS}",
        *ours,
        *common,
        *prelude,
        *([*_PLAIN_HALVES, _lenient_returns()] if kernels else ()),
        f"-DTORCH_EXTENSION_NAME={name}",
        *options.macros,
        *("-c", str(mirror.sources[0])),
    ]
    return Step(f"{source.name}.o", command, reads=platform + _store.sources() + shims + mirror.digest, needs=needs)


def _lenient_returns() -> str:
    """Some launchers lack their `return`. nvcc leaves those unoptimised, but here they would crash without this."""
    return "-fno-strict-return" if _target.is_clang() else "-fsanitize=unreachable"


def _precompiled(flags: Sequence[str], files: dict[str, str], platform: str) -> Step:
    """It has nothing of the emulator's, so that both emulators and every extension share it."""
    flags = [flag for flag in flags if not flag.startswith(("-I", "-DEMULATED_", "-x"))]
    return Step("torch.h.gch", [*host_compiler(), *flags, "-I.", "-xc++-header", "torch.h"], platform, files=files)


def load(name: str, library: Path, *, is_python_module: bool = True, checks: str | None = None) -> ModuleType:
    """The module of a library that `build` made. The emulator's findings in it become warnings."""
    with _LOADING:
        if library not in _controls:
            _open(name, library)
            _serve_cpu_only_operators()
            _controls[library] = Control(library)
        _controls[library].checks(checks)
        if (library, is_python_module) not in _modules:
            module = _imported(name, library) if is_python_module else ModuleType(name)
            control = _controls[library]
            vars(module).update(__file__=str(library), emulated_launches=control.launches)
            vars(module).update(emulated_counts=control.counting)
            _modules[library, is_python_module] = module
        return _modules[library, is_python_module]


def _open(name: str, library: Path) -> None:
    """Opening it runs its `TORCH_LIBRARY` blocks."""
    try:
        opened = ctypes.PyDLL(str(library))
    except OSError as error:
        raise RuntimeError(f"cannot load {name} ({error}); is a file missing from sources?") from None
    if hasattr(opened, "accelops_registration_error"):
        opened.accelops_registration_error.restype = ctypes.c_char_p
        if reason := opened.accelops_registration_error().decode(errors="replace"):
            raise RuntimeError(f"cannot register the operators of {name}. {_ONCE}\n{reason}")


def _serve_cpu_only_operators() -> None:
    """An operator with no implementation for CUDA gets back the one that it has for the CPU."""
    set_aside = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, SET_ASIDE))
    for name in torch._C._dispatch_get_all_op_names():
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
        if not name.startswith("aten::") and has(SET_ASIDE) and not has("CPU"):
            space, operator, overload, *_ = *re.split(r"::|\.", name), "default"
            found = getattr(getattr(getattr(torch.ops, space), operator), overload)
            _libraries.append(torch.library.Library(space, "IMPL"))
            _libraries[-1].impl(found, partial(found.redispatch, set_aside), "CPU")


def _imported(name: str, library: Path) -> ModuleType:
    # Python and pybind11 remember modules by name, and would answer with an earlier build.
    unique = f"accelops_{hashlib.sha256(bytes(library)).hexdigest()[:16]}.{name.rpartition('.')[2]}"
    spec = importlib.util.spec_from_file_location(unique, library)
    assert spec is not None
    assert spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except ImportError as error:
        if "already registered" in str(error):
            raise ImportError(f"cannot import {name} ({error}). {_ONCE}") from None
        if "PyInit_" in str(error):
            raise ImportError(
                f"the sources define no module named {name!r}; give the name in their PYBIND11_MODULE, "
                "or is_python_module=False if they have only a TORCH_LIBRARY"
            ) from None
        raise
    return module
