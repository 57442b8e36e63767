"""Hold every backend's outputs and gradients to the CPU's float64 result."""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from ..testing._parity import Rule
from . import _checks, _junit, _rank, _render, _report, _selection, _summary, _terminal, _watched
from ._report import Record

_FAILURES_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _selection.add_arguments(parser, backends="all present but the emulators", dtypes="all")
    _selection.add_list(parser, "--case", "case names, with * as a wildcard (default: all but the model-sized ones)")
    parser.add_argument("--full", action="store_true", help="add the model-sized cases")
    parser.add_argument("--dump", type=Path, metavar="DIR", help="save each failing case's tensors here")
    _selection.add_list(parser, "--require", "fail unless this backend is checked; `accelerator` is any but the CPU's")
    parser.add_argument("--junit", metavar="FILE|DIR/", help="also write the results as JUnit XML")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        metavar="SECONDS",
        help="give up after this long (default: under torchrun or with --json DIR/, 900, or 3600 with --full)",
    )


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time; pass seconds, above 0 and up to a million")
    return float(text)


def run(args: argparse.Namespace) -> int:
    started, gathering, in_a_folder = time.monotonic(), _rank.under_torchrun(), _report.names_a_folder(args.json)
    _checks.jobs(args)  # a wrong name ends every rank now
    first = not gathering or _rank.place().rank == 0
    own = _report.destination("--json", args.json if first or in_a_folder else None, "verify")
    junit = _report.destination("--junit", args.junit if first else None, "verify", ".xml")
    timeout = args.timeout or (3600 if args.full else 900)

    def check() -> Record:
        if not (gathering or in_a_folder or args.timeout):
            return _checks.assemble(args, _announced(_checks.entries(args)))
        # If this process is killed, an earlier run's file must not stand for it.
        _report.write(_report.dumps(_checks.assemble(args, [{"problems": ["it did not finish"]}])), own)
        report = _watched.check(args, timeout, every_device=gathering or in_a_folder)
        if not gathering:
            _report.announce(report)
        return report

    def check_and_save() -> Record:
        report = check()
        _report.write(_report.dumps(report), own if in_a_folder or not gathering else None)
        return report

    def conclude(reports: Sequence[Record], problems: Sequence[str]) -> int:
        status = _report.status(reports, problems)
        print(_render.text(_summary.of_a_fleet(reports, problems)), flush=True)
        _report.write(_junit.document(reports, problems), junit)
        if not in_a_folder:
            fleet = {"format": "accelops-fleet", "version": _report.FORMAT_VERSION, "status": status}
            _report.write(_report.dumps(fleet | {"reports": reports}), own)
        return _report.EXIT_CODES[status]

    if gathering:
        from ._gather import gather

        return gather(check_and_save, lambda *given: _checks.assemble(args, given), conclude, timeout)
    report = check_and_save()
    _report.write(_junit.document([report]), junit)
    _print_results(report, time.monotonic() - started)
    return _report.EXIT_CODES[report["status"]]


def _announced(entries: Iterator[Record]) -> Iterator[Record]:
    for entry in entries:
        if "backends" in entry:
            _report.announce(entry)
        yield entry


def _print_results(report: Record, seconds: float) -> None:
    groups = defaultdict(list)
    for result in report["results"]:
        groups[tuple(result[key] for key in ("backend", "device", "op", "dtype"))].append(result)
    rows = [[*key, *_figures(groups[key])] for key in sorted(groups, key=lambda key: key[:3])]
    header = "backend", "device", "operator", "dtype", *get_args(Rule), "worst error", "worst share", "result"
    _terminal.print_table(header, rows, text_columns=4)
    failures = [result for result in report["results"] if result["status"] in ("mismatch", "error")]
    for result in failures[:_FAILURES_SHOWN]:
        print(f"\n{result['status'].upper()} " + "{backend} {op} {dtype} {case}: {message}".format(**result))
        print(f"  repeat: {result['repeat']}")
    if len(failures) > _FAILURES_SHOWN:
        print(f"\n... and {len(failures) - _FAILURES_SHOWN} more, which --json FILE lists.")
    for problem in report["problems"]:
        print(f"\nCould not run what was asked: {problem}")
    counts = Counter(result["status"] for result in report["results"])
    print(
        f"\n{report['status'].upper()}: {counts['pass']} agree, {counts['mismatch']} mismatch, "
        f"{counts['error']} could not run, {counts['skip']} skipped, in {seconds:.0f} s"
    )


def _figures(group: Sequence[Record]) -> list[str]:
    tiers = [
        f"{sum(held)}/{len(held)}" if (held := [r["status"] == "pass" for r in group if r["rule"] == rule]) else "-"
        for rule in get_args(Rule)
    ]
    error = max((float(tensor["max_abs_error"]) for r in group for tensor in r["tensors"]), default=None)
    share, status = _summary.worst_share(group), _summary.worst_status(group)
    figures = "-" if error is None else f"{error:.1e}", "-" if share is None else f"{share:.3f}"
    return [*tiers, *figures, status if status == "pass" else status.upper()]
