"""Hold every backend's outputs and gradients to the CPU's float64 result."""

import argparse
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from .._fleet import record, render, summary, tables
from .._fleet.record import Record
from .._fleet.reports import reduced
from .._fleet.verdicts import Policy, judge
from . import _checks, _files, _gather, _junit, _models, _rank, _report, _selection, _verify_tables, _watched


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _selection.add_arguments(parser, backends="all present but the emulators", dtypes="all")
    _selection.add_list(parser, "--case", "case names, with * as a wildcard (default: all but the model-sized ones)")
    parser.add_argument(
        "--model",
        nargs="+",
        action="extend",
        default=[],
        type=_models.checked_name,
        metavar="PACKAGE:FUNCTION",
        help="check, layer by layer, the model that this function returns with its inputs; operators then need --op",
    )
    parser.add_argument("--full", action="store_true", help="add the model-sized cases")
    parser.add_argument("--dump", type=Path, metavar="DIR", help="save each failing case's tensors here")
    _selection.add_list(
        parser, "--require", "check this backend too, or fail; `accelerator` is any hardware but the CPU"
    )
    parser.add_argument("--junit", metavar="FILE|DIR/", help="also write the results as JUnit XML")
    parser.add_argument(
        "--timeout",
        type=_seconds,
        metavar="SECONDS",
        help="give up after this long (default: under torchrun or with --json DIR/, 900, or 3600 with --full)",
    )


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 1e6:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a time; pass seconds, above 0 and up to a million")


def run(args: argparse.Namespace) -> int:
    return _together(args) if _rank.under_torchrun() else _alone(args)


def _alone(args: argparse.Namespace) -> int:
    started = time.monotonic()
    in_a_folder = _files.names_a_folder(args.json)
    path = _files.destination("--json", args.json, "verify")
    junit = _files.destination("--junit", args.junit, "verify", ".xml")
    _begin(args, own=path, junit=junit)
    if in_a_folder or args.timeout:
        share = (0, 1) if in_a_folder else None  # A scheduler may show each task other devices.
        report = _watched.check(args, share)
        _report.announce(report)
    else:
        report = _checks.assemble(args, _announced(_checks.entries(args)))
    _save(report, own=path, junit=junit)
    _verify_tables.print_results(report, time.monotonic() - started)
    return record.EXIT_CODES[report["status"]]


def _together(args: argparse.Namespace) -> int:
    """Each rank has its own file in a folder, and rank 0 writes every other."""
    first = _rank.place().rank == 0
    in_a_folder = _files.names_a_folder(args.json)
    own = _files.destination("--json", args.json if in_a_folder else None, "verify")
    joint = _files.destination("--json", args.json if first and not in_a_folder else None, "verify")
    junit = _files.destination("--junit", args.junit if first else None, "verify", ".xml")
    _begin(args, own=own, junit=junit, joint=joint)

    def check() -> Record:
        report = _watched.check(args, share=(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])))
        _save(report, own=own)
        return report

    def conclude(reports: Sequence[Record], problems: Sequence[str]) -> int:
        problems = [*problems, *_problems_writing(_fleet_file(reports, problems), joint)]
        problems += _problems_writing(_junit.document(reports, problems), junit)
        ranks = [reduced(report | {"summary": summary.summarize(report["results"])}) for report in reports]
        print(render.text(tables.overview(judge(ranks, problems, Policy(every_run=True)))), flush=True)
        return record.EXIT_CODES[record.status(reports, problems)]

    return _gather.gather(args, check, conclude)


def _begin(args: argparse.Namespace, own: Path | None, junit: Path | None, joint: Path | None = None) -> None:
    """Until the run ends, each of its files says that it did not finish."""
    unfinished = _checks.assemble(args, [{"problems": ["it did not finish"]}])
    _files.write_provisionally(summary.sealed(unfinished), own)
    _files.write_provisionally(_junit.document([unfinished]), junit)
    _files.write_provisionally(_fleet_file([unfinished], problems=[]), joint)
    _checks.jobs(args)  # A wrong name ends every rank now.


def _save(report: Record, own: Path | None, junit: Path | None = None) -> None:
    """A file that cannot be written becomes one of the report's problems, and the results are still shown."""
    report["problems"] += _problems_writing(summary.sealed(report), own)
    report["problems"] += _problems_writing(_junit.document([report]), junit)
    report["status"] = record.status([report])


def _problems_writing(text: str, path: Path | None) -> list[str]:
    try:
        _files.write(text, path)
    except ValueError as error:
        return [str(error)]
    return []


def _fleet_file(reports: Sequence[Record], problems: Sequence[str]) -> str:
    verdict = {"status": record.status(reports, problems), "problems": problems, "reports": reports}
    return record.dumps({"format": "accelops-fleet", "version": record.FORMAT_VERSION, **verdict})


def _announced(entries: Iterator[Record]) -> Iterator[Record]:
    for entry in entries:
        if "backends" in entry:
            _report.announce(entry)
        yield entry
