"""The options that choose what `verify` and `bench` run. Each takes several values, and may be repeated."""

import argparse
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import torch

from .._core import backends
from .._core.definition import DTYPES
from ..extend import Backend, Operator
from ..extend._installed import installed, whole_operators
from ..testing._matches import usable_device
from ..testing._parity import dtype_name

_DTYPES = {dtype_name(dtype): dtype for dtype in DTYPES}


def add_list(parser: argparse.ArgumentParser, flag: str, help: str) -> None:
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar="NAME", help=help)


def add_arguments(parser: argparse.ArgumentParser, backends: str, dtypes: str) -> None:
    add_list(parser, "--backend", f"as `accelops doctor` lists them (default: ACCELOPS_BACKEND, or else {backends})")
    parser.add_argument("--device", help="a torch device such as cuda:1 (default: each backend's own)")
    add_list(parser, "--op", f"{', '.join(whole_operators())}, or another package's, as in 'mylib::*' (default: all)")
    add_list(parser, "--dtype", f"{', '.join(_DTYPES)} (default: {dtypes})")
    parser.add_argument("--seed", type=seed, default=0, help="the same inputs on every node (default: 0)")
    parser.add_argument(
        "--json", metavar="FILE|DIR/", help="also write the report; in a folder, one for each host and rank"
    )


def seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a seed; pass a whole number from 0 up")
    return int(text)


def split(values: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(part.strip() for value in values for part in value.split(",")))


def matching(flag: str, values: Sequence[str], names: Iterable[str]) -> list[str]:
    """The names that any of the values, which may hold wildcards, selects. Each value must select something."""
    names, patterns = list(dict.fromkeys(names)), split(values) or ["*"]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(f"{flag} {pattern!r} matches nothing; choose from {', '.join(names)}")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def operators(args: argparse.Namespace) -> list[Operator[object]]:
    """Another package's operator goes by its full name, or by its own part of that if no other has it."""
    found, failures = installed()
    endings = Counter(name.rpartition("::")[2] for name in found)
    short = {name.rpartition("::")[2]: name for name in found if endings[name.rpartition("::")[2]] == 1}
    patterns = [short.get(pattern, pattern.removeprefix("accelops::")) for pattern in split(args.op)]
    try:
        return [found[name] for name in matching("--op", patterns, found)]
    except ValueError as error:
        raise ValueError("\n".join([str(error), *failures.values()])) from None


def dtypes(values: Sequence[str]) -> list[torch.dtype]:
    return [_DTYPES[name] for name in matching("--dtype", values, _DTYPES)]


def targets(args: argparse.Namespace, default: Sequence[Backend]) -> list[tuple[Backend, torch.device]]:
    """The backends to run, each with its device. One that is asked for by name must be able to run."""
    named = [backends.find(name, "--backend") for name in split(args.backend)]
    if not named and backends.REQUESTED:
        named = [backends.backend()]
    if args.device is None:
        return [(backend, backend.device) for backend in named or default]
    chosen = usable_device(args.device, argument="--device")
    for backend in named:
        if not backends.serves(backend, chosen):
            raise ValueError(f"backend {backend.name!r} does not serve --device {chosen}; leave one of them out")
    return [(backend, chosen) for backend in named or default if backends.serves(backend, chosen)]
