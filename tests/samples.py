"""Inputs, calls and altered backends for tests that hold for every operator."""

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
from accelops.extend import Case, Extent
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
    """Whether it has no kernel of its own, and so needs no backend."""
    return any(not kernel.backends for kernel in operator.kernels)


def drawn(operator, case, dtype, seed):
    """grad_output, and then the operands that the case has."""
    return draw(operator, case, dtype, seed).tensors


def as_sample(operator, case, tensors):
    names = [slot.name for slot in operator.operands]
    return Sample(operator, case, {"output": tensors[0]}, dict(zip(names, tensors[1:], strict=False)))


def placed(operator, case, tensors, device):
    return as_sample(operator, case, tensors).on(device).tensors


def results_on(backend, operator, tensors, options):
    """The output and the gradients, by the path that a user's call takes."""
    sample = as_sample(operator, Case("given").replace(options=options), tensors)
    with backends.using(backend):
        return list(sample.results(sample.as_users_call).values())


def plan_of(operator, inputs, options, needs=None):
    return make_plan(operator, Call(inputs, options, (), needs))


def floating(tensors):
    return [tensor for tensor in tensors if tensor is not None and tensor.is_floating_point()]


def sample(operator, device="cpu", dtype=torch.float64, extent=(2, 2, 3, 4), seed=0):
    """The public call of the operator's tiny row, its grad_output and its inputs."""
    case, call = operator.suite.tiny
    grad_output, *inputs = (t.to(device) for t in drawn(operator, case.replace(extent=Extent(*extent)), dtype, seed))
    return call, grad_output, inputs


def reference(operator):
    """The definition, for the inputs of `sample`, as ordinary PyTorch."""
    options = operator.suite.tiny.case.options
    return lambda *inputs: operator.reference(*operator.filled(inputs), options, inputs[0].dtype)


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


class Altered(Cpu):
    """The CPU backend under another name, with `run` replaced by `alter(run, plan, inputs)`."""

    automatic = False

    def __init__(self, name, alter=lambda run, plan, inputs: run(plan, inputs), **attributes):
        super().__init__()
        vars(self).update(name=name, alter=alter, **attributes)

    def run(self, plan, inputs):
        return self.alter(lambda *args: Cpu.run(self, *args)[0], plan, inputs), plan.kernel
