"""A `verify` report of one process, as it is printed."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import get_args

from .._fleet import summary
from .._fleet.record import FAILED, Record, worst_status
from ..testing._parity import Rule
from ._terminal import print_table

_FAILURES_SHOWN = 20


def print_results(report: Record, seconds: float) -> None:
    results = report["results"]
    _print_table(results)
    failures = [result for result in results if result["status"] in FAILED]
    for result in failures[:_FAILURES_SHOWN]:
        print(f"\n{result['status'].upper()} " + "{backend} {op} {dtype} {case}: {message}".format(**result))
        print(f"  repeat: {result['repeat']}")
    if len(failures) > _FAILURES_SHOWN:
        print(f"\n... and {len(failures) - _FAILURES_SHOWN} more, which --json FILE lists.")
    for result in results:
        if result["message"] and (result["case"] == "-" or result["status"] == "pass"):
            print("\nSKIPPED on {backend}, in {op}: {message}".format(**result))
    for problem in report["problems"]:
        print(f"\nCould not run what was asked: {problem}")
    counts = Counter(result["status"] for result in results)
    print(
        f"\n{report['status'].upper()}: {counts['pass']} agree, {counts['mismatch']} mismatch, "
        f"{counts['error']} could not run, {counts['skip']} skipped, in {seconds:.0f} s"
    )


def _print_table(results: Sequence[Record]) -> None:
    groups = defaultdict(list)
    for result in results:
        groups[result["backend"], result["device"], result["op"], result["dtype"]].append(result)
    has_models = any(result["rule"] == "layers" for result in results)
    rules = [rule for rule in get_args(Rule) if rule != "layers" or has_models]
    keys = sorted(groups, key=lambda key: key[:3])  # The dtypes stay in the order in which they ran.
    rows = [[*key, *_figures(groups[key], rules)] for key in keys]
    header = "backend", "device", "operator", "dtype", *rules, "worst error", "worst share", "result", "ran"
    print_table(header, rows, text_columns=4)


def _figures(group: Sequence[Record], rules: Sequence[str]) -> list[str]:
    cells = []
    for rule in rules:
        statuses = [result["status"] for result in group if result["rule"] == rule]
        cells.append(f"{statuses.count('pass')}/{len(statuses)}" if statuses else "-")
    errors = [float(tensor["max_abs_error"]) for result in group for tensor in result["tensors"]]
    share = summary.worst_share(group)
    status = worst_status(result["status"] for result in group)
    return [
        *cells,
        f"{max(errors):.1e}" if errors else "-",
        "-" if share is None else format(share, ".3f" if share < 1000 else ".1e"),
        status if status == "pass" else status.upper(),
        ", ".join(summary.paths(group)) or "-",
    ]
