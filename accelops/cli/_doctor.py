"""Say which backend was selected, why each other one was not, and what is wrong with this node."""

import argparse
from dataclasses import replace

import torch

from .. import _startup
from .._core import backends
from .._core.audit import audit
from .._core.execution import path, runs_parts
from .._core.warning import faults_go_to
from .._fleet.record import Record, dumps
from ..extend import Backend, Declaration, Operator, Plan, Tensors
from ..extend._installed import installed
from ..testing._sample import Sample, draw
from . import _files, _report, _terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE|DIR/", help="also write it as JSON; alone, print only that"
    )


def run(args: argparse.Namespace) -> int:
    destination = None if args.json == "-" else _files.destination("--json", args.json, "doctor")
    report = _examine()
    if args.json == "-":
        print(dumps(report), end="")
    else:
        _print(report)
    _files.write(dumps(report), destination)
    return 2 if report["problems"] else 0


def _examine() -> Record:
    selected, listed = None, []
    problems = [_startup.TORCH_FAILURE] if _startup.TORCH_FAILURE else []
    problems += [] if backends.REQUESTED else backends.problems()
    try:
        selected = backends.backend()
        if not (selected.automatic or backends.REQUESTED or problems):
            problems.append(f"only `{selected.name}` is left to select")
    except (ValueError, RuntimeError) as error:
        problems.append(str(error))
    for backend in backends.AVAILABLE.values():
        facts = {"name": backend.name, "standing": _standing(backend, selected)}
        try:
            if backend in backends.unasked() or backend is selected:
                facts |= _report.describe(backend, backend.device)
        except RuntimeError as error:
            facts["standing"] = "broken"
            problems.append(str(error))
        listed.append(facts)
    operators, failures = installed()
    spare = _spare_in_use()
    usable = spare or (None if problems else selected)
    rows = []
    for name, operator in operators.items():
        # An emulator takes minutes to build accelops' own kernels, and seconds to build an operator's sources.
        asked = usable if usable and (usable in backends.unasked() or usable.spare or operator.sources) else None
        if asked and operator.sources and (failure := _build_failure(operator, asked)):
            problems.append(failure)
            asked = None
        rows.append({"name": name, **_paths(operator, asked, problems)})
    return _report.begin("doctor") | {
        "selected": selected and selected.name,
        "paths_on": spare.name if spare else selected and selected.name,
        "backends": listed,
        "operators": rows,
        "problems": list(dict.fromkeys([*problems, *failures.values()])),
    }


def _spare_in_use() -> Backend | None:
    """The spare backend of an accelerator that has no library."""
    return None if backends.REQUESTED else next((each for each in backends.unasked() if each.spare), None)


def _build_failure(operator: Operator[object], backend: Backend) -> str | None:
    try:
        with backend.checking(operator, backend.device):
            return None
    except (RuntimeError, ValueError, OSError) as error:
        return str(error)


def _paths(operator: Operator[object], backend: Backend | None, problems: list[str]) -> dict[str, str | None]:
    """The way that the operator's first case takes on the backend, forward and backward."""
    if backend is None or not operator.suite.declared:
        return {"forward": None, "backward": None}
    try:
        sample = draw(operator, operator.suite.declared[0], torch.float32, 0)
        if any(way not in ("kernel", "portable", "definition") for way in _ways(sample, backend).values()):
            sample = sample.on(backend.device)
            with backends.using(backend), faults_go_to(problems.append):
                sample.results(sample.as_users_call)  # Only a call shows whether a fused kernel passes its check.
        return {**_ways(sample, backend)}
    except Exception as error:  # This is another package's code, and `verify` has more to say of it.
        return dict.fromkeys(["forward", "backward"], f"{type(error).__name__}: {error}")


def _ways(sample: Sample, backend: Backend) -> dict[str, str]:
    def way(plan: Plan) -> str:
        return path(plan if plan.device.type == backend.device.type else replace(plan, device=backend.device), backend)

    ways = {"forward": way(sample.plan()), "backward": way(sample.backward_plan())}
    whole = replace(sample.plan(), device=backend.device)
    for plan in _plans_of_parts(sample) if runs_parts(whole, backend) else ():
        direction = "backward" if plan.backward else "forward"
        if ways[direction] == "kernel":  # That kernel is only as good as its parts.
            ways[direction] = way(plan)
    return ways


class _OnlyParts(Backend):
    """It runs the definitions of an operator's parts, and leaves the operator to its own kernel."""

    name = "parts"
    device = torch.device("cpu")

    def __init__(self, operator: Declaration) -> None:
        self.operator = operator

    def supports(self, plan: Plan) -> bool:
        return plan.operator is not self.operator

    def run(self, plan: Plan, inputs: Tensors) -> tuple[Tensors, str]:
        return plan.by_definition(inputs), plan.kernel


def _plans_of_parts(sample: Sample) -> list[Plan]:
    """Only a call shows them."""
    on_the_cpu = sample.with_tensors(tensor.cpu() for tensor in sample.tensors)
    with backends.using(_OnlyParts(sample.operator)), audit() as record:
        on_the_cpu.results(on_the_cpu.as_users_call)
    return [plan for plan in record.plans if isinstance(plan, Plan) and plan.operator in sample.operator.parts]


def _print(report: Record) -> None:
    print(_report.headline(report["node"]), f"selected: {report['selected'] or 'none'}", sep="\n")
    for facts in report["backends"]:
        print(f"\n{facts['name']}: {facts['standing']}")
        if "device" in facts:
            print(f"  runs {_report.summary(facts)}")
        if facts.get("library"):
            print(f"  {facts['library']} (sha256 {facts['library_sha256'][:16]})")
    for name, reason in report["unavailable"].items():
        print(f"\n{name}: unavailable: {reason}")
    rows = [[each["name"], each["forward"] or "-", each["backward"] or "-"] for each in report["operators"]]
    _terminal.print_table(("operator", f"forward on {report['paths_on']}", "backward"), rows, text_columns=3)
    for facts in report["backends"]:
        for sentence in _report.advice(facts):
            print(sentence)
    if not any(backend.device.type != "cpu" for backend in backends.AVAILABLE.values()):
        seen = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        print(f"\nNo accelerator backend is available. torch sees {f'a {seen} device' if seen else 'no accelerator'}.")
    for problem in report["problems"]:
        print(f"\nPROBLEM: {problem}")


def _standing(backend: Backend, selected: Backend | None) -> str:
    if backend is selected:
        if backends.REQUESTED:
            return "selected by ACCELOPS_BACKEND"
        if not backend.automatic:
            return "selected, as this install has no library for the CPU"
        return "selected, as there is no accelerator backend" if backend.device.type == "cpu" else "selected"
    if backends.REQUESTED:
        return f"not selected: ACCELOPS_BACKEND is {backends.REQUESTED!r}"
    if backend.name == "portable":
        return "not selected: it runs when asked for, and with a warning on a device that has no library"
    if backend.spare:
        return f"not selected: it serves the {backend.device.type} calls for which no other backend has a kernel"
    if not backend.automatic:
        return f"not selected: it runs only when asked for, as with ACCELOPS_BACKEND={backend.name}"
    return f"not selected: an accelerator comes first; it still serves {backend.device.type} tensors"
