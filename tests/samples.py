"""Inputs, calls and altered backends for tests that hold for every operator."""

import math
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import accelops
from accelops._core import backends
from accelops._core.audit import audit
from accelops._core.checks import make_plan
from accelops._core.definition import DTYPES
from accelops._core.signature import Call
from accelops.extend import Case, Extent, Kernel, sum_dtype
from accelops.extend._installed import installed
from accelops.testing._parity import Trial, dtype_name
from accelops.testing._sample import Sample, draw
from accelops_backends.cpu import Cpu

ROOT = Path(__file__).parent.parent
OPERATORS = {name: operator for name, operator in installed().operators.items() if "::" not in name}
SMALL_CASES = [(op, case) for op in OPERATORS.values() for case in op.suite.cases if not case.large]
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
EACH_DTYPE = {"argnames": "dtype", "argvalues": DTYPES, "ids": dtype_name}


def needs(variable, leg):
    return pytest.mark.skipif(variable not in os.environ, reason=f"`ci/leg {leg}` sets {variable} and runs this")


def named(operator, name):
    return next(case for case in operator.suite.cases if case.name == name)


def is_composite(operator):
    """Whether it has no kernel of its own, nor a part with one, and so needs no backend."""
    return any(not kernel.backends for kernel in operator.kernels) and not operator.parts


def with_native_kernels():
    """The operators and the parts that the GPUs' libraries export."""
    return [each for op in OPERATORS.values() if not is_composite(op) for each in op.parts or [op]]


def operand_elements(plan):
    specs = plan.operator.signature.parts(plan.inputs)[1] if plan.backward else plan.inputs
    return sum(math.prod(spec.shape) for spec in specs if spec and spec.dtype.is_floating_point)


def drawn(operator, case, dtype, seed):
    """grad_output, and then the operands up to the last that the case has."""
    return listed(draw(operator, case, dtype, seed))


def listed(sample):
    tensors = [*sample.grads.values(), *sample.call().tensors]
    while tensors[-1] is None:
        tensors.pop()
    return tensors


def as_sample(operator, case, tensors):
    pairs = zip(operator.operands, tensors[1:], strict=False)
    operands = {slot.name: tensor for slot, tensor in pairs if tensor is not None}
    return Sample(operator, case, {"output": tensors[0]}, operands)


def placed(operator, case, tensors, device):
    return listed(as_sample(operator, case, tensors).on(device))


def results_on(backend, operator, tensors, options):
    """The output and the gradients, by the path that a user's call takes."""
    sample = as_sample(operator, Case("given").replace(options=options), tensors)
    with backends.using(backend):
        return list(sample.results(sample.as_users_call).values())


def plan_of(operator, inputs, options, needs=None):
    return make_plan(operator, Call(inputs, options, (), needs))


def floating(tensors):
    return [tensor for tensor in tensors if tensor is not None and tensor.is_floating_point()]


def with_filters(operator, function, filters):
    """A function of the operands up to the last, as one of all but the filters, which can have no gradient."""

    def call(*inputs):
        given, fixed = list(inputs), list(filters)
        operands = []
        for slot in operator.operands[: len(given) + len(fixed)]:
            operands.append(fixed.pop(0) if slot.refuses_gradient else given.pop(0))
        return function(*operands)

    return call if filters else function


def filters_apart(operator, operands):
    pairs = list(zip(operator.operands, operands, strict=False))
    return [[tensor for slot, tensor in pairs if slot.refuses_gradient == kind] for kind in (False, True)]


def sample(operator, device="cpu", dtype=torch.float64, extent=(2, 2, 3, 4), seed=0):
    """The public call of the operator's tiny row, its grad_output and its inputs. The call holds any filters."""
    case, call = operator.suite.tiny
    grad_output, *operands = (t.to(device) for t in drawn(operator, case.replace(extent=Extent(*extent)), dtype, seed))
    inputs, filters = filters_apart(operator, operands)
    return with_filters(operator, call, filters), grad_output, inputs


def all_operands(operator, inputs):
    """For the inputs of `sample`: one for each of the operator's tensor parameters."""
    _, filters = filters_apart(operator, drawn(operator, operator.suite.tiny.case, torch.float64, 0)[1:])
    filters = [each.to(inputs[0].device, sum_dtype(inputs[0].dtype)) for each in filters]
    return operator.filled(with_filters(operator, lambda *operands: operands, filters)(*inputs))


def saved_results(operator, operands, options):
    """What a backward call takes after the operands."""
    results = operator.run(operands, options)
    return [results[index] for index in operator.signature.saved]


def reference(operator):
    """The definition, for the inputs of `sample`, as ordinary PyTorch."""
    options = operator.suite.tiny.case.options
    _, filters = filters_apart(operator, drawn(operator, operator.suite.tiny.case, torch.float64, 0)[1:])

    def definition(*operands):
        x = operands[0]
        operands = [each.to(x.device, x.dtype) if any(each is f for f in filters) else each for each in operands]
        return operator.reference(*operator.filled(operands), options, x.dtype)

    return with_filters(operator, definition, filters)


def as_users_call(operator, case):
    return lambda *inputs: operator.suite.through(*operator.filled(inputs), case.options)


def leaves(tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def results(call, grad_output, inputs):
    inputs = leaves(inputs)
    output = call(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, grad_output)]


def assert_agrees(backend, operator, case, dtype, seed=0):
    result, _ = Trial(operator, case, dtype, seed).run(backend, backend.device)
    assert result.status == "pass", f"{operator.name} {case} {dtype}: {result.message}"
    return result


def assert_agrees_flipped(backend, trial, choice):
    with backend.choosing(choice):
        result, _ = trial.run(backend, backend.device)
    assert result.status == "pass", f"{result.op} {result.case} {result.dtype}, {choice} flipped: {result.message}"


class Ran(NamedTuple):
    kernels: list[str]
    results: list[torch.Tensor]


def correlated(backend, batch=2, channels=16, dtype=torch.float16):
    """Forward and backward of a small call that suits the matrix units. Its results are exact."""
    generator = torch.Generator().manual_seed(0)
    shapes = (batch, 3, 3, 4, 16), *[(batch, channels, 4, 16)] * 2
    grad, *inputs = (torch.randint(-3, 4, shape, generator=generator).to(backend.device, dtype) for shape in shapes)
    with backends.using(backend), audit() as record:
        found = results(accelops.correlation, grad, inputs)
    return Ran([kernel.partition(":")[2] for kernel in record.kernels], found)


def python(*arguments, **environment):
    """Run Python in a process of its own, with none of our settings but these."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ACCELOPS_")}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=inherited | environment, capture_output=True, text=True, timeout=900)


def plugin(folder, name, source, group, *values):
    """Make the folder hold an installed module, with these entry points."""
    (folder / f"{name}.py").write_text(source)
    (metadata := folder / f"{name}-1.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    entries = [value if "=" in value else f"{name} = {value}" for value in values]
    (metadata / "entry_points.txt").write_text("\n".join([f"[{group}]", *entries]))


def faulty_kernels(operator, fault):
    """To replace the operator's kernels by `fault(run, plan, inputs)`, and so also those of the device's library."""
    shared = [kernel for kernel in operator.kernels if not kernel.backends]

    def faulty(plan, inputs, backend):
        kernels = []

        def run(plan, inputs):
            own = next((kernel for kernel in shared if plan.backward in kernel.backward), None)
            fused = operator.parts and backend.supports(plan)
            results, kernel = own.run(plan, inputs, backend) if own and not fused else backend.run(plan, inputs)
            kernels.append(kernel)
            return results

        return fault(run, plan, inputs), kernels[0]

    return [Kernel((*backends.KNOWN, "sound") if operator.parts else (), (False, True), None, faulty)]


class Altered(Cpu):
    """The CPU backend under another name, with `run` replaced by `alter(run, plan, inputs)`."""

    automatic = False

    def __init__(self, name, alter=lambda run, plan, inputs: run(plan, inputs), **attributes):
        super().__init__()
        vars(self).update(name=name, alter=alter, **attributes)

    def run(self, plan, inputs):
        return self.alter(lambda *args: Cpu.run(self, *args)[0], plan, inputs), plan.kernel
