"""InternImage asks `pkg_resources` for its extension's version, and setuptools no longer has that module."""

import warnings
from importlib import import_module, metadata
from types import SimpleNamespace
from typing import Any

__all__ = ["DistributionNotFound", "get_distribution"]

DistributionNotFound = metadata.PackageNotFoundError
_versions: dict[str, str] = {}


def get_distribution(name: str) -> SimpleNamespace:
    return SimpleNamespace(project_name=name, version=_versions.get(name) or metadata.version(name))


def declare(name: str, version: str) -> None:
    """To the real `pkg_resources` too, where there is one."""
    _versions[name] = version
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is deprecated
        module: Any = import_module("pkg_resources")
    if hasattr(module, "working_set"):
        module.working_set.add(module.Distribution(__file__, project_name=name, version=version), insert=False)
