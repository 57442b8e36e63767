"""`accelops run` puts this folder on PYTHONPATH, so every Python that the program starts has the stand-ins too."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any


def _load(spec: Any) -> Any:
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


_here = os.path.dirname(os.path.abspath(__file__))
_finder = _load(spec_from_file_location("_accelops_finder", os.path.join(_here, os.pardir, "_finder.py")))
_aliases = dict(pair.split("=") for pair in os.environ.get("_ACCELOPS_ALIASES", "").split())
_finder.install(force=os.environ.get("_ACCELOPS_FORCE") == "1", aliases=_aliases)
if _backend := os.environ.get("_ACCELOPS_CUDA_AS"):
    _hook = _load(spec_from_file_location("_accelops_hook", os.path.join(_here, os.pardir, "_cuda_as", "_hook.py")))
    _hook.install(_backend)

# The site's own, which this one hides.
if _hidden := PathFinder.find_spec("sitecustomize", [path for path in sys.path if os.path.abspath(path) != _here]):
    sys.modules["sitecustomize"] = _load(_hidden)
