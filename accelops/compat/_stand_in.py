"""What makes a module a stand-in. Like the finder, this file imports neither torch nor accelops."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

ORIGIN = "a stand-in of accelops"


def is_ours(module: object) -> bool:
    return getattr(getattr(module, "__spec__", None), "origin", None) == ORIGIN


def fill(module: ModuleType, file: str) -> None:
    """Give the module the `__all__` of that file in this folder."""
    source = import_module(f"accelops.compat.{file}")
    vars(module).update({key: getattr(source, key) for key in source.__all__})


def finders() -> list[Any]:
    """Those that `install` has added. The one of `accelops run` is of another class, so they go by their origin."""
    return [finder for finder in sys.meta_path if getattr(finder, "origin", None) == ORIGIN]
