"""A backend that tries fused kernels in Python before the portable ones.

A *path* is a name under which operators declare such kernels, as in `@op.kernel("triton")`. None of them has met its
device, so each is checked before its first use, and one that fails gives way to the next path.
"""

import os
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from accelops.extend import Declaration, Kernel, Plan, Tensors, report_fault
from accelops.testing import fault_of

from ..portable import Portable, portable_kernel


class _Candidate(NamedTuple):
    path: str
    kernel: Kernel
    kind: Hashable  # The calls of one kind share a check, and its verdict.


class Fused(Portable):
    """`looks_up` has the paths in the order in which they are tried, and ends with "portable"."""

    any_device = False

    def __init__(self) -> None:
        self._faults: dict[Hashable, str | None] = {}  # A kind of call has None once it has passed its check.

    def lacks(self) -> Mapping[str, str | None]:
        """For each path that this device can have: what to install for it, or None if it is ready.

        This may start the device.
        """
        raise NotImplementedError

    def label(self, path: str) -> str:
        """The path as it stands before a kernel's name."""
        return path

    def can_capture(self, path: str) -> bool:
        """Whether the path's kernels may run while a graph is captured."""
        return True

    @cached_property
    def _ready(self) -> tuple[str, ...]:
        lacking = self.lacks()
        return tuple(path for path in self.looks_up if path in lacking and lacking[path] is None)

    def advice(self, operator: Declaration) -> list[str]:
        return [remedy for path, remedy in self.lacks().items() if remedy and operator.declares(path)]

    def supports(self, plan: Plan) -> bool:
        return super().supports(plan) or bool(self._candidates(plan))

    def path(self, plan: Plan) -> str:
        for candidate in self._candidates(plan):
            if self._faults.get(candidate.kind) is None:
                return candidate.path
        return _last_resort(plan)

    def run(self, plan: Plan, inputs: Tensors) -> tuple[Tensors, str]:
        for candidate in self._candidates(plan):
            with self.current(plan.device):
                outputs = self._attempt(candidate, plan, inputs)
            if outputs is not None:
                return outputs, f"{self.label(candidate.path)}/{plan.kernel}"
        path = _last_resort(plan)
        if path == "definition":
            return plan.by_definition(inputs), f"{path}/{plan.kernel}"
        outputs, name = super().run(plan, inputs)
        return outputs, name if path == "kernel" else name.replace(plan.kernel, f"{path}/{plan.kernel}")

    def _candidates(self, plan: Plan) -> list[_Candidate]:
        return _candidates(plan, self._ready, torch.are_deterministic_algorithms_enabled())

    def _attempt(self, candidate: _Candidate, plan: Plan, inputs: Tensors) -> Tensors | None:
        """The outputs, or None if the next path must serve the call."""
        path, kernel, kind = candidate
        try:
            # The check waits for the device, which a capture forbids.
            if not (kind in self._faults and self.can_capture(path)) and _is_capturing(plan.device):
                return None
            if kind not in self._faults:
                wrong = fault_of(kernel, plan, inputs, self)
                self._faults[kind] = wrong and f"{_subject(path, plan)} differs from `portable`: {wrong}"
            fault = self._faults[kind]
            if fault is None:
                return kernel.run(plan, inputs, self)[0]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A compiler may raise anything, and at any new shape.
            fault = f"{_subject(path, plan)} does not run: {type(error).__name__}: {error}"
            report_fault(fault)  # Where this raises, the next call gets its own try and its own message.
            self._faults[kind] = fault
            return None
        report_fault(fault)
        return None


@lru_cache(maxsize=1024)
def _candidates(plan: Plan, paths: tuple[str, ...], deterministic: bool) -> list[_Candidate]:
    """A kernel's `when` may depend on the deterministic mode, so it is asked once in each."""
    dtypes = tuple(spec and spec.dtype for spec in plan.inputs)
    found = []
    for path in paths:
        try:
            plan.operator.load(path)
        except Exception as error:
            report_fault(f"the {path} kernels of {plan.operator.name} do not load: {type(error).__name__}: {error}")
            continue
        kernel = plan.operator.kernel_for(plan, path)
        if kernel is not None and kernel.backends:
            kind = path, kernel.run, plan.device, dtypes, plan.backward, plan.needs, deterministic
            found.append(_Candidate(path, kernel, kind))
    return found


def _last_resort(plan: Plan) -> str:
    """The device's own library counts as a kernel of the backend's."""
    if portable_kernel(plan) is not None:
        return Portable.name
    return "kernel" if plan.operator.vendor else "definition"


def _subject(path: str, plan: Plan) -> str:
    return f"on {plan.device}, the {path} kernel of {plan.kernel} in {plan.dtype}"


def _is_capturing(device: torch.device) -> bool:
    ask = getattr(torch.get_device_module(device), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


def package_folder(name: str) -> Path | None:
    """Where a package is installed. It is not imported."""
    with suppress(ValueError):  # A program has put a stub of its own in `sys.modules`.
        spec = find_spec(name)
        return Path(spec.origin).parent if spec and spec.origin else None
    return None


def triton_interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def triton_compiles_for(target: str) -> bool:
    """Each vendor has its own distribution of `triton`, with a folder for each target. Any of them can interpret."""
    folder = package_folder("triton")
    return folder is not None and (triton_interprets() or (folder / "backends" / target).is_dir())
