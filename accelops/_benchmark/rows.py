"""Timing one row of an operator beside its peers."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import audit
from .._core.flops import operations_of
from .._core.signature import parameter_names
from ..extend import Case, Operator, Peer, Plan, sum_dtype
from ..testing._parity import dtype_name
from ..testing._sample import Sample, draw
from . import measure
from .measure import Work

Record = dict[str, object]
ACCELERATOR_BATCH = 16  # times a row's own, which would not fill the device
_PASSES = "forward", "forward+backward"


@runtime_checkable
class Choosing(Protocol):
    """A backend whose kernels may be flipped for others that are as plausible."""

    def choosing(self, *flipped: str) -> AbstractContextManager[dict[str, bool]]: ...


def laid_out(operator: Operator[object], row: Case, layout: str) -> Case:
    """The row in its "usual" order of axes, or in the "other"."""
    permuted = (row.layout == "permuted") == (layout == "usual")
    option = operator.signature.channels_last
    options = row.options._replace(**{option: permuted}) if option else row.options
    return row.replace(layout="permuted" if permuted else "contiguous", options=options)


class Bench:
    def __init__(
        self, operator: Operator[object], row: Case, dtype: torch.dtype, device: torch.device, seed: int
    ) -> None:
        self.operator, self.row, self.dtype, self.device, self.seed = operator, row, dtype, device, seed
        self.key = {"op": operator.name, "row": row.name, "dtype": dtype_name(dtype), "layout": row.layout}

    def sample(self, case: Case, copies: int = 1) -> Sample:
        """With copies of the batch, since drawing that many numbers would take longer than all the timing."""
        sample = draw(self.operator, case, self.dtype, self.seed)
        sample = sample.with_tensors(tensor.to(self.device) for tensor in sample.tensors)
        for slot in sample.slots:
            for name in {"N", "B"}.intersection(slot.axes or ()) if slot.name in sample.operands else ():
                axis = (slot.axes or ()).index(name)
                sample.operands[slot.name] = torch.cat([sample.operands[slot.name]] * copies, axis)
        outputs = zip(self.operator.signature.results, sample.plan().outputs, strict=True)
        shapes = {result.name: spec.shape for result, spec in outputs if spec}
        grads = {
            name: grad.repeat([new // max(old, 1) for new, old in zip(shapes[name], grad.shape, strict=True)])
            for name, grad in sample.grads.items()
        }
        return replace(sample, grads=grads).on(self.device)

    def ours(self, sample: Sample, name: str) -> Work:
        return work(self.operator.suite.timed or self.operator, sample, name)

    def compare(
        self, peers: Sequence[Peer], limits: dict[str, float], copies: int, choices: Choosing | None = None
    ) -> list[Record]:
        sample = self.sample(self.row, copies)
        if any(peer.compiles for peer in peers):
            torch.compiler.reset()  # Past its limit of recompilations, torch.compile would run the peer eagerly.
        records = []
        for index, name in enumerate(_PASSES[: 1 + bool(sample.variables)]):
            ours = self.ours(sample, name)
            entries: list[Record] = [{"name": peer.name} for peer in peers]
            works = [work(peer.run, sample, name) for peer in peers]
            running = [(entry, each) for entry, each in zip(entries, works, strict=True) if _runs(each, entry)]
            seconds, *others = measure.seconds([ours, *(each for _, each in running)], self.device)
            for (entry, each), time in zip(running, others, strict=True):
                entry |= {
                    "seconds": time,
                    "ratio": time / seconds,
                    "peak_bytes": measure.peak_bytes(each, self.device),
                    "aten_calls": measure.aten_calls(each),
                }
            with audit.audit() as record:
                ours()
            plans = [sample.plan(), sample.backward_plan()] if index else [sample.plan().unrecorded]
            least = self.least_seconds(plans, limits)
            bound = max(least, key=least.__getitem__)
            figures = {
                "seconds": seconds,
                "peak_bytes": measure.peak_bytes(ours, self.device),
                "share_of_limit": least[bound] * self.operator.suite.timed_calls / seconds,
                "limit": bound,
                "aten_calls": measure.aten_calls(ours),
            }
            flipped = {"choices": time_choices(ours, choices, self.device)} if choices else {}
            family = self.row.family or self.operator.name
            facts = {"family": family, "pass": name, "kernels": record.kernels}
            records.append({**self.key, **facts, **figures, "peers": entries, **flipped})
        return records

    def least_seconds(self, plans: Sequence[Plan], limits: dict[str, float]) -> dict[str, float]:
        """The time that each of the machine's limits allows these calls."""
        operations = sum(map(operations_of, plans))
        least = {
            "memory": sum(sum(compulsory_bytes(plan)) for plan in plans) / limits["bytes_per_second"],
            "arithmetic": operations / limits["operations_per_second"],
        }
        if self.operator.suite.gathers and "cache_bytes_per_second" in limits:
            least["cache"] = operations / 2 * plans[0].precision.itemsize / limits["cache_bytes_per_second"]
        return least

    def scale(self) -> list[Record]:
        """Forward and backward at ten times the size, over the same at the row's own. Only a drawn case can grow."""
        extent = self.row.extent
        larger = {
            "batch": extent._replace(batch=10 * extent.batch),
            "area": extent._replace(height=5 * extent.height, width=2 * extent.width),
        }
        records = []
        for name, grown in larger.items() if self.row.draw else ():
            samples = [self.sample(self.row.replace(extent=each)) for each in (extent, grown)]
            works = [self.ours(sample, _PASSES[1]) for sample in samples]
            figures: dict[str, Sequence[float]] = {
                "operations": [sample.plan().operations() for sample in samples],
                "time": measure.seconds(works, self.device),
                "memory": [measure.peak_bytes(each, self.device) for each in works],  # Not every device counts it.
            }
            ratios = {key: large / small if small else math.nan for key, (small, large) in figures.items()}
            records.append(self.key | {"grown": name, **ratios})
        return records


def compulsory_bytes(plan: Plan) -> tuple[int, int]:
    """Those of the inputs on which the call depends, and those of its outputs."""
    read, written = (
        sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs if spec)
        for specs in (itertools.compress(plan.inputs, plan.reads), plan.outputs)
    )
    return read, written


class Passes:
    """The two passes of a function that takes the definition's arguments. All that can be prepared is."""

    def __init__(self, function: Callable[..., Any], sample: Sample, differentiable: bool) -> None:
        leaves = {each: sample.operands[each].detach().requires_grad_(differentiable) for each in sample.variables}
        positional, named, own_names = sample.arguments(leaves)
        if "precision" in parameter_names(function) and "precision" not in own_names:
            named = {**named, "precision": sum_dtype(sample.plan().dtype)}
        self.forward: Callable[[], Tensor | Sequence[Tensor]] = partial(function, *positional, **named)
        self.leaves = list(leaves.values())
        self._grads = sample.grads
        self._results = [result.name for result in sample.operator.signature.results]
        self._visible = sample.operator.signature.visible_names

    def backward(self, returned: Tensor | Sequence[Tensor]) -> object:
        if not isinstance(returned, Tensor):  # A peer may return the auxiliary results too.
            names = self._results if len(returned) == len(self._results) else self._visible
            by_name = dict(zip(names, returned, strict=True))
            returned = [by_name[each] for each in self._grads]
        return torch.autograd.grad(returned, self.leaves, list(self._grads.values()), allow_unused=True)


def work(function: Callable[..., Any], sample: Sample, name: str) -> Work:
    passes = Passes(function, sample, differentiable=name != "forward")
    return passes.forward if name == "forward" else lambda: passes.backward(passes.forward())


def time_choices(work: Work, backend: Choosing, device: torch.device) -> list[Record]:
    """Each choice that the work meets, flipped. The usual way is timed again, since asking costs the host some time."""

    def run(*flipped: str) -> dict[str, bool]:
        with backend.choosing(*flipped) as met:
            work()
        return met

    met = run()
    if not met:
        return []
    usual, *others = measure.seconds([run, *(partial(run, name) for name in met)], device)
    return [
        {"name": name, "usually": met[name], "usual_seconds": usual, "flipped_seconds": time, "ratio": time / usual}
        for name, time in zip(met, others, strict=True)
    ]


def _runs(work: Work, entry: Record) -> bool:
    try:
        work()
    except (RuntimeError, ImportError, TypeError) as error:  # A peer may lack this dtype or device.
        entry["error"] = str(error).partition("\n")[0]
    return "error" not in entry


def overhead(operator: Operator[object], device: torch.device) -> Record:
    """A tiny call and a tiny training step, each beside those of `F.conv2d`."""
    assert operator.suite.tiny is not None
    case, call = operator.suite.tiny
    sample = draw(operator, case, torch.float32, 0).on(device)
    inputs = {slot.name: sample.operands[slot.name] for slot in sample.slots if not slot.optional}
    of_conv2d = torch.ones(1, 4, 8, 8, device=device), torch.ones(4, 4, 3, 3, device=device)
    ours, conv2d = measure.seconds([partial(call, *inputs.values()), partial(F.conv2d, *of_conv2d)], device)
    record: Record = {"op": operator.name, "seconds": ours, "conv2d_seconds": conv2d, "ratio": ours / conv2d}
    leaves = [tensor.detach().requires_grad_(name in sample.variables) for name, tensor in inputs.items()]
    if isinstance(output := call(*leaves), Tensor) and output.requires_grad:
        steps = [_step(call, leaves), _step(F.conv2d, [tensor.detach().requires_grad_() for tensor in of_conv2d])]
        ours, conv2d = measure.seconds(steps, device)
        record |= {"step_seconds": ours, "conv2d_step_seconds": conv2d, "step_ratio": ours / conv2d}
    return record


def _step(function: Callable[..., Tensor], leaves: Sequence[Tensor]) -> Work:
    grad = torch.ones_like(function(*leaves))
    return lambda: function(*leaves).backward(grad)
