"""The quick check of a kernel that has never met its device, before its first call there."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from .._core import audit, backends
from .._core.checks import make_plan
from .._core.definition import converted
from .._core.execution import execute
from .._core.protocol import Backend, Declaration, Kernel, Plan
from .._core.signature import Call, Tensors
from ..extend import Operator
from ._sample import Sample, draw
from ._tolerance import compare, general_tolerance, scale

_CPU = torch.device("cpu")


def fault_of(kernel: Kernel, plan: Plan, inputs: Tensors, backend: Backend) -> str | None:
    """How a kernel differs from `portable` on the CPU in float64, or None. This waits for the device.

    The kernel is one from `plan.operator.kernel_for`, and what it raises is passed on. It runs once, with the dtypes
    and the gradients of `plan`, on a small case of the operator's. If it takes none of those, it runs on `inputs`.
    """
    operator = plan.operator
    assert isinstance(operator, Operator)
    declared = operator.suite.tolerance
    factor = declared.get(plan.dtype) if isinstance(declared, Mapping) else declared
    if not isinstance(factor, (int, float)):
        factor = 0
    factor = max(factor, general_tolerance(plan.dtype, backend.rounds_factors(plan.device)))
    with torch.no_grad(), audit.audit() as record:
        name, call = next(_trials(operator, kernel, plan, inputs))
        trial = make_plan(operator, call, real=True)
        results, _ = kernel.run(trial, call.tensors, backend)
        if record.overran():
            return f"in {name}, it writes outside its output"
        for label, result, expected in zip(_labels(trial), results, _by_portable(operator, call), strict=True):
            if result is not None and expected is not None and (wrong := _wrong(label, result, expected, factor)):
                return f"in {name}, {wrong}"
    return None


def _trials(operator: Operator[object], kernel: Kernel, plan: Plan, inputs: Tensors) -> Iterator[tuple[str, Call]]:
    """The calls that the kernel takes. A case with the plan's options comes first, as it runs most of the same code."""
    cases = [case for case in operator.suite.declared if not (case.large or case.exact)]
    for case in sorted(cases, key=lambda case: case.options != plan.options):
        with _CPU:
            sample = draw(operator, case, plan.dtype, seed=0)
        if all(tensor.numel() and tensor.isfinite().all() for tensor in sample.tensors):
            call = _like(plan, sample)
            if kernel.when is None or kernel.when(make_plan(operator, call, real=True)):
                yield f"case {case.name}", call
    finite = [None if tensor is None else tensor.nan_to_num(0, 0, 0) for tensor in inputs]
    yield "its first call", Call(finite, plan.options, plan.lengths, plan.needs if plan.backward else None)


def _like(plan: Plan, sample: Sample) -> Call:
    """The sample in the plan's direction, on its device, and with its dtypes and its needed gradients."""
    signature = plan.operator.signature
    names = [slot.name for slot in signature.slots(plan.lengths)]
    specs = signature.parts(plan.inputs)[1] if plan.backward else plan.inputs
    dtypes = {name: spec.dtype for name, spec in zip(names, specs, strict=True) if spec}
    call = sample.call({name: tensor.to(dtypes.get(name, tensor.dtype)) for name, tensor in sample.operands.items()})
    if plan.backward:
        grads = [sample.grads.get(name) for name in signature.visible_names]
        results = sample.plan().by_definition(call.tensors) if signature.saved else []
        needed = dict(zip(names, plan.needs, strict=True))
        call = call._replace(
            tensors=[*grads, *call.tensors, *(results[index] for index in signature.saved)],
            needs=tuple(needed.get(slot.name, True) for slot in sample.slots),
        )
    return call._replace(tensors=_on(plan.device, call.tensors))


def _on(device: torch.device, tensors: Tensors) -> Tensors:
    return [None if tensor is None else tensor.to(device) for tensor in tensors]


def _by_portable(operator: Declaration, call: Call) -> Tensors:
    """On the CPU, neither the device's precision settings nor a fault of its own can reach the expected values."""
    wide = call._replace(tensors=converted(_on(_CPU, call.tensors), torch.float64))
    with backends.using(backends.find(backends.PORTABLE)):
        return execute(make_plan(operator, wide, real=True), wide.tensors)


def _labels(plan: Plan) -> list[str]:
    signature = plan.operator.signature
    if plan.backward:
        return [f"grad_{slot.name}" for slot in signature.slots(plan.lengths)]
    return [result.name for result in signature.results]


def _wrong(label: str, result: Tensor, expected: Tensor, factor: float) -> str | None:
    """Where the right value is not finite in the result's dtype, any value passes."""
    finite = expected.to(result.dtype).isfinite()
    allowed = factor * scale(expected.where(finite, 0)) if expected.is_floating_point() else None
    actual = result.cpu().masked_fill(~finite, 0)
    deviation = compare(label, actual, expected.masked_fill(~finite, 0), allowed)
    return str(deviation) if deviation.mismatches else None
