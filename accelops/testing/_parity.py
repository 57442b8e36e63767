"""Running one case on one backend, against the CPU's float64 result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor

from .. import _audit, _backend
from .._backend import Backend
from .._cases import Case
from .._operator import Operator, sum_dtype
from . import _inputs
from ._tolerance import Deviation, bound, compare


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass
class Result:
    backend: str
    device: str
    op: str
    dtype: str
    case: str
    rule: Literal["bounded", "exact"]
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
        return ["output", *(f"grad_{operand.name}" for operand in self.operator.operands)]

    @property
    def expected_from(self) -> str:
        """The reference is slow on large cases. It holds the CPU kernel in float64, which then holds the rest."""
        return "cpu" if self.case.large and self.dtype != torch.float64 else "reference"

    @cached_property
    def expected(self) -> list[tuple[Tensor, Tensor | None]]:
        """The output and each gradient, with the error allowed in each element."""
        operator, options, precision = self.operator, self.case.options, sum_dtype(self.dtype)
        wide = [tensor.double() for tensor in self.inputs]
        evaluate: Any = partial(operator.reference_results, options=options, precision=precision)
        if self.expected_from == "cpu":
            evaluate = lambda *tensors: _results(_backend.find("cpu"), operator, tensors, options)  # noqa: E731
        values = evaluate(*wide)
        if self.case.exact:
            return [(value, None) for value in values]
        terms = operator.terms(evaluate, *wide, options, precision)
        return [(v, bound(v, t, like.dtype)) for v, t, like in zip(values, terms, self.inputs, strict=True)]

    def run(self, backend: Backend, device: torch.device) -> tuple[Result, list[Tensor]]:
        """The verdict, and the backend's output and gradients on the CPU."""
        rule: Any = "exact" if self.case.exact else "bounded"
        result = Result(backend.name, str(device), self.operator.name, dtype_name(self.dtype), self.case.name, rule)
        if self.dtype not in backend.dtypes:
            result.status, result.message = "skip", f"{backend.name} does not serve {result.dtype}"
            return result, []
        try:
            result.expected_from, result.inputs_sha256 = self.expected_from, _inputs.digest(self.inputs)
            placed = _inputs.place(self.operator, self.inputs, self.case.layout, device)
            with _audit.audit() as audit:
                actual = [tensor.cpu() for tensor in _results(backend, self.operator, placed, self.case.options)]
            result.kernels = audit.kernels
            if any(not kernel.startswith(f"{backend.name}:") for kernel in audit.kernels):
                raise RuntimeError(f"another backend ran in {backend.name}'s place: {', '.join(audit.kernels)}")
            faults = self._judge(actual, result)
            if audit.overran():
                faults.append("a kernel wrote outside its output")
            if _inputs.digest([tensor.cpu() for tensor in placed]) != result.inputs_sha256:
                faults.append("a kernel changed its input")
        except Exception as error:  # the other cases still have something to say
            result.status, result.message = "error", f"{type(error).__name__}: {error}"
            return result, []
        if faults:
            result.status, result.message = "mismatch", "; ".join(faults)
        return result, actual

    def _judge(self, actual: Sequence[Tensor], result: Result) -> list[str]:
        faults = []
        for name, tensor, like, (value, allowed) in zip(self.names, actual, self.inputs, self.expected, strict=True):
            if (tensor.shape, tensor.dtype) != (like.shape, like.dtype):
                faults.append(f"{name} is {tensor.dtype} {list(tensor.shape)}, not {like.dtype} {list(like.shape)}")
                continue
            result.tensors.append(deviation := compare(name, tensor, value, allowed))
            if deviation.mismatches:
                faults.append(str(deviation))
        return faults


def _results(backend: Backend, operator: Operator, tensors: Sequence[Tensor], options: Any) -> list[Tensor]:
    """The output and the gradients, by the path that a user's call takes."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[1:]]
    with _backend.using(backend), torch.enable_grad():
        output = getattr(torch.ops.accelops, operator.name)(*leaves, *options)
        return [output.detach(), *torch.autograd.grad(output, leaves, tensors[0])]
