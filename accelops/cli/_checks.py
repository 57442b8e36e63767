"""The work of `verify` in one process, as a series of entries that add up to its report."""

import argparse
import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from itertools import chain

import torch

from .. import _startup
from .._core import backends
from .._fleet.record import Record, status
from ..extend import Backend, Operator
from ..extend._installed import installed
from ..testing._matches import usable_device
from ..testing._parity import Result
from . import _files, _models, _probe, _report, _selection, _terminal, _trials
from ._rank import place
from ._report import Target
from ._trials import Job


def jobs(args: argparse.Namespace) -> tuple[list[Job], list[_models.Job]]:
    """Those of the operators and those of the models. A model-sized case runs under --full, or when it is named."""
    named = _selection.split(args.case)
    cases = [
        (operator, case)
        for operator in _operators(args)
        for case in operator.suite.cases
        if args.full or not case.large or case.name in named
    ]
    known = [*(case.name for _, case in cases), *(_models.CASES if args.model else ())]
    names = _selection.matching("--case", args.case, known) if known or args.case else []
    dtypes = _selection.dtypes(args.dtype)
    work = [Job(operator, case, dtype) for operator, case in cases if case.name in names for dtype in dtypes]
    models = list(_models.jobs(args, cases=names))
    if args.model and not models:
        raise ValueError(
            "--case and --dtype leave --model nothing to run; its case is by-layer, or by-layer-autocast in half"
        )
    return work, models


def _operators(args: argparse.Namespace) -> list[Operator[object]]:
    return [] if args.model and not args.op else _selection.operators(args)


def entries(args: argparse.Namespace, share: tuple[int, int] | None = None) -> Iterator[Record]:
    """With a `share`, this is one of that many processes that divide all of the node's devices among them."""
    work, models = jobs(args)
    # These run the same PyTorch on the same device as another backend, so a model runs on them only if they are named.
    redundant = [each for each in backends.unasked() if not each.automatic and not _is_named(each, args)]
    default = [each for each in backends.unasked() if _operators(args) or each not in redundant]
    targets = _selection.targets(args, default)
    targets += _required(args, targets)
    empty = [backend for backend, _ in targets if backend.devices() == []]
    targets = [(backend, device) for backend, device in targets if backend not in empty]
    unmet = _unmet_requirements(args.require, targets)
    problems = [*unmet, *_problems_of_the_node(args, targets, empty, is_first=share is None or share[0] == 0)]
    if share and args.device is None:
        targets = _shared(targets, *share)
    if args.dump:
        _files.writable_directory("--dump", args.dump)
    yield {"problems": problems}
    with ExitStack() as stack:
        unbuilt = {} if unmet else _enter_checking(stack, work, targets)
        yield _report.begin("verify", targets, seed=args.seed)
        if unmet:
            return
        if unbuilt:
            yield {"problems": list(unbuilt.values())}
        for result in _without_cases(args, work, targets):
            yield {"results": [asdict(result) | {"repeat": ""}]}
        work = [job for job in work if job.operator not in unbuilt]
        model_targets = [(backend, device) for backend, device in targets if backend not in redundant]
        of_models = (job.run(backend, device) for job in models for backend, device in model_targets)
        cases = chain(
            _announced(work, targets, _trials.results(work, targets, seed=args.seed, dump=args.dump)),
            _announced(models, model_targets, of_models),
        )
        yield from _outcomes(args, cases, targets, timing=bool(args.json or share))


def _problems_of_the_node(
    args: argparse.Namespace, targets: Sequence[Target], empty: Sequence[Backend], is_first: bool
) -> Iterator[str]:
    """The `empty` backends have no device. Only the node's first process speaks of hardware that nobody can check."""
    if _startup.TORCH_FAILURE:
        yield _startup.TORCH_FAILURE
    for backend in empty:
        yield f"backend {backend.name} has no device to check; `accelops doctor` says why"
    yield from installed().failures.values()
    if args.backend or backends.REQUESTED:
        return
    if not any(backend.automatic for backend, _ in targets):
        yield "no backend that serves calls on its own was checked; `accelops doctor` says why"
    if is_first and args.device is None:  # A node must not pass with its GPUs unchecked.
        for problem in backends.problems():
            yield f"{problem} (`--backend cpu` checks the CPU alone)"


def _enter_checking(stack: ExitStack, work: Sequence[Job], targets: Sequence[Target]) -> dict[Operator[object], str]:
    """It returns the operators whose sources do not build, each with the reason. The others still get their checks."""
    unbuilt = {}
    for operator in dict.fromkeys(job.operator for job in work):
        try:
            for backend, device in targets:
                stack.enter_context(backend.checking(operator, device))
        except (RuntimeError, ValueError, OSError) as error:
            if not operator.sources:
                raise
            unbuilt[operator] = str(error)
    return unbuilt


def _outcomes(
    args: argparse.Namespace, cases: Iterable[str | Result], targets: Sequence[Target], timing: bool
) -> Iterator[Record]:
    real = [device for backend, device in targets if backend.automatic and backend.execution == "hardware"]
    timed = real if timing else []  # Only a report that is saved or gathered is compared with others.
    speeds = _probe.speeds(timed, earlier={})
    ran, unserved = set(), []
    for entry in cases:
        if not isinstance(entry, Result):
            yield {"running": entry}
            continue
        if entry.status != "skip":
            ran.add(entry.backend)
        elif args.dtype and getattr(torch, entry.dtype) not in backends.AVAILABLE[entry.backend].dtypes:
            unserved.append(entry.message)
        yield {"results": [asdict(entry) | {"repeat": repeat_command(entry, args.seed)}]}
    yield {"running": "the timing of the devices"}
    yield {"speed": _probe.speeds(timed, earlier=speeds)}
    idle = [f"no case ran on {backend.name}" for backend, _ in targets if backend.name not in ran]
    yield {"problems": list(dict.fromkeys(idle + unserved)), "finished": True}


def _announced(
    work: Sequence[Job | _models.Job], targets: Sequence[Target], results: _trials.Results
) -> Iterator[str | Result]:
    """What is about to run, and then its result."""
    with closing(results):
        for job in _terminal.progress(work, lambda job: job.label) if place().rank == 0 else work:
            for backend, device in targets:
                yield f"{job.label} on {backend.name} ({device})"
                yield next(results)


def _is_named(backend: Backend, args: argparse.Namespace) -> bool:
    return backend.name in (*_selection.split(args.backend), *_selection.split(args.require), backends.REQUESTED)


def _without_cases(args: argparse.Namespace, work: Sequence[Job], targets: Sequence[Target]) -> Iterator[Result]:
    """An operator with nothing to run is a visible skip."""
    if args.case:
        return
    busy = {job.operator for job in work}
    idle = [operator for operator in _operators(args) if operator not in busy]
    for operator in idle:
        for backend, device in targets:
            yield Result(
                backend=backend.name,
                device=str(device),
                op=operator.name,
                dtype="-",
                case="-",
                rule="bounded",
                status="skip",
                message="it has no case to run; declare a small one with its `cases`",
            )


def assemble(args: argparse.Namespace, given: Iterable[Record]) -> Record:
    report = _report.begin("verify", seed=args.seed)
    report.update(full=args.full, scope=_scope(args), finished=False, problems=[], results=[])
    for entry in given:
        for key, value in entry.items():
            if key in ("problems", "results"):
                report[key] += value
            elif key != "running":
                report[key] = value
    return report | {"status": status([report])}


def _scope(args: argparse.Namespace) -> Record:
    """What was asked for, by which a merge tells whether a later run has repeated one that had a problem."""
    only = {option: _selection.split(getattr(args, option)) for option in ("backend", "op", "dtype", "case")}
    if backends.REQUESTED and not args.backend:
        only["backend"] = [backends.REQUESTED]
    if args.device:
        only["device"] = [args.device]
    if args.model and not args.op:
        only["op"] = args.model
    also = ["--full"] if args.full else []
    also += [f"--require {name}" for name in _selection.split(args.require)]
    also += [f"--model {name}" for name in args.model]
    return {"only": {option: values for option, values in only.items() if values}, "also": also}


def _shared(targets: Sequence[Target], index: int, count: int) -> list[Target]:
    """The accelerators go round the processes, and the first process has the CPU."""
    devices = [(backend, device) for backend, _ in targets for device in backend.devices() or ()]
    others = [target for target in targets if target[0].devices() is None]
    if not devices:
        return others
    own = devices[index::count] or [devices[index % len(devices)]]
    return others + own if index == 0 else own


def _required(args: argparse.Namespace, targets: Sequence[Target]) -> list[Target]:
    """The backends that --require adds: those that are available, and are checked only when they are named."""
    named = [backends.AVAILABLE[name] for name in _selection.split(args.require) if name in backends.AVAILABLE]
    taken = [*backends.unasked(), *(backend for backend, _ in targets)]
    added = [backend for backend in named if backend not in taken]
    if args.device is None:
        return [(backend, backend.device) for backend in added]
    device = usable_device(args.device, argument="--device")
    return [(backend, device) for backend in added if backends.serves(backend, device)]


def _unmet_requirements(required: Sequence[str], targets: Sequence[Target]) -> list[str]:
    met = {backend.name for backend, _ in targets}
    if any(backend.device.type != "cpu" and backend.execution == "hardware" for backend, _ in targets):
        met.add("accelerator")
    absent = "no such backend is among those to check; `accelops doctor` says why"
    reasons = {name: f"it is unavailable: {reason}" for name, reason in backends.UNAVAILABLE.items()}
    return [
        f"--require {name}, but {reasons.get(name, absent)}" for name in _selection.split(required) if name not in met
    ]


def repeat_command(result: Result, seed: int) -> str:
    """With the instruction set and the thread count, which decide how a kernel splits its sums."""
    environment = {"ACCELOPS_CPU_ISA": os.environ.get("ACCELOPS_CPU_ISA"), "OMP_NUM_THREADS": torch.get_num_threads()}
    words = ["accelops", "verify", "--backend", result.backend, "--device", result.device]
    words += ["--model" if result.rule == "layers" else "--op", result.op]
    words += ["--dtype", result.dtype, "--case", result.case, "--seed", str(seed)]
    prefix = "".join(f"{name}={shlex.quote(str(value))} " for name, value in environment.items() if value)
    return prefix + shlex.join(words)
