"""Which libraries `setup.py` builds, and where they go."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from . import _hipcc, _nvcc
from ._build import Target, build, cpu_targets, host_compiler
from ._toolkits import listed

_VENDORS = {"cuda": _nvcc, "rocm": _hipcc}


def install(package: Path, directory: Path) -> None:
    """Build the CPU's libraries, and those that ACCELOPS_BUILD names or else those of this machine's GPUs."""
    asked = list(dict.fromkeys(name.lower() for name in listed("ACCELOPS_BUILD")))
    if unknown := [name for name in asked if name not in ("all", "cpu", *_VENDORS)]:
        raise RuntimeError(f"ACCELOPS_BUILD names {unknown[0]!r}; list any of cpu, {', '.join(_VENDORS)}, or all")
    # A missing toolkit fails here, before the first compile.
    builds = {name: [_VENDORS[name].target()] for name in asked if name in _VENDORS}
    if "all" in asked:
        builds |= {name: targets for name, vendor in _VENDORS.items() if (targets := _each_major(vendor))}
    for earlier in package.glob("*/libaccelops_*"):  # To overwrite it would break a process that has it mapped.
        earlier.unlink()
    if not asked and not shutil.which(compiler := host_compiler()[0]):
        print(f"warning: {compiler} is missing, so accelops has only its slower `portable` kernels", file=sys.stderr)
        return
    for name, targets in ({"cpu": cpu_targets()} | builds).items():
        _deliver(targets, directory / name, package / name)
    for name, vendor in _VENDORS.items():
        if not asked and vendor.present():
            try:
                _deliver([vendor.target()], directory / name, package / name)
            except RuntimeError as error:  # The CPU's kernels are still of use, and a GPU's first call will warn.
                print(f"warning: accelops has no {name} library, because {error}", file=sys.stderr)


def _each_major(vendor: ModuleType) -> list[Target]:
    """With the best toolkit of each major version, and whatever GPUs the build node itself may have."""
    targets: dict[str, Target] = {}
    for target in vendor.candidates(for_this_machine=False):
        targets.setdefault(target.library, target)
    return list(targets.values())


def _deliver(targets: Sequence[Target], directory: Path, destination: Path) -> None:
    destination.mkdir(parents=True, exist_ok=True)
    for library in build(targets, directory):
        for file in library, library.with_suffix(".json"):
            shutil.copy(file, destination)
