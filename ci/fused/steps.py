"""One step, in a process that has the right Triton. Each prints what it has checked, and yields its faults."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from typing import Protocol

import torch
from triton.runtime.interpreter import interpreter_builder

from accelops.cli import _main, _selection
from accelops.extend import Case, Operator
from accelops.extend._operator import OPERATORS

from .builds import Builds


class Checker(Protocol):
    def check(self, operator: Operator[object], cases: Sequence[Case], dtypes: Sequence[torch.dtype]) -> Iterator[str]:
        """Print what is checked, and yield the faults."""

    def summary(self) -> str: ...


def run(step: str, args: argparse.Namespace) -> Iterator[str]:
    for module in args.load:
        import_module(module)
    folder = args.out / step
    folder.mkdir(parents=True, exist_ok=True)
    operators = _operators(args.op)
    if step == "interpreter":
        yield from _interpret(operators, args, folder)
        return
    on_ascend = step in ("hivm", "linalg")
    dtypes = [dtype for dtype in _selection.dtypes(args.dtype) if not (on_ascend and dtype == torch.float64)]
    if not dtypes:
        raise SystemExit(f"an NPU has no float64; add another --dtype, or leave out step {step}")
    if step == "linalg":
        chosen = [_cases(operator, args.case) for operator in operators]
    else:
        chosen = [_selected(operator, operator.suite.rows, "--row", args.row) for operator in operators]
    checker = _checker(step, folder)
    for operator, cases in zip(operators, chosen, strict=True):
        yield from checker.check(operator, cases, dtypes)
    print(f"== {step}: {checker.summary()}")


def _interpret(operators: Sequence[Operator[object]], args: argparse.Namespace, folder: Path) -> Iterator[str]:
    # The interpreter would spend a third of its time on tests for overflow whose results it never reads.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    for operator in operators:
        command = ["verify", "--backend", "triton", "--op", operator.name, "--dtype", *args.dtype]
        command += ["--case", *(case.name for case in _cases(operator, args.case))]
        if _main.main([*command, "--json", str(folder / f"{operator.name}.json")]):
            yield f"{operator.name} fails `accelops verify`"


def _checker(step: str, folder: Path) -> Checker:
    """Each target's module imports only beside its own Triton."""
    if step in ("sm_90", "gfx942"):
        from . import gpus

        assembly = "ptx" if step == "sm_90" else "amdgcn"
        return Builds(gpus.TARGETS[step], gpus.figures, gpus.faults, folder, kept=[assembly])
    from . import ascend, parity

    ascend.prepare()
    if step == "linalg":
        return parity.Parity(folder)
    return Builds(ascend.TARGET, ascend.figures, ascend.faults, folder, kept=["ttadapter", "npubin"])


def _operators(patterns: Sequence[str]) -> list[Operator[object]]:
    """Those that have Triton kernels."""
    for operator in list(OPERATORS.values()):
        operator.load("triton")
    names = [name for name, operator in OPERATORS.items() if any("triton" in k.backends for k in operator.kernels)]
    return [OPERATORS[name] for name in _selection.matching("--op", patterns, sorted(names))]


def _cases(operator: Operator[object], patterns: Sequence[str]) -> list[Case]:
    return _selected(operator, [case for case in operator.suite.cases if not case.large], "--case", patterns)


def _selected(operator: Operator[object], cases: Sequence[Case], flag: str, patterns: Sequence[str]) -> list[Case]:
    """A pattern is a case's name, or OPERATOR/NAME. Every operator must keep a case, so that none goes unchecked."""
    whole = [pattern if "/" in pattern else f"*/{pattern}" for pattern in patterns]
    chosen = [case for case in cases if any(fnmatchcase(f"{operator.name}/{case.name}", each) for each in whole)]
    if not chosen:
        known = ", ".join(case.name for case in cases)
        raise SystemExit(f"{flag} selects nothing of {operator.name}; leave it out with --op, or add one of {known}")
    return chosen
