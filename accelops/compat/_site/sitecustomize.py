"""`accelops run` puts this folder on PYTHONPATH, so every Python that the program starts has the stand-ins too."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec

_here = os.path.dirname(os.path.abspath(__file__))
# The folder above becomes a package of another name, since importing it as `accelops.compat` would import torch.
sys.modules["_accelops_compat"] = module_from_spec(ModuleSpec("_accelops_compat", None, is_package=True))
sys.modules["_accelops_compat"].__path__ = [os.path.dirname(_here)]
_finder = import_module("_accelops_compat._finder")
_aliases = dict(pair.split("=") for pair in os.environ.get("_ACCELOPS_ALIASES", "").split())
_finder.install(force=os.environ.get("_ACCELOPS_FORCE") == "1", aliases=_aliases)
import_module("_accelops_compat._shims").install(enabled=os.environ.get("_ACCELOPS_SHIMS") == "1")
if _backend := os.environ.get("_ACCELOPS_CUDA_AS"):
    import_module("_accelops_compat._cuda_as._hook").install(_backend)

# This file hides the site's own, so it runs that too.
_hidden = PathFinder.find_spec("sitecustomize", [path for path in sys.path if os.path.abspath(path) != _here])
if _hidden and _hidden.loader:
    _module = module_from_spec(_hidden)
    _hidden.loader.exec_module(_module)
    sys.modules["sitecustomize"] = _module
