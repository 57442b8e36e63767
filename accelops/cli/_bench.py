"""Time each operator beside the best that PyTorch can do without it."""

import argparse
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _audit, _backend
from .._cases import Case, Peer, Row
from .._operator import Operator
from ..testing import _inputs
from ..testing._parity import dtype_name
from . import _measure, _report, _selection, _terminal
from ._measure import Work

Record = dict[str, Any]
_PASSES = "forward", "forward+backward"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _selection.add_arguments(parser, backends="the selected one", dtypes="float32")
    _selection.add_list(parser, "--row", "row names, with * as a wildcard (default: all)")
    _selection.add_list(parser, "--layout", "contiguous, permuted (default: contiguous)")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--scaling", action="store_true", help="also time each row at ten times the batch and the area")


def run(args: argparse.Namespace) -> int:
    targets = _selection.targets(args, [_backend.backend()])
    if len(targets) != 1:
        raise ValueError(f"{len(targets)} backends fit these options; name one with --backend")
    backend, device = targets[0]
    operators = _selection.operators(args)
    names = _selection.matching("--row", args.row, (row.case.name for op in operators for row in op.rows))
    rows = [(operator, row) for operator in operators for row in operator.rows if row.case.name in names]
    layouts = _selection.matching("--layout", args.layout or ["contiguous"], ["contiguous", "permuted"])
    jobs = list(itertools.product(_selection.dtypes(args.dtype or ["float32"]), layouts, rows))
    report = _report.begin("bench", targets, args.seed, args.json)

    _measure.prepare()
    limits = report["limits"] = _measure.machine_limits(device)
    print(f"limits: {limits['bytes_per_second'] / 1e9:.0f} GB/s, {limits['operations_per_second'] / 1e9:.0f} GFLOP/s")
    report["results"], report["scaling"] = [], []
    with _backend.using(backend):
        for dtype, layout, (operator, row) in _terminal.progress(
            jobs, lambda job: f"{job[2][1].case.name} {job[0]} {job[1]}"
        ):
            bench = _Bench(operator, row._replace(case=replace(row.case, layout=layout)), dtype, device, args.seed)
            peers = [p for p in operator.peers if find_spec(p.requires) and not (p.compiles and args.no_compile)]
            report["results"] += bench.compare(peers, limits)
            report["scaling"] += bench.scale() if args.scaling else []
        report["overhead"] = [_overhead(operator, device) for operator in dict(rows)]
    report["means"] = _means(report["results"])
    _print(report)
    _report.save(report, args.json)
    return 0


class _Bench:
    def __init__(self, operator: Operator, row: Row, dtype: torch.dtype, device: torch.device, seed: int) -> None:
        self.operator, self.row, self.dtype, self.device, self.seed = operator, row, dtype, device, seed
        self.key = {"op": operator.name, "row": row.case.name, "dtype": dtype_name(dtype), "layout": row.case.layout}

    def tensors(self, case: Case) -> list[Tensor]:
        drawn = _inputs.draw(self.operator, case, self.dtype, self.seed)
        return _inputs.place(self.operator, drawn, case.layout, self.device)

    def compare(self, peers: Sequence[Peer], limits: dict[str, float]) -> list[Record]:
        case = self.row.case
        tensors = self.tensors(case)
        if any(peer.compiles for peer in peers):
            torch.compiler.reset()  # past its limit of recompilations, torch.compile would run the peer eagerly
        records = []
        for index, name in enumerate(_PASSES):
            ours = _work(self.row.call, tensors, name)
            entries: list[Record] = [{"name": peer.name} for peer in peers]
            works = [_work(peer.run, tensors, name, case.options) for peer in peers]
            running = [(entry, work) for entry, work in zip(entries, works, strict=True) if _runs(work, entry)]
            seconds, *others = _measure.seconds([ours, *(work for _, work in running)], self.device)
            for (entry, work), time in zip(running, others, strict=True):
                entry |= {
                    "seconds": time,
                    "ratio": time / seconds,
                    "peak_bytes": _measure.peak_bytes(work, self.device),
                }
            with _audit.audit() as audit:
                ours()
            # Backward reads the operands again, with grad_output, and writes as much as the operands.
            moved = tensors[0].nbytes * (1 + index) + sum(tensor.nbytes for tensor in tensors[1:]) * (1 + 2 * index)
            operations = self.operator.operations(case.extent, case.options) * (1 + 2 * index)
            least = max(moved / limits["bytes_per_second"], operations / limits["operations_per_second"])
            peak = _measure.peak_bytes(ours, self.device)
            figures = {"seconds": seconds, "peak_bytes": peak, "share_of_limit": least / seconds}
            records.append(self.key | {"pass": name, "kernels": audit.kernels, **figures, "peers": entries})
        return records

    def scale(self) -> list[Record]:
        """Forward and backward at ten times the size, over the same at the row's own."""
        case, extent = self.row.case, self.row.case.extent
        larger = {
            "batch": extent._replace(batch=10 * extent.batch),
            "area": extent._replace(height=5 * extent.height, width=2 * extent.width),
        }
        records = []
        for name, grown in larger.items():
            works = [_work(self.row.call, self.tensors(replace(case, extent=e)), _PASSES[1]) for e in (extent, grown)]
            times, peaks = _measure.seconds(works, self.device), [_measure.peak_bytes(w, self.device) for w in works]
            work = [self.operator.operations(e, case.options) for e in (extent, grown)]
            ratios = {"operations": work[1] / work[0], "time": times[1] / times[0], "memory": peaks[1] / peaks[0]}
            records.append(self.key | {"grown": name, **ratios})
        return records


def _work(function: Callable[..., Tensor], tensors: Sequence[Tensor], name: str, *options: Any) -> Work:
    grad_output, *inputs = tensors
    if name == "forward":
        return lambda: function(*inputs, *options)
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return lambda: torch.autograd.grad(function(*leaves, *options), leaves, grad_output)


def _runs(work: Work, entry: Record) -> bool:
    try:
        work()
    except (RuntimeError, ImportError) as error:  # a peer may lack this dtype or device; the table says so
        entry["error"] = str(error).partition("\n")[0]
    return "error" not in entry


def _overhead(operator: Operator, device: torch.device) -> Record:
    _, *inputs = _Bench(operator, operator.tiny, torch.float32, device, 0).tensors(operator.tiny.case)
    image = torch.ones(operator.tiny.case.extent, device=device)
    weight = torch.ones(image.shape[1], image.shape[1], 3, 3, device=device)
    ours, conv2d = _measure.seconds([lambda: operator.tiny.call(*inputs), lambda: F.conv2d(image, weight)], device)
    return {"op": operator.name, "seconds": ours, "conv2d_seconds": conv2d, "ratio": ours / conv2d}


def _means(results: Sequence[Record]) -> list[Record]:
    """The geometric mean, over each operator's rows, of the ratio to its eager peer."""
    keys, ratios = ("op", "dtype", "layout", "pass"), defaultdict(list)
    for record in results:
        if "ratio" in record["peers"][0]:
            ratios[tuple(record[key] for key in keys)].append(record["peers"][0]["ratio"])
    return [
        dict(zip(keys, key, strict=True)) | {"rows": len(values), "ratio": statistics.geometric_mean(values)}
        for key, values in ratios.items()
    ]


def _print(report: Record) -> None:
    lines = []
    for record in report["results"]:
        key = [record[name] for name in ("row", "dtype", "layout", "pass")]
        for entry in record, *record["peers"]:
            if "error" in entry:
                print(f"{entry['name']} cannot run {' '.join(key)}: {entry['error']}")
                continue
            cost = f"{entry['seconds'] * 1e3:.2f}", f"{entry['peak_bytes'] / 2**20:.1f}"
            if entry is record:
                lines.append([*key, "accelops", *cost, "", f"{record['share_of_limit']:.0%}"])
            else:
                lines.append([*[""] * len(key), entry["name"], *cost, f"{entry['ratio']:.1f}x", ""])
    header: Sequence[str] = "row", "dtype", "layout", "pass", "kernel", "ms", "peak MiB", "our speed-up", "of the limit"
    _terminal.print_table(header, lines, text_columns=5)

    lines = [
        [*(m[key] for key in ("op", "dtype", "layout", "pass", "rows")), f"{m['ratio']:.1f}x"] for m in report["means"]
    ]
    _terminal.print_table(("operator", "dtype", "layout", "pass", "rows", "mean speed-up over eager"), lines, 4)
    lines = [
        [r["op"], f"{r['seconds'] * 1e6:.1f}", f"{r['conv2d_seconds'] * 1e6:.1f}", f"{r['ratio']:.2f}x"]
        for r in report["overhead"]
    ]
    _terminal.print_table(("tiny call", "us", "F.conv2d us", "ours over it"), lines, 1)
    if report["scaling"]:
        header = "row", "dtype", "layout", "grown", "operations", "time", "memory"
        lines = [
            [*(r[key] for key in header[:4]), *(f"{r[key]:.1f}x" for key in header[4:])] for r in report["scaling"]
        ]
        _terminal.print_table(header, lines, 4)
