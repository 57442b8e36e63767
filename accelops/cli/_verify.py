"""Hold every backend's outputs and gradients to the CPU's float64 result."""

import argparse
import os
import shlex
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import get_args

import torch
from torch import Tensor

from .. import _backend
from .._backend import Backend
from .._cases import Case
from .._operator import Operator
from ..testing._parity import Result, Rule, Trial, dtype_name
from . import _report, _selection, _terminal

_FAILURES_SHOWN = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _selection.add_arguments(parser, backends="all present but the emulators", dtypes="all")
    _selection.add_list(parser, "--case", "case names, with * as a wildcard (default: all but the model-sized ones)")
    parser.add_argument("--full", action="store_true", help="add the model-sized cases")
    parser.add_argument("--dump", type=Path, metavar="DIR", help="save each failing case's tensors here")
    _selection.add_list(parser, "--require", "fail unless this backend is checked; `accelerator` is any but the CPU's")


def run(args: argparse.Namespace) -> int:
    started = time.monotonic()
    targets = _selection.targets(args, _backend.unasked())
    jobs = _jobs(args)
    if args.dump:
        _report.writable_directory("--dump", args.dump)
    report = _report.begin("verify", targets, args.seed, args.json)
    problems = _unmet_requirements(args.require, targets)
    results = []
    for job in _terminal.progress(
        [] if problems else jobs, lambda job: f"{job[0].name} {job[1].name} {dtype_name(job[2])}"
    ):
        trial = Trial(*job, args.seed)
        for target in targets:
            result, actual = trial.run(*target)
            results.append(result)
            if args.dump and _failed(result):
                result.message += f"\n  tensors: {_dump(trial, target[0], result, actual, args.dump)}"

    counts = Counter(result.status for result in results)
    problems += _not_run(args, targets, results) if not problems else []
    status, code = (
        ("mismatch", 1) if counts["mismatch"] else ("error", 2) if problems or counts["error"] else ("pass", 0)
    )
    _print_results(results, args.seed)
    for problem in problems:
        print(f"\nCould not run what was asked: {problem}")
    print(
        f"\n{status.upper()}: {counts['pass']} agree, {counts['mismatch']} mismatch, {counts['error']} could not run, "
        f"{counts['skip']} skipped, in {time.monotonic() - started:.0f} s"
    )
    records = [asdict(result) | {"repeat": repeat_command(result, args.seed)} for result in results]
    _report.save(report | {"status": status, "full": args.full, "problems": problems, "results": records}, args.json)
    return code


def _jobs(args: argparse.Namespace) -> list[tuple[Operator, Case, torch.dtype]]:
    """A model-sized case runs under --full, or when it is named outright."""
    cases = [(operator, case) for operator in _selection.operators(args) for case in operator.cases]
    cases = [
        (op, case) for op, case in cases if args.full or not case.large or case.name in _selection.split(args.case)
    ]
    names = _selection.matching("--case", args.case, (case.name for _, case in cases))
    return [(op, case, dtype) for op, case in cases if case.name in names for dtype in _selection.dtypes(args.dtype)]


def _unmet_requirements(required: Sequence[str], targets: Sequence[tuple[Backend, torch.device]]) -> list[str]:
    met = {backend.name for backend, _ in targets}
    if any(backend.device.type != "cpu" and backend.execution == "hardware" for backend, _ in targets):
        met.add("accelerator")
    return [
        f"--require {name}, but no such backend is among those to check; `accelops doctor` says why"
        for name in _selection.split(required)
        if name not in met
    ]


def _not_run(
    args: argparse.Namespace, targets: Sequence[tuple[Backend, torch.device]], results: Sequence[Result]
) -> list[str]:
    ran = {result.backend for result in results if result.status != "skip"}
    problems = [f"no case ran on {backend.name}" for backend, _ in targets if backend.name not in ran]
    if args.dtype:
        problems += dict.fromkeys(result.message for result in results if result.status == "skip")
    if not any(backend.automatic for backend, _ in targets) and not (args.backend or _backend.REQUESTED):
        problems.append("no backend that serves calls on its own was checked; `accelops doctor` says why")
    return problems


def _failed(result: Result) -> bool:
    return result.status in ("mismatch", "error")


def repeat_command(result: Result, seed: int) -> str:
    """With the instruction set and the thread count, which decide how a kernel splits its sums."""
    environment = {"ACCELOPS_CPU_ISA": os.environ.get("ACCELOPS_CPU_ISA"), "OMP_NUM_THREADS": torch.get_num_threads()}
    words = ["accelops", "verify"]
    for option in "backend", "device", "op", "dtype", "case":
        words += f"--{option}", getattr(result, option)
    prefix = "".join(f"{name}={shlex.quote(str(value))} " for name, value in environment.items() if value)
    return prefix + shlex.join([*words, "--seed", str(seed)])


def _dump(trial: Trial, backend: Backend, result: Result, actual: Sequence[Tensor], directory: Path) -> Path:
    inputs = ["grad_output", *(operand.name for operand in trial.operator.operands)]
    content = {
        "options": trial.case.options._asdict(),
        "layout": trial.case.layout,
        "inputs": dict(zip(inputs, trial.inputs, strict=False)),
        "actual": {name: tensor.clone() for name, tensor in zip(trial.names, actual, strict=False)},
    }
    if actual:
        for key, column in ("expected", trial.expected), ("allowed", trial.allowed(result, backend)):
            content[key] = dict(zip(trial.names, column, strict=True))
    path = directory / f"{result.backend}-{result.op}-{result.dtype}-{result.case}-seed{trial.seed}.pt"
    torch.save(content, path)
    return path


def _print_results(results: Sequence[Result], seed: int) -> None:
    groups = defaultdict(list)
    for result in results:
        groups[result.backend, result.device, result.op, result.dtype].append(result)
    rows = []
    for key in sorted(groups, key=lambda key: key[:3]):
        group = groups[key]
        tiers = [
            f"{sum(held)}/{len(held)}" if (held := [r.status == "pass" for r in group if r.rule == rule]) else "-"
            for rule in get_args(Rule)
        ]
        error = max((tensor.max_abs_error for r in group for tensor in r.tensors), default=None)
        share = max((t.tolerance_share for r in group if r.rule != "exact" for t in r.tensors), default=None)
        status = next(s for s in ("mismatch", "error", "pass", "skip") if any(r.status == s for r in group))
        figures = "-" if error is None else f"{error:.1e}", "-" if share is None else f"{share:.3f}"
        rows.append([*key, *tiers, *figures, status if status == "pass" else status.upper()])
    header = "backend", "device", "operator", "dtype", *get_args(Rule), "worst error", "worst share", "result"
    _terminal.print_table(header, rows, text_columns=4)
    failures = [result for result in results if _failed(result)]
    for result in failures[:_FAILURES_SHOWN]:
        print(f"\n{result.status.upper()} {result.backend} {result.op} {result.dtype} {result.case}: {result.message}")
        print(f"  repeat: {repeat_command(result, seed)}")
    if len(failures) > _FAILURES_SHOWN:
        print(f"\n... and {len(failures) - _FAILURES_SHOWN} more, which --json FILE lists.")
