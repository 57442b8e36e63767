"""Running the operators' cases for `verify`, in this process or in several.

A small case spends its time in Python, where a second thread is of no use. So a long run on the CPU alone deals its
cases out to workers. Each has as many threads as this process, so the kernels split their sums as they would here.
"""

import fcntl
import os
import pickle
import re
import sys
from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import torch

from .._core import backends
from .._fleet.record import FAILED, Record
from ..extend import Backend, Case, Operator
from ..extend._installed import installed
from ..testing._parity import Result, Trial, dtype_name
from ..testing._sample import Named
from . import _worker
from ._rank import place
from ._report import Target

Results = Generator[Result, None, None]

_ON_THE_CPU = "cpu", "portable", "reference"  # These hold no device, and need no preparation in a new process.
_JOBS_FOR_A_WORKER = 200  # Fewer would not repay its import of torch.
_MOST_WORKERS = 4
_PIPE_BYTES = 2**20  # With this much room, a worker need not wait while another has a slow case.


class Job(NamedTuple):
    operator: Operator[object]
    case: Case
    dtype: torch.dtype

    @property
    def label(self) -> str:
        return f"{self.operator.name} {self.case.name} {dtype_name(self.dtype)}"


class _Orders(NamedTuple):
    """A worker's part of the run. Operators, cases and backends cannot be pickled, so it finds its own."""

    jobs: list[tuple[str, int, torch.dtype]]  # Each has an operator's name, and a case's place among its cases.
    backends: list[str]
    threads: int
    seed: int
    dump: Path | None


def results(jobs: Sequence[Job], targets: Sequence[Target], seed: int, dump: Path | None) -> Results:
    """Each job's result on each target, in that order. Closing the generator ends its workers."""
    count = _worker_count(jobs, targets)
    if count > 1:
        return _in_workers(jobs, targets, seed, dump, count)
    return _here(jobs, targets, seed, dump)


def _worker_count(jobs: Sequence[Job], targets: Sequence[Target]) -> int:
    """Model-sized cases stay in one process, since they use its threads, and several at once could fill the memory."""
    on_the_cpu = all(backend.name in _ON_THE_CPU and device.type == "cpu" for backend, device in targets)
    if sys.platform != "linux" or not on_the_cpu or any(job.case.large for job in jobs):
        return 1
    cores = min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
    return min(cores, len(jobs) // _JOBS_FOR_A_WORKER, _MOST_WORKERS)


def _here(jobs: Iterable[Job], targets: Sequence[Target], seed: int, dump: Path | None) -> Results:
    for job in jobs:
        trial = Trial(*job, seed)
        for backend, device in targets:
            result, actual = trial.run(backend, device)
            if dump and result.status in FAILED:
                result.message += f"\n  tensors: {_dump(trial, backend, result, actual, dump)}"
            yield result


def _in_workers(jobs: Sequence[Job], targets: Sequence[Target], seed: int, dump: Path | None, count: int) -> Results:
    named = [(job.operator.name, job.operator.suite.cases.index(job.case), job.dtype) for job in jobs]
    names = [backend.name for backend, _ in targets]
    environment = os.environ | {"OMP_WAIT_POLICY": "passive"}  # An idle thread must not spin on another worker's core.
    with ExitStack() as stack:
        workers = []
        for index in range(count):
            orders = _Orders(named[index::count], backends=names, threads=torch.get_num_threads(), seed=seed, dump=dump)
            reading, writing = os.pipe()
            pipe = stack.enter_context(open(reading, "rb"))
            with suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            with open(writing, "wb") as output:
                process = stack.enter_context(_worker.start(partial(_work, orders), output, environment))
            stack.callback(process.kill)
            workers.append((process, pipe))
        for index, job in enumerate(jobs):
            process, pipe = workers[index % count]
            for backend, device in targets:
                try:
                    yield pickle.load(pipe)
                except (EOFError, pickle.UnpicklingError):
                    fate = _worker.fate(process.wait())
                    raise RuntimeError(f"{fate} during {job.label} on {backend.name} ({device})") from None


def _work(orders: _Orders, pipe: IO[bytes]) -> None:
    torch.set_num_threads(orders.threads)
    operators = installed().operators
    jobs = [Job(operators[name], operators[name].suite.cases[index], dtype) for name, index, dtype in orders.jobs]
    targets = [(backends.find(name), torch.device("cpu")) for name in orders.backends]
    for result in _here(jobs, targets, orders.seed, orders.dump):
        sys.stdout.flush()  # It is killed once its last result has been read.
        pickle.dump(result, pipe)
        pipe.flush()


def _dump(trial: Trial, backend: Backend, result: Result, actual: Named, directory: Path) -> Path:
    content: Record = {"layout": trial.case.layout, "actual": {name: each.clone() for name, each in actual.items()}}
    with suppress(Exception):  # The case's error may be that it cannot be drawn.
        sample = trial.sample
        content["options"] = sample.case.options._asdict()
        content["inputs"] = {f"grad_{name}": grad for name, grad in sample.grads.items()} | sample.operands
    if actual:
        content["expected"] = trial.expected.values if trial.case.spoiled is None else trial.expected.finite
        content["allowed"] = dict.fromkeys(content["expected"]) | trial.allowed(result, backend)
    name = f"{result.backend}-{result.op}-{result.dtype}-{result.case}-seed{trial.seed}.pt"
    if ":" in result.device or place().ranks > 1:
        name = f"{result.device.replace(':', '')}-rank{place().rank}-{name}"
    path = directory / re.sub("[:/]+", "_", name)
    torch.save(content, path)
    return path
