"""Compile native libraries into the cache, for this node or for others."""

import argparse
from typing import Any

from .._core import backends
from . import _selection


def _buildable() -> dict[str, Any]:
    return {name: each for name, each in backends.KNOWN.items() if hasattr(each, "build")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "backends",
        nargs="*",
        metavar="BACKEND",
        help=f"{', '.join(_buildable())} (default: this node's GPUs, and cpu if it has none or that is missing)",
    )
    _selection.add_list(parser, "--arch", "such as 8.0 9.0+PTX, gfx942 or aarch64 (default: this node's)")


def run(args: argparse.Namespace) -> int:
    buildable, names = _buildable(), _selection.split(args.backends)
    architectures = [word for value in _selection.split(args.arch) for word in value.replace(";", " ").split()]
    if args.arch and (len(names) != 1 or not architectures):
        raise ValueError(f"--arch {args.arch} needs one backend before it, as in `accelops build cuda --arch 9.0`")
    if unknown := [name for name in names if name not in buildable]:
        raise ValueError(f"{unknown[0]!r} has no library to build; choose from {', '.join(buildable)}")
    if not names:
        names = [name for name, each in buildable.items() if each.present()]
        names += ["cpu"] * (not names or bool(buildable["cpu"].diagnose()))
    for name in names:
        for path, facts in buildable[name].build(architectures).items():
            print(f"{name}: {path}")
            print(f"  for {', '.join(facts['architectures'])} on {facts['machine']}, by {facts['compiler']}")
    return 0
