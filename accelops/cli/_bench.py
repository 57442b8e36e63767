"""Time each operator beside the best that PyTorch can do without it, or count its work on an emulator."""

import argparse
import itertools
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from .._benchmark import costs, measure
from .._benchmark.rows import ACCELERATOR_BATCH, Bench, Choosing, laid_out, overhead
from .._benchmark.steps import Step
from .._benchmark.steps import steps as all_steps
from .._core import backends
from .._fleet.record import Record, dumps
from ..compat._finder import ORIGIN
from ..extend._installed import installed
from ..testing._parity import dtype_name
from . import _files, _report, _selection, _terminal
from ._bench_tables import print_counts, print_tables

_UNITS = {
    "bytes_per_second": "GB/s",
    "operations_per_second": "GFLOP/s",
    "cache_bytes_per_second": "GB/s from the cache",
}
_UNFINISHED = "bench was cut off, so some rows are missing"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _selection.add_arguments(parser, backends="the selected one", dtypes="float32")
    _selection.add_list(parser, "--row", "row names, with * as a wildcard (default: all)")
    _selection.add_list(parser, "--layout", "usual, other: each row's own memory format, or the other (default: usual)")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--choices", action="store_true", help="also try each other kernel that a GPU has for a row")
    parser.add_argument("--scaling", action="store_true", help="also time each row at ten times the batch and the area")


def run(args: argparse.Namespace) -> int:
    targets = _selection.targets(args, [backends.backend()])
    if len(targets) != 1:
        raise ValueError(f"{len(targets)} backends fit these options; name one with --backend")
    backend, device = targets[0]
    if backend.execution != "hardware" and not isinstance(backend, costs.Counting):
        raise ValueError(f"backend {backend.name!r} is emulated, so its times say nothing of a GPU; name another")
    counts = isinstance(backend, costs.Counting)
    if counts and args.scaling:
        raise ValueError(f"--scaling compares times, and backend {backend.name!r} has only counts; leave it out")
    operators = _selection.operators(args)
    rows = [(op, row) for op in operators for row in op.suite.rows if row.on_cpu or counts or device.type != "cpu"]
    steps = [step for step in all_steps() if step.op in [operator.name for operator in operators] and not counts]
    names = _selection.matching("--row", args.row, [*(row.name for _, row in rows), *(s.name for s in steps)])
    rows, steps = [each for each in rows if each[1].name in names], [s for s in steps if s.name in names]
    layouts = _selection.matching("--layout", args.layout or ["usual"], ["usual", "other"])
    dtypes = _selection.dtypes(args.dtype or ["float32"])
    path = _files.destination("--json", args.json, "bench")
    _report.announce(report := _report.begin("bench", targets, seed=args.seed))

    measure.prepare(keeps_memory=not counts)
    torch.manual_seed(args.seed % 2**64)
    report |= {"results": [], "scaling": [], "steps": [], "overhead": [], "means": [], "problems": [_UNFINISHED]}
    benches = [
        Bench(operator, laid_out(operator, row, layout), dtype, device, args.seed)
        for dtype, layout, (operator, row) in itertools.product(dtypes, layouts, rows)
    ]
    saving = _saving(benches, report, path)
    with backends.using(backend):
        if isinstance(backend, costs.Counting):
            report["counts"] = []
            for bench in saving:
                report["counts"] += costs.count(bench, backend, choices=args.choices)
            print_counts(report["counts"])
        else:
            _time_rows(saving, targets[0], args, report)
            jobs = _terminal.progress(list(itertools.product(dtypes, steps)), lambda job: job[1].name)
            report["steps"] = [_step(step, dtype, device) for dtype, step in jobs]
            report["overhead"] = [overhead(operator, device) for operator in dict(rows) if operator.suite.tiny]
            print_tables(report)
    report["problems"] = list(installed().failures.values())
    for problem in report["problems"]:
        print(f"accelops bench: {problem}", file=sys.stderr)
    _files.write(dumps(report), path)
    return 2 if report["problems"] else 0


def _saving(benches: Sequence[Bench], report: Record, path: Path | None) -> Iterator[Bench]:
    """The report is saved after each row, so that a run that is cut off keeps what it has."""
    for bench in _terminal.progress(benches, lambda bench: " ".join(bench.key.values())):
        yield bench
        _files.write_provisionally(dumps(report), path)


def _time_rows(benches: Iterable[Bench], target: _report.Target, args: argparse.Namespace, report: Record) -> None:
    backend, device = target
    choices = backend if args.choices and isinstance(backend, Choosing) else None
    limits = report["limits"] = measure.machine_limits(backend, device)
    print("limits:", ", ".join(f"{rate / 1e9:.0f} {_UNITS[name]}" for name, rate in limits.items()))
    copies = report["batch_factor"] = 1 if device.type == "cpu" else ACCELERATOR_BATCH
    if copies > 1:
        print(f"each row that has a batch axis runs at {copies} times its batch")
    for bench in benches:
        peers = [
            p for p in bench.operator.suite.peers if _installed(p.requires) and not (p.compiles and args.no_compile)
        ]
        report["results"] += bench.compare(peers, limits, copies, choices)
        report["scaling"] += bench.scale() if args.scaling else []
        report["means"] = _means(report["results"])


def _installed(module: str) -> bool:
    """Under `accelops run`, that name could be ourselves."""
    return (spec := find_spec(module)) is not None and spec.origin not in (None, ORIGIN)


def _step(step: Step, dtype: torch.dtype, device: torch.device) -> Record:
    ours, peer = measure.seconds(step.build(dtype, device), device)
    figures = {"seconds": ours, "peer": step.peer, "peer_seconds": peer, "ratio": peer / ours}
    return {"op": step.op, "row": step.name, "dtype": dtype_name(dtype), **figures}


def _means(results: Sequence[Record]) -> list[Record]:
    """The geometric mean, over each family of rows, of the ratio to its eager peer."""
    keys, ratios = ("family", "dtype", "layout", "pass"), defaultdict(list)
    for record in results:
        if "ratio" in record["peers"][0]:
            ratios[tuple(record[key] for key in keys)].append(record["peers"][0]["ratio"])
    return [
        dict(zip(keys, key, strict=True)) | {"rows": len(values), "ratio": statistics.geometric_mean(values)}
        for key, values in ratios.items()
    ]
