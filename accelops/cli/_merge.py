"""Merge saved reports into one table, Markdown document or HTML page."""

import argparse
import sys
from pathlib import Path

from . import _files, _render, _report, _saved, _summary
from ._report import Record

_FORMATS = {"table": _render.text, "markdown": _render.markdown, "html": _render.page}
_SUFFIXES = {".md": "markdown", ".html": "html", ".htm": "html"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="reports, or folders of them")
    parser.add_argument("--expect", type=_count, metavar="N", help="fail unless this many nodes were verified")
    parser.add_argument("--format", choices=_FORMATS, help="(default: by the suffix of --output, or else table)")
    parser.add_argument("--output", "-o", metavar="FILE", help="write it here, and print the table of nodes")


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of nodes; pass a whole number from 1 up")
    return int(text)


def run(args: argparse.Namespace) -> int:
    if _files.names_a_folder(args.output):
        raise ValueError(f"--output {args.output!r} is a directory; name a file")
    output = _files.destination("--output", args.output, "report")
    reports: list[Record] = []
    problems = []
    for path in {file.resolve(): file for given in args.paths for file in _saved.files(given)}.values():
        try:
            reports += _saved.load(path)
        except ValueError as error:  # the other nodes still have something to say
            problems.append(str(error))
            print(f"accelops report: {_render.printable(str(error))}", file=sys.stderr)
    checks, benches, doctors, fleets = (
        [report for report in reports if report["format"] == f"accelops-{name}"]
        for name in ("verify", "bench", "doctor", "fleet")
    )
    problems += [
        f"{report['node']['host']}: {problem}"
        for report in (*doctors, *benches)
        for problem in report.get("problems", ())
    ]
    problems += [problem for fleet in fleets for problem in fleet["problems"]]
    problems += _summary.missing_ranks(checks)
    if args.expect and (nodes := _summary.count_nodes(checks)) < args.expect:
        problems.append(f"--expect {args.expect}, but only {nodes} nodes have a verify report")

    name = args.format or _SUFFIXES.get(output.suffix.lower() if output else "", "table")
    document = _summary.of_reports(checks, benches, doctors, problems, wide=name == "html")
    if output:
        if checks or problems:
            print(_render.text(_summary.of_a_fleet(checks, problems)))
        _files.write(_FORMATS[name](document) + "\n", output)
        if not (checks or problems):
            print(f"wrote {output}")
    else:
        print(_FORMATS[name](document))
    return _report.EXIT_CODES[_report.status(checks, problems)]
