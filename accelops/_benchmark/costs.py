"""Counting one row of an operator on an emulator, against the bytes that any kernel must move."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from .._core import audit
from .._fleet.record import Record
from ..extend import Case, Declaration
from .rows import ACCELERATOR_BATCH, Bench, Choosing, Passes, compulsory_bytes

SECTOR_BYTES, PASS_BYTES = 32, 128
_H100_MULTIPROCESSORS = 132
_ENOUGH_ELEMENTS = 2**19  # Once a row's first operand has so many, further samples only repeat the same counts.


class _Launch(Protocol):
    kernel: str
    grid: Sequence[int]
    block: Sequence[int]
    counts: NamedTuple


class _Control(Protocol):
    def counting(self, multiprocessors: int) -> AbstractContextManager[list[_Launch]]: ...


@runtime_checkable
class Counting(Choosing, Protocol):
    """A backend that can count."""

    def counting(self, operator: Declaration) -> AbstractContextManager[_Control]: ...


def counted_part(bench: Bench) -> tuple[Case, int]:
    """A part of the row, and the multiprocessors that an H100 has for that part when it times the row."""
    row = part = bench.row
    share = 1.0
    if row.draw:
        first, *_ = bench.sample(row.replace(extent=row.extent._replace(batch=1))).operands.values()
        batch = min(row.extent.batch, max(_ENOUGH_ELEMENTS // max(first.numel(), 1), 1))
        part = row.replace(extent=bench.operator.suite.counted_extent(row)._replace(batch=batch))
        share = math.prod(part.extent) / math.prod(row.extent)
    return part, max(round(_H100_MULTIPROCESSORS * share / ACCELERATOR_BATCH), 1)


def count(bench: Bench, backend: Counting, choices: bool = False) -> list[Record]:
    """A record for each pass alone. With `choices`, those of each choice that the row meets follow, flipped."""
    with backend.counting(bench.operator) as control:
        with backend.choosing() as met:
            records = [record | {"flipped": None} for record in _count_passes(bench, control)]
        for name in met if choices else ():
            with backend.choosing(name):
                records += [record | {"flipped": name} for record in _count_passes(bench, control)]
    return records


def _count_passes(bench: Bench, control: _Control) -> list[Record]:
    part, multiprocessors = counted_part(bench)
    sample = bench.sample(part)
    passes = Passes(bench.operator.suite.timed_once or bench.operator, sample, differentiable=True)
    if "::" in bench.operator.name:  # The first call of another package's operator tries its definition on copies.
        returned = passes.forward()
        if passes.leaves:
            passes.backward(returned)
    records: list[Record] = []

    @contextmanager
    def counted(name: str, read: int, written: int) -> Iterator[None]:
        profiler = torch.autograd.profiler.profile()
        with audit.audit() as ran, profiler as profile, control.counting(multiprocessors) as launches:
            yield
        copies = sum(event.name == "aten::copy_" for event in profile.function_events)
        facts = {"pass": name, "batch": part.extent.batch or None, "kernels": ran.kernels, "copies": copies}
        records.append(bench.key | facts | against(launches, read=read, written=written))

    with counted("forward", read=_bytes(sample.operands.values()), written=_bytes(sample.plan().allocate())):
        returned = passes.forward()
    if passes.leaves:
        read, _ = compulsory_bytes(sample.backward_plan())
        with counted("backward", read=read, written=_bytes(passes.leaves)):
            passes.backward(returned)
    return records


def against(launches: Sequence[_Launch], read: int, written: int) -> Record:
    """The launches' counts, their sums, and the sums over the compulsory bytes."""
    total: Counter[str] = Counter()
    for launch in launches:
        total.update(launch.counts._asdict())
    ratios = {
        "reads": total["sectors_read"] * SECTOR_BYTES / max(read, 1),
        "stores": total["sectors_written"] * SECTOR_BYTES / max(written, 1),
        "atomics": total["atomic_bytes"] / max(read + written, 1),
        "passes": total["passes"] * PASS_BYTES / max(read + written, 1),
    }
    listed = [
        {"kernel": _short(each.kernel), "grid": each.grid, "block": each.block, **each.counts._asdict()}
        for each in launches
    ]
    compulsory = {"read": read, "written": written}
    return {"compulsory": compulsory, "ratios": ratios, "total": dict(total), "launches": listed}


def _bytes(tensors: Iterable[Tensor | None]) -> int:
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def _short(kernel: str) -> str:
    """accelops' own kernels are named by the type of their one argument."""
    if own := re.fullmatch(r"void \(accelops::Job<(.*?) ?>\)", kernel):
        return re.sub(r"(\w+|\(anonymous namespace\))::| (?=>)", "", own[1])
    return kernel
