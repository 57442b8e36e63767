"""Merge saved reports into a verdict for each node: as tables, a page, JSON, a list of bad hosts, or metrics."""

import argparse
import io
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .._fleet import changes, exports, hosts, render, reports, saved, tables
from .._fleet.nodes import Fleet
from .._fleet.record import EXIT_CODES
from .._fleet.verdicts import Policy, judge
from . import _files

_FORMATS: dict[str, Callable[[Fleet], str]] = {
    "table": lambda fleet: render.text(tables.in_full(fleet, wide=False)) + "\n",
    "markdown": lambda fleet: render.markdown(tables.in_full(fleet, wide=False)) + "\n",
    "html": lambda fleet: render.page(tables.in_full(fleet, wide=True)) + "\n",
    "json": exports.as_json,
    "hosts": exports.as_hosts,
    "reasons": exports.as_reasons,
    "prometheus": exports.as_prometheus,
}
_SUFFIXES = {".md": "markdown", ".html": "html", ".htm": "html", ".json": "json", ".prom": "prometheus"}


class _Expected(NamedTuple):
    """One value of --expect, which has either a number of nodes or their names."""

    nodes: int
    names: list[str]
    devices: int | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="reports, or folders of them")
    parser.add_argument(
        "--expect",
        type=_expected,
        action="append",
        default=[],
        metavar="N|HOSTS[:DEVICES]",
        help="fail unless this many nodes, or these, were verified, as in 16 or 'gpu[001-016]:8'; may be repeated",
    )
    parser.add_argument(
        "--expect-devices", type=_devices, metavar="N", help="fail a node that has fewer accelerators than this"
    )
    parser.add_argument("--fail-slow", action="store_true", help="fail a node that is much slower than its like")
    parser.add_argument("--every-run", action="store_true", help="count results even if a later run repeated them")
    parser.add_argument("--baseline", type=Path, metavar="DIR", help="show what has changed since these reports")
    parser.add_argument("--format", choices=_FORMATS, help="(default: by the suffix of --output, or else table)")
    parser.add_argument("--output", "-o", metavar="FILE", help="write it here, and print the table of nodes")


def _expected(text: str) -> _Expected:
    nodes, colon, count = text.partition(":")
    devices = _devices(count) if colon else None
    if nodes.strip().isdecimal():
        if not int(nodes):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number of nodes; pass a whole number from 1 up")
        return _Expected(nodes=int(nodes), names=[], devices=devices)
    try:
        return _Expected(nodes=0, names=hosts.expand(nodes), devices=devices)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{nodes!r:.200} {error}") from None


def _devices(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of devices; pass a whole number from 0 up")
    return int(text)


def _policy(args: argparse.Namespace) -> Policy:
    """Where two values of --expect speak of the same thing, the last one holds."""
    counts = [each for each in args.expect if each.nodes]
    last = counts[-1] if counts else _Expected(nodes=0, names=[], devices=None)
    return Policy(
        nodes=last.nodes,
        hosts={name: each.devices for each in args.expect for name in each.names},
        devices=args.expect_devices if last.devices is None else last.devices,
        fail_slow=args.fail_slow,
        every_run=args.every_run,
    )


def run(args: argparse.Namespace) -> int:
    if _files.names_a_folder(args.output):
        raise ValueError(f"--output {args.output!r} is a directory; name a file")
    if args.baseline and not args.baseline.exists():
        raise ValueError(f"--baseline {str(args.baseline)!r} does not exist; name an earlier run's reports")
    output = _files.destination("--output", args.output, "report")
    policy = _policy(args)
    fleet = _judged(args.paths, policy)
    if args.baseline:
        baseline = _judged([args.baseline], policy)
        if all(not node.standing.latest and node.verdict not in ("unchecked", "slow") for node in baseline.nodes):
            raise ValueError(f"--baseline {str(args.baseline)!r} has no results; name an earlier run's reports")
        changes.compare(fleet, baseline)

    name = args.format or _SUFFIXES.get(output.suffix.lower() if output else "", "table")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A device's name need not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    if name in ("hosts", "reasons"):
        for problem in exports.left_out(fleet):
            _warn(problem)
    if output:
        try:  # A full disk does not cost the table, nor a closed pipe the file.
            _files.write(_FORMATS[name](fleet), output)
        finally:
            print(render.text(tables.overview(fleet)))
    else:
        print(_FORMATS[name](fleet), end="")
    return EXIT_CODES[fleet.status]


def _judged(paths: Sequence[Path], policy: Policy) -> Fleet:
    files = {file.resolve(): file for path in paths for file in saved.files(path) if not _is_standard_output(file)}
    found, problems = reports.read(files.values())
    if not found and not problems:
        raise ValueError(f"{paths[0]} holds only the output of a merge; name the reports of `accelops verify`")
    for problem in problems:
        _warn(problem)
    return judge(found, problems, policy)


def _is_standard_output(file: Path) -> bool:
    """With `>reports/fleet.json`, the shell has put an empty file among the reports."""
    with suppress(OSError):
        return file.samefile("/dev/stdout")
    return False


def _warn(problem: str) -> None:
    print(f"accelops report: {render.printable(problem)}", file=sys.stderr)
