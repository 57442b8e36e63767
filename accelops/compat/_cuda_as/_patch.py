"""Replacing parts of torch, and telling the program's calls from those of torch and accelops."""

import sys
from collections.abc import Callable
from functools import wraps
from types import FrameType, ModuleType
from typing import Any, NoReturn

Function = Callable[..., Any]
_TOLD_THE_TRUTH = {"torch", "functorch", "accelops", "accelops_backends", "pytest_accelops"}


def caller() -> FrameType:
    """The code that called the function that calls this."""
    frame = sys._getframe(1)
    return frame.f_back or frame  # A thread may start with that function.


def is_program(frame: FrameType) -> bool:
    """Any library but torch and accelops is part of the program. A `__torch_function__` only passes a call on."""
    package = frame.f_globals.get("__package__") or frame.f_globals.get("__name__") or ""
    return package.partition(".")[0] not in _TOLD_THE_TRUTH and frame.f_code.co_name != "__torch_function__"


def replace(owner: Any, name: str, replacement: Function) -> None:
    """The replacement gets the original's signature, and a name under which it can be pickled."""
    wraps(getattr(owner, name), updated=())(replacement)
    is_class = isinstance(owner, type)
    replacement.__module__ = owner.__module__ if is_class else owner.__name__
    replacement.__qualname__ = f"{owner.__qualname__}.{name}" if is_class else name
    setattr(owner, name, replacement)


def around(owner: Any, name: str, handler: Function) -> None:
    """A call of that function becomes `handler(original, ...)`."""
    original = getattr(owner, name)
    replace(owner, name, lambda *args, **kwargs: handler(original, *args, **kwargs))


def answer(owner: ModuleType, name: str, pretence: Function) -> None:
    """The program's calls of that function go to `pretence`."""
    original = getattr(owner, name)

    def ask(*args: object, **kwargs: object) -> object:
        return (pretence if is_program(caller()) else original)(*args, **kwargs)

    replace(owner, name, ask)


def show(module: ModuleType, name: str, pretence: Callable[[], object]) -> None:
    """The program reads `pretence()` for that variable of the module."""

    def read(module: ModuleType) -> object:
        return pretence() if is_program(caller()) else vars(module)[name]

    def write(module: ModuleType, value: object) -> None:
        vars(module)[name] = value

    module.__class__ = type("module", (type(module),), {name: property(read, write)})


def refuse(what: str, remedy: str) -> NoReturn:
    raise NotImplementedError(f"accelops run --cuda-as cannot imitate {what}; {remedy}, or run the program on a GPU")
