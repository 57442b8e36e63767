"""InternImage and StyleGAN3 ask `pkg_resources` about versions, and setuptools no longer has that module."""

import sys
import warnings
from importlib import import_module, metadata
from types import SimpleNamespace
from typing import Any

from torch.torch_version import TorchVersion

from ._stand_in import is_ours

__all__ = ["DistributionNotFound", "fixup_namespace_packages", "get_distribution", "parse_version"]

DistributionNotFound = metadata.PackageNotFoundError
parse_version = TorchVersion  # It compares any two versions as pip does.
_versions: dict[str, str] = {}


def get_distribution(name: str) -> SimpleNamespace:
    return SimpleNamespace(project_name=name, version=_versions.get(name) or metadata.version(name))


def fixup_namespace_packages(path_item: str, parent: str | None = None) -> None:
    """pytest calls this wherever the module has been imported. This one has declared no namespace package to fix."""


def declare(name: str, version: str) -> None:
    """To the real `pkg_resources` too, where there is one."""
    _versions[name] = version
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It says that it is deprecated.
        module: Any = import_module("pkg_resources")
    if hasattr(module, "working_set"):
        module.working_set.add(module.Distribution(__file__, project_name=name, version=version), insert=False)


def withdraw() -> None:
    """StyleGAN3 has no more use for the stand-in, and other code may have a fallback for a missing module."""
    is_needed = any(sys.modules.get(name) for name in _versions)
    if is_ours(sys.modules.get("pkg_resources")) and not is_needed:
        del sys.modules["pkg_resources"]
