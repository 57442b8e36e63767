"""Catching the launches of the operators' Triton kernels, and compiling them for a device that is not there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from accelops._benchmark.rows import ACCELERATOR_BATCH, Bench, laid_out
from accelops._core import backends
from accelops._core.checks import make_plan
from accelops._core.signature import Call
from accelops.extend import Backend, Case, Operator, Plan, Tensors
from accelops.ops import _triton
from accelops.testing._parity import determinism, dtype_name
from accelops.testing._sample import Sample

DECLINED = "declined"
_META = torch.device("meta")


class Launch(NamedTuple):
    kernel: triton.JITFunction
    programs: int
    arguments: dict[str, object]

    def compiled(self) -> CompiledKernel:
        """Triton's own launcher specialises it on the arguments, and stops before it needs the device."""
        return self.kernel.run(grid=(self.programs,), warmup=True, **self.arguments)


class KernelsAlone(Backend):
    """It runs an operator's Triton kernel with no check and no fallback. A declined call gets the definition."""

    name = "kernels-alone"
    device = torch.device("cpu")
    any_device = True
    execution = "emulated"

    def supports(self, plan: Plan) -> bool:
        return True

    def run(self, plan: Plan, inputs: Tensors) -> tuple[Tensors, str]:
        plan.operator.load("triton")
        if (kernel := plan.operator.kernel_for(plan, "triton")) is None:
            return plan.by_definition(inputs), DECLINED
        return kernel.run(plan, inputs, self)


@contextmanager
def diverted(target: GPUTarget, receive: Callable[[Launch], None]) -> Iterator[None]:
    """The kernels choose this target's tiles, Triton compiles for it, and each launch goes to `receive`."""

    def launcher(kernel: triton.JITFunction, grid: tuple[int]) -> Callable[..., None]:
        (programs,) = grid
        return lambda **arguments: receive(Launch(kernel, programs, arguments))

    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: target.arch,  # Triton keeps each device's kernels under this key.
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.JITFunction, "__getitem__", launcher),
        mock.patch.object(_triton, "on_ascend", return_value=target.backend == "npu"),
    ):
        yield


def samples(operator: Operator[object], row: Case, dtypes: Sequence[torch.dtype]) -> Iterator[tuple[str, Sample]]:
    """The row as `accelops bench` gives it to an accelerator, on meta tensors, each with a label.

    float16 also comes in the other order of axes, and bfloat16 with float32 coordinates, as under autocast.
    """
    one = row.replace(extent=row.extent._replace(batch=1)) if row.draw else row  # Drawing the rest would take seconds.
    copies = ACCELERATOR_BATCH * (row.extent.batch if row.draw else 1)
    dense = Bench(operator, row, torch.float32, _META, seed=0).sample(one, copies)
    precise = [slot.name for slot in dense.slots if slot.precise and slot.name in dense.operands]
    for dtype in dtypes:
        name = dtype_name(dtype)
        sample = dense.map(lambda tensor, dtype=dtype: tensor.to(dtype))
        yield name, sample
        if dtype == torch.float16:
            yield f"{name} other-layout", replace(sample, case=laid_out(operator, sample.case, "other")).on(_META)
        if dtype == torch.bfloat16 and precise:
            coordinates = {name: dense.operands[name] for name in precise}
            yield f"{name} mixed", replace(sample, operands=sample.operands | coordinates)


def passes(sample: Sample, target: GPUTarget) -> Iterator[tuple[str, list[Launch]]]:
    """The launches of each pass, which are none if the kernel declines it."""
    operator = sample.operator
    forward = sample.call()
    calls = {"forward": forward}
    if sample.variables:
        tensors = operator.signature.joined(sample.plan().allocate(), forward.tensors)
        needs = tuple(slot.name in sample.variables for slot in sample.slots)
        calls["backward"] = calls["deterministic"] = Call(tensors, forward.options, forward.lengths, needs)
    backend = KernelsAlone()
    for name, call in calls.items():
        launches: list[Launch] = []
        with diverted(target, launches.append), determinism(name == "deterministic"), backends.using(backend):
            backend.run(make_plan(operator, call, real=True), call.tensors)
        yield name, launches
