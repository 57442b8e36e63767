"""Keeps the program on its CUDA paths where torch, which sees CPU tensors, would choose others for it."""

import inspect
import runpy
import sys
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ._patch import Function, around, is_program

#: For each library, the operators whose CUDA kernels the program has registered in it.
_for_cuda: WeakKeyDictionary[torch.library.Library, set[str]] = WeakKeyDictionary()


def install() -> None:
    around(torch, "compile", _compile)
    around(torch.nn.attention, "sdpa_kernel", _attention_kernels)
    around(torch.library.Library, "impl", _register)
    around(type(torch.ops), "load_library", _load_library)


def _compile(original: Function, *args: object, **kwargs: object) -> object:
    """Compiled code would see CPU tensors, and so pass by the program's extensions."""
    _run_eagerly()
    return original(*args, **kwargs)


@cache
def _run_eagerly() -> None:
    torch.compiler.set_stance("force_eager")


def _attention_kernels(original: Function, backends: Any, *args: object, **kwargs: object) -> object:
    """The kernels that a program asks for may exist only on a GPU, and all compute what the plain one does."""
    listed = backends if isinstance(backends, list) else [backends]
    plain = torch.nn.attention.SDPBackend.MATH
    return original(listed if plain in listed else [*listed, plain], *args, **kwargs)


def _registered_by_program() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_back and (frame.f_globals.get("__package__") == __package__ or "library" in _torch_module(frame)):
        frame = frame.f_back
    return is_program(frame)


def _torch_module(frame: Any) -> str:
    name: str = frame.f_globals.get("__name__", "")
    return name if name.startswith("torch.") else ""


def _register(
    original: Function, library: Any, op_name: Any, fn: Function, dispatch_key: str = "", **kwargs: object
) -> None:
    """A kernel that the program registers for CUDA from Python serves CPU tensors, in place of any for the CPU."""
    key = dispatch_key or library.dispatch_key
    if key not in ("CPU", "CUDA") or library.ns == "aten" or not _registered_by_program():
        original(library, op_name, fn, dispatch_key, **kwargs)
        return
    name = op_name if isinstance(op_name, str) else op_name.name()
    name = f"{library.ns}::{name.rpartition('::')[2]}"
    if key == "CUDA":
        _for_cuda.setdefault(library, set()).add(name)
        if "allow_override" in inspect.signature(original).parameters:
            kwargs["allow_override"] = True
        original(library, op_name, fn, "CPU", **kwargs)
    elif not any(name in names for names in _for_cuda.values()):
        original(library, op_name, fn, "CPU", **kwargs)


def _load_library(original: Function, ops: object, path: Any) -> None:
    """What a `setup.py` has built is a Python file, which loads the emulated library."""
    if str(path).endswith(".py"):
        runpy.run_path(str(path))
    else:
        original(ops, path)
