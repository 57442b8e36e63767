"""Finding the vendors' compilers, wherever they were installed."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def listed(variable: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^\s,;]+", os.environ.get(variable, ""))))


def site_folders() -> list[Path]:
    """Where the user's packages are. An isolated build takes those off `sys.path`, or runs in another environment."""
    own = [*sys.path, sysconfig.get_path("purelib"), sysconfig.get_path("platlib"), site.getusersitepackages()]
    prefixes = [Path(folder).parent for folder in os.get_exec_path()]
    activated = [folder for prefix in prefixes for folder in sorted(prefix.glob("lib/python3*/site-packages"))]
    return [folder for folder in dict.fromkeys([*map(Path, own), *activated]) if os.access(folder, os.R_OK | os.X_OK)]


def from_pip(pattern: str) -> list[Path]:
    return [path for folder in site_folders() for path in sorted(folder.glob(pattern), reverse=True)]


def versions(home: str, oldest: int) -> list[Path]:
    """A toolkit's usual folder, and then those like `/opt/rocm-6.4.1` beside it, the newest first."""
    usual = Path(home)
    found = {path: [*map(int, re.findall(r"\d+", path.name))] for path in usual.parent.glob(f"{usual.name}-[0-9]*")}
    return [usual, *sorted((path for path in found if found[path][0] >= oldest), key=found.__getitem__, reverse=True)]


def find_tools(names: Sequence[str], variable: str, homes: Sequence[Path]) -> list[str]:
    """A compiler under the folder that the variable names; or else those on the PATH and in their usual places.

    Each folder gives the first of these names that it has.
    """

    def first_in(folder: str) -> str | None:
        return next(filter(None, (shutil.which(name, path=folder) for name in names)), None)

    if home := os.environ.get(variable):
        if not (tool := first_in(f"{home}/bin")):
            lacking = " or ".join(f"bin/{name}" for name in names)
            raise RuntimeError(f"{variable} is {home!r}, which has no {lacking}; unset it, or point it at the toolkit")
        return [tool]
    folders = [*os.get_exec_path(), *(str(home / "bin") for home in homes)]
    tools: dict[str, str] = {}
    for tool in filter(None, map(first_in, folders)):
        tools.setdefault(os.path.realpath(tool), tool)
    return list(tools.values())


def usable(tools: Sequence[str], prepare: Callable[[str], T]) -> list[T]:
    """What each tool that can do the job gives. If there are tools and none can, the error has every reason."""
    prepared = []
    reasons = []
    for tool in tools:
        try:
            prepared.append(prepare(tool))
        except RuntimeError as error:
            reasons.append(str(error))
    if reasons and not prepared:
        raise RuntimeError("\n".join(dict.fromkeys(reasons)))
    return prepared
