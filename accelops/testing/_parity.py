"""Running one case on one backend, against the CPU's float64 result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from .. import _audit, _backend
from .._backend import Backend
from .._cases import Case
from .._operator import Operator, Terms, converted, floating, memory_format, sum_dtype
from . import _inputs
from ._tolerance import Deviation, bound, compare, vendor_bound

Rule = Literal["bounded", "exact", "vendor"]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@contextmanager
def determinism(wanted: bool = True) -> Iterator[None]:
    """This way to the flag does not import the compiler, as `torch.use_deterministic_algorithms` does."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error" if wanted else before)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


@dataclass
class Result:
    backend: str
    device: str
    op: str
    dtype: str
    case: str
    rule: Rule
    status: Literal["pass", "mismatch", "error", "skip"] = "pass"
    message: str = ""
    kernels: list[str] = field(default_factory=list)
    expected_from: str | None = None
    inputs_sha256: str | None = None
    tensors: list[Deviation] = field(default_factory=list)


@dataclass
class Trial:
    """A case in one dtype. Its expected values are computed once, for every backend that it is run on."""

    operator: Operator
    case: Case
    dtype: torch.dtype
    seed: int

    @cached_property
    def inputs(self) -> list[Tensor]:
        return _inputs.draw(self.operator, self.case, self.dtype, self.seed)

    @property
    def names(self) -> list[str]:
        return ["output", *(f"grad_{operand.name}" for operand in self.operator.operands)][: len(floating(self.inputs))]

    @property
    def expected_from(self) -> str:
        """The reference is slow on large cases. It holds the CPU kernel in float64, which then holds the rest."""
        return "cpu" if self.case.large and self.dtype != torch.float64 else "reference"

    def _evaluate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        wide, options = converted(tensors, torch.float64), self.case.options
        if self.expected_from == "cpu":
            return _results(_backend.find("cpu"), self.operator, wide, options)
        return self.operator.reference_results(*wide, options=options, precision=sum_dtype(self.dtype))

    @cached_property
    def expected(self) -> list[Tensor]:
        """The output and each gradient."""
        return self._evaluate(self.inputs)

    @cached_property
    def _terms(self) -> Sequence[Terms]:
        if self.operator.terms:
            grad_output, *inputs = converted(self.inputs, torch.float64)
            return self.operator.terms(
                grad_output, *self.operator.filled(inputs), self.case.options, sum_dtype(self.dtype)
            )
        # A sum of products gives its magnitudes on absolute values, and counts its terms on ones.
        return list(map(Terms, *(self._evaluate(list(map(f, self.inputs))) for f in (torch.abs, torch.ones_like))))

    def allowed(self, result: Result, backend: Any) -> Sequence[Tensor | None]:
        """The error allowed in each element of `expected`."""
        if result.rule == "exact":
            return [None] * len(self.expected)
        if result.rule == "vendor":
            usual = [vendor_bound(value, self.dtype, torch.device(result.device)) for value in self.expected]
            if not hasattr(backend, "vendor_bound"):
                return usual
            columns = zip(self.names, self.expected, usual, strict=True)
            return [backend.vendor_bound(self.operator, name, value, self.dtype, each) for name, value, each in columns]
        return list(map(bound, self.expected, self._terms, (like.dtype for like in self.inputs)))

    def run(self, backend: Backend, device: torch.device) -> tuple[Result, list[Tensor]]:
        """The verdict, and the backend's output and gradients on the CPU."""
        rule: Rule = "exact" if self.case.exact else "bounded"
        result = Result(backend.name, str(device), self.operator.name, dtype_name(self.dtype), self.case.name, rule)
        if self.dtype not in backend.dtypes:
            result.status, result.message = "skip", f"{backend.name} does not serve {result.dtype}"
            return result, []
        try:
            result.expected_from, result.inputs_sha256 = self.expected_from, _inputs.digest(self.inputs)
            placed = _inputs.place(self.operator, self.inputs, self.case.layout, device)
            formats = (
                backend.formats(self.operator, placed) if hasattr(backend, "formats") else {"": nullcontext(placed)}
            )
            faults = []
            for label, stored in formats.items():
                with stored as tensors:
                    actual, found = self._attempt(backend, tensors, result)
                faults += [label + fault for fault in found]
        except Exception as error:  # the other cases still have something to say
            result.status, result.message = "error", f"{type(error).__name__}: {error}"
            return result, []
        if faults:
            result.status, result.message = "mismatch", "; ".join(faults)
        return result, actual

    def _attempt(self, backend: Backend, tensors: Sequence[Tensor], result: Result) -> tuple[list[Tensor], list[str]]:
        with _audit.audit() as audit, determinism(self.case.deterministic):
            results = _results(backend, self.operator, tensors, self.case.options)
        result.kernels += audit.kernels
        if any(not kernel.startswith(f"{backend.name}:") for kernel in audit.kernels):
            raise RuntimeError(f"another backend ran in {backend.name}'s place: {', '.join(audit.kernels)}")
        if any(":vendor_" in kernel for kernel in audit.kernels):
            result.rule = "vendor"
        actual = [tensor.cpu() for tensor in results]
        faults = self._judge(actual, result, backend)
        if not results[0].is_contiguous(memory_format=memory_format(self.case.options)):
            faults.append(f"the output has strides {results[0].stride()}, not {memory_format(self.case.options)}")
        if audit.overran():
            faults.append("a kernel wrote outside its output")
        if _inputs.digest([tensor.cpu() for tensor in tensors]) != result.inputs_sha256:
            faults.append("a kernel changed its input")
        return actual, faults

    def _judge(self, actual: Sequence[Tensor], result: Result, backend: Backend) -> list[str]:
        faults = []
        columns = self.names, actual, floating(self.inputs), self.expected, self.allowed(result, backend)
        for name, tensor, like, value, allowed in zip(*columns, strict=True):
            if (tensor.shape, tensor.dtype) != (like.shape, like.dtype):
                faults.append(f"{name} is {tensor.dtype} {list(tensor.shape)}, not {like.dtype} {list(like.shape)}")
                continue
            result.tensors.append(deviation := compare(name, tensor, value, allowed))
            if deviation.mismatches:
                faults.append(str(deviation))
        return faults


def _results(backend: Backend, operator: Operator, tensors: Sequence[Tensor], options: Any) -> list[Tensor]:
    """The output and the gradients, by the path that a user's call takes."""
    leaves = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors[1:]]
    with _backend.using(backend), torch.enable_grad():
        output = getattr(torch.ops.accelops, operator.name)(*operator.filled(leaves), *options)
        return [output.detach(), *torch.autograd.grad(output, floating(leaves), tensors[0])]
