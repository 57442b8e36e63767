"""Answers `torch.utils.cpp_extension.load` with a stand-in, for the sources that `_sources.py` recognises.

Like the finder, this file imports neither torch nor accelops: a build may run in a Python that lacks accelops.
"""

import functools
import os
import sys
import warnings
from collections.abc import Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from . import _stand_in

#: A `load` with this attribute already asks `stand_in`.
ASKS = "_asks_accelops"


def amend(cpp_extension: Any) -> None:
    original = cpp_extension.load
    if hasattr(original, ASKS):
        return

    @functools.wraps(original)
    def load(*args: object, **kwargs: object) -> object:
        caller = sys._getframe(1).f_globals
        build = functools.partial(original, *args, **kwargs)
        if (caller.get("__package__") or "").partition(".")[0] in ("accelops", "accelops_backends"):
            return build()  # `load_extension` has been asked for just that.
        try:
            given = import_module("inspect").signature(original).bind(*args, **kwargs).arguments
        except TypeError:
            return build()
        return stand_in(given, _has_toolkit(cpp_extension)) or build()

    setattr(load, ASKS, True)
    cpp_extension.load = load


def _has_toolkit(cpp_extension: Any) -> bool:
    version = cpp_extension.torch.version
    return bool((version.cuda and cpp_extension.CUDA_HOME) or (version.hip and cpp_extension.ROCM_HOME))


def stand_in(given: Mapping[str, Any], can_build: bool) -> ModuleType | None:
    """The answer to a call of `load` with these arguments, or None if the extension is to be built.

    Edited sources may compute something else. So they are an original that wins, where they can be built.
    """
    from pathlib import Path  # These two would slow the start of every Python.

    from . import _sources

    finders = _stand_in.finders()
    sources = [given["sources"]] if isinstance(given["sources"], str | os.PathLike) else given["sources"]
    if not finders or not given.get("is_python_module", True) or not isinstance(sources, list | tuple):
        return None
    if (match := _sources.recognised([Path(each) for each in sources])) is None:
        return None
    name = given["name"]
    if match.edited and not any(finder.force for finder in finders):
        if can_build:
            return None
        warnings.warn(
            f"accelops stands in for the extension {name!r}, which cannot be built here. It has the entries of a "
            f"published one, but {match.edited[0]} differs from every version that accelops knows, and the stand-in "
            "computes what those do. `accelops run --cuda-as cpu` runs the file itself, and --force accepts the "
            "stand-in without this warning",
            RuntimeWarning,
            stacklevel=3,
        )
    module = module_from_spec(ModuleSpec(name, None, origin=_stand_in.ORIGIN))
    _stand_in.fill(module, match.extension.file)
    if match.extension.file.endswith("_plugin"):  # NVIDIA's `get_plugin` drops the result, and imports the name.
        sys.modules[name] = module
    return module
