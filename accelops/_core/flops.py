"""What `torch.utils.flop_counter.FlopCounterMode` counts for each operator."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import torch

from .checks import make_plan
from .definition import autograd_on, converted
from .entry import Entry
from .protocol import Plan
from .signature import Call

_COUNTER = "torch.utils.flop_counter"
_waiting: list[Entry] = []


def withdraw(entry: Entry) -> None:
    if entry in _waiting:
        _waiting.remove(entry)


def register(entry: Entry) -> None:
    """Once the user has imported the counter. It imports Triton, which is slow and clashes with other users of LLVM."""
    _waiting.append(entry)
    if _COUNTER in sys.modules:
        _register_the_waiting(sys.modules[_COUNTER])
    elif _Watcher not in sys.meta_path:
        sys.meta_path.insert(0, _Watcher)


class _Watcher:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is not None:
            spec.loader.exec_module = partial(_execute_and_register, spec.loader.exec_module)
        found: ModuleSpec | None = spec
        return found


def _execute_and_register(execute: Callable[[ModuleType], None], counter: ModuleType) -> None:
    execute(counter)
    _register_the_waiting(counter)


def _register_the_waiting(counter: ModuleType) -> None:
    while _waiting:
        entry = _waiting.pop()
        counter.register_flop_formula(entry.op.overloadpacket, get_raw=True)(partial(_count, entry))


def _count(entry: Entry, *args: object, out_val: object) -> int:
    operator = entry.operator
    call = entry.call_of(args)
    plan = make_plan(operator, call)
    if operator.flops:
        return operator.flops(plan)
    if operator.operations is None:
        return _of_the_definition(plan, call)
    return operations_of(plan)


def operations_of(plan: Plan) -> int:
    """The first operand's gradient takes as many as forward does, and so do the others' together, if they read it."""
    if not plan.backward:
        return plan.operations()
    reads_the_first = plan.operator.signature.parts(plan.reads)[1][0]
    passes = plan.needs[0] + any(plan.needs[1:]) if reads_the_first else any(plan.needs)
    return plan.operations() * passes


def _of_the_definition(plan: Plan, call: Call) -> int:
    """What the counter would have seen of the plain function."""
    operator = plan.operator
    counter = sys.modules[_COUNTER].FlopCounterMode(display=False)
    with autograd_on(), torch.no_grad():
        wide = converted([None if each is None else each.detach().clone() for each in call.tensors], plan.precision)
        operands = operator.signature.parts(wide)[1] if plan.backward else wide
        with counter:
            operator.results(Call(operands, plan.options, plan.lengths), plan.precision)
        forward: int = counter.get_total_flops()
        if not plan.backward or not any(plan.needs):
            return forward * (not plan.backward)
        with counter:
            operator.gradients(Call(wide, plan.options, plan.lengths, plan.needs), plan.precision)
    return int(counter.get_total_flops()) - forward
