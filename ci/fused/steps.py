"""One step, in a process that has the right Triton. Each prints what it has checked, and yields its faults."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from importlib import import_module

from accelops.cli import _selection
from accelops.extend import Case, Operator
from accelops.extend._operator import OPERATORS

from .builds import Builds

Job = tuple[Operator[object], Case]


def run(step: str, args: argparse.Namespace) -> Iterator[str]:
    for module in args.load:
        import_module(module)
    builds = _builds(step, args)
    builds.folder.mkdir(parents=True, exist_ok=True)
    for operator, row in _selected(args.op, "--row", args.row, lambda operator: operator.suite.rows):
        yield from builds.check(operator, row, _selection.dtypes(args.dtype))
    print(f"{step}: {builds.summary()}")


def _builds(step: str, args: argparse.Namespace) -> Builds:
    if step == "hivm":
        from . import ascend

        ascend.prepare()
        return Builds(ascend.TARGET, ascend.figures, ascend.faults, args.out / step, kept=["ttadapter", "npubin"])
    from . import gpus

    kept = ["ptx" if step == "sm_90" else "amdgcn"]
    return Builds(gpus.TARGETS[step], gpus.figures, gpus.faults, args.out / step, kept)


def _operators(patterns: Sequence[str]) -> list[Operator[object]]:
    """Those that have Triton kernels."""
    for operator in list(OPERATORS.values()):
        operator.load("triton")
    names = [name for name, operator in OPERATORS.items() if any("triton" in k.backends for k in operator.kernels)]
    return [OPERATORS[name] for name in _selection.matching("--op", patterns, sorted(names))]


def _selected(
    names: Sequence[str], flag: str, patterns: Sequence[str], cases: Callable[[Operator[object]], Sequence[Case]]
) -> list[Job]:
    """A pattern is a case's name, or OPERATOR/NAME. Every operator must keep a case, so that none goes unchecked."""
    jobs = []
    for operator in _operators(names):
        own = [
            case
            for case in cases(operator)
            if any(fnmatchcase(f"{operator.name}/{case.name}" if "/" in each else case.name, each) for each in patterns)
        ]
        if not own:
            known = ", ".join(case.name for case in cases(operator))
            raise ValueError(
                f"{flag} selects nothing of {operator.name}; leave it out with --op, or add one of {known}"
            )
        jobs += [(operator, case) for case in own]
    return jobs
