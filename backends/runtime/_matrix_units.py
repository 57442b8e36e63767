"""Checking a kernel that uses the matrix units against the plain one, before its first use on a device.

The layouts of the units' fragments come from the vendors' manuals. A device that has others would give wrong results
without any error.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from accelops.extend import Plan, Tensors, report_fault

CHOICE = "matrix_units"
_FRAGMENT = 16  # A shorter axis leaves part of a fragment unused, and so says nothing of the longer ones.
_PERIOD = 65521  # This is prime, so that no two rows or planes of an input are alike.
_SHIFT = 1024  # The inputs are views of one buffer, this many elements apart.

#: It launches a plan on these tensors, with or without the matrix units, and says whether the call had that choice.
Launcher = Callable[[Plan, Tensors, bool], bool]


class MatrixUnits:
    def __init__(self) -> None:
        self._passed: set[Hashable] = set()
        self.failed: set[torch.device] = set()

    def trusted(self, plan: Plan, launch: Launcher, capturing: bool) -> bool:
        """The check waits for the device, which a graph's capture forbids. A call that cannot be checked is plain."""
        if plan.device in self.failed:
            return False
        if (kind := _kind(plan)) in self._passed:
            return True
        if capturing:
            return False
        try:
            fault = _fault(plan, launch)
        except torch.OutOfMemoryError:
            return False
        if fault:
            report_fault(f"on {plan.device}, the matrix units' {plan.kernel} in {plan.dtype} {fault}")
            self.failed.add(plan.device)
            return False
        self._passed.add(kind)
        return True


def _kind(plan: Plan) -> Hashable:
    """What the calls that run the same code have in common."""
    shapes = tuple(spec and tuple(size >= _FRAGMENT for size in spec.shape[1:]) for spec in plan.inputs)
    layouts = tuple(spec and spec.strides and spec.strides[-1] == 1 for spec in plan.inputs)
    outputs = tuple(spec and spec.memory_format for spec in plan.outputs)
    return plan.device, plan.kernel, plan.dtype, plan.options, shapes, layouts, outputs


def _fault(plan: Plan, launch: Launcher) -> str | None:
    """One example of the batch is tried if that too gets the choice, since it takes less memory."""
    for trial in _first_example(plan), plan:
        inputs = _small_integers(trial)
        expected = _unwritten(trial)
        if launch(trial, [*inputs, *expected], False):
            break
    actual = _unwritten(trial)
    try:
        launch(trial, [*inputs, *actual], True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        return f"does not run ({error})"
    pairs = zip(actual, expected, strict=True)
    same = all(one is None or other is None or torch.equal(one, other) for one, other in pairs)
    return None if same else "differs from the plain kernel"


def _first_example(plan: Plan) -> Plan:
    """The plan with a batch of one, if the first axis of every tensor is the batch."""
    operator = plan.operator
    folds = {slot.fold for slot in operator.operands} | {result.fold for result in operator.signature.results}
    if folds != {0} or operator.folded:
        return plan
    return replace(
        plan,
        inputs=tuple(spec and spec._replace(shape=(1, *spec.shape[1:])) for spec in plan.inputs),
        outputs=tuple(spec and spec._replace(shape=(1, *spec.shape[1:])) for spec in plan.outputs),
    )


def _small_integers(plan: Plan) -> Sequence[Tensor | None]:
    """Their sums are exact in any order, so two right kernels give equal results. No global generator is used."""
    sizes = [math.prod(spec.shape) if spec and read else 0 for spec, read in zip(plan.inputs, plan.reads, strict=True)]
    period = torch.randint(-2, 3, [_PERIOD], generator=torch.Generator().manual_seed(0), device="cpu")
    periods = math.ceil((max(sizes) + _SHIFT * len(sizes)) / _PERIOD)
    values = period.to(plan.dtype).to(plan.device).repeat(periods)
    return [
        values[_SHIFT * place :][:size].to(spec.dtype) if spec and size else None
        for place, (spec, size) in enumerate(zip(plan.inputs, sizes, strict=True))
    ]


def _unwritten(plan: Plan) -> Sequence[Tensor | None]:
    """NaN equals nothing, so an element that a kernel leaves out shows."""
    return [
        torch.full([math.prod(spec.shape)], math.nan, dtype=spec.dtype, device=plan.device) if spec else None
        for spec in plan.outputs
    ]
