"""Inputs, calls and stand-in backends for tests that hold for every operator."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch

from accelops._cases import Extent
from accelops._dispatch import OPERATORS
from accelops._plan import DTYPES
from accelops.testing import _inputs
from accelops.testing._parity import Trial, dtype_name
from accelops_backends.cpu import Cpu

ROOT = Path(__file__).parent.parent
SMALL_CASES = [(op, case) for op in OPERATORS.values() for case in op.cases if not case.large]
EACH_DTYPE = {"argnames": "dtype", "argvalues": DTYPES, "ids": dtype_name}


def named(operator, name):
    return next(case for case in operator.cases if case.name == name)


def sample(operator, device="cpu", dtype=torch.float64, extent=(2, 2, 3, 4), seed=0):
    """The public call of the operator's tiny row, its grad_output and its inputs."""
    case = replace(operator.tiny.case, extent=Extent(*extent), large=False)
    grad_output, *inputs = (tensor.to(device) for tensor in _inputs.draw(operator, case, dtype, seed))
    return operator.tiny.call, grad_output, inputs


def reference(operator):
    """The definition, for the inputs of `sample`, as ordinary PyTorch."""
    return lambda *inputs: operator.reference(*operator.filled(inputs), operator.tiny.case.options, inputs[0].dtype)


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
