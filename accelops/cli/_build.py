"""Compile native libraries into the cache, for this node or for others."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._core import backends
from ..extend import Operator
from ..extend._installed import installed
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
    _selection.add_list(
        parser, "--op", "build only these operators' own sources, as in 'mylib::*' (default: accelops' and everyone's)"
    )
    parser.add_argument(
        "--in-place", action="store_true", help="put the libraries of --op beside their sources, for a package's wheel"
    )


def run(args: argparse.Namespace) -> int:
    buildable, names = _buildable(), _selection.split(args.backends)
    architectures = [word for value in _selection.split(args.arch) for word in value.replace(";", " ").split()]
    if args.arch and (len(names) != 1 or not architectures):
        raise ValueError(f"--arch {args.arch} needs one backend before it, as in `accelops build cuda --arch 9.0`")
    if unknown := [name for name in names if name not in buildable]:
        raise ValueError(f"{unknown[0]!r} has no library to build; choose from {', '.join(sorted(buildable))}")
    if not names:
        names = [name for name, each in buildable.items() if each.present()]
        if not names or buildable["cpu"].diagnose():
            names.append("cpu")
    operators = _with_sources(args)
    takers = [name for name, each in buildable.items() if hasattr(each, "build_sources")]
    if args.op and (others := [name for name in names if name not in takers]):
        raise ValueError(f"--op builds nothing for {others[0]!r}; name any of {', '.join(takers)} before it")
    for name in names:
        if not args.op:
            _print(name, buildable[name].build(architectures))
        if name in takers:
            for operator in operators:
                _print(name, buildable[name].build_sources(operator, architectures, args.in_place))
    return 0


def _with_sources(args: argparse.Namespace) -> list[Operator[object]]:
    if args.in_place and not args.op:
        raise ValueError("--in-place writes into a package; name its operators, as in `--op 'mylib::*'`")
    chosen = _selection.operators(args) if args.op else installed().operators.values()
    operators = [operator for operator in chosen if operator.sources]
    if args.op and not operators:
        raise ValueError(f"--op {' '.join(args.op)} selects no operator that has `sources`, so it has nothing to build")
    return operators


def _print(name: str, libraries: Mapping[Path, Mapping[str, Any]]) -> None:
    for path, facts in libraries.items():
        print(f"{name}: {path}")
        print(f"  for {', '.join(facts['architectures'])} on {facts['machine']}, by {facts['compiler']}")
