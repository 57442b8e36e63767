"""The checks that every call passes before a kernel runs, and the plan that results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _audit
from ._arguments import MAX_ELEMENTS
from ._operator import Operator, Shape, sum_dtype

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Spec(NamedTuple):
    """A tensor without its data."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...] | None  # None unless the tensor is dense


def signature(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """The tensors' Specs as plain tuples, which are quicker to build."""
    return tuple([(t.shape, t.dtype, t.device, t.stride() if t.layout is torch.strided else None) for t in tensors])


@dataclass(frozen=True, eq=False)
class Plan:
    """A checked call. Like calls share one Plan, so a backend may cache on it.

    Forward takes the operands and gives the output. Backward takes `grad_output` and the operands, and gives a
    gradient for each operand, None where it is not needed.
    """

    operator: Operator
    backward: bool
    options: Any
    inputs: tuple[Spec, ...]
    outputs: tuple[tuple[Shape, torch.dtype] | None, ...]
    dtype: torch.dtype  # of the features
    device: torch.device
    empty: bool  # an input has no elements, so every sum is zero

    @property
    def kernel(self) -> str:
        return self.operator.name + "_backward" * self.backward

    @property
    def precision(self) -> torch.dtype:
        return sum_dtype(self.dtype)

    def allocate(self) -> list[Tensor | None]:
        return [None if spec is None else _audit.empty(*spec, self.device) for spec in self.outputs]


def make_plan(operator: Operator, backward: bool, tensors: Sequence[Any], arguments: Sequence[Any]) -> Plan:
    """Check a call, given its tensors' `signature` and its other arguments. Sizes may be symbolic."""
    inputs = tuple(Spec(*tensor) for tensor in tensors)
    operands = inputs[backward:]
    features, first = operands[0], operator.operands[0].name
    if features.dtype not in DTYPES:
        raise TypeError(f"{first} has dtype {features.dtype}; convert it to float64, float32, float16 or bfloat16")
    for operand, spec in zip(operator.operands, operands, strict=True):
        _check_tensor(operand.name, spec, first, features, operand.precise)
        if len(spec.shape) != len(operand.axes):
            raise ValueError(f"{operand.name} has shape {tuple(spec.shape)}; pass ({', '.join(operand.axes)})")

    options = operator.options(*operator.parse(arguments[: len(operator.kinds)]))
    shape = tuple(operator.output_shape(*(spec.shape for spec in operands), options))
    _check_size("the output", shape)
    outputs: list[tuple[Shape, torch.dtype] | None] = [(shape, features.dtype)]
    if backward:
        _check_tensor("grad_output", inputs[0], first, features, precise=False)
        if tuple(inputs[0].shape) != shape:
            raise ValueError(f"grad_output has shape {tuple(inputs[0].shape)}; give it the output's, {shape}")
        if len(needs := arguments[-1]) != len(operands):
            raise ValueError(f"needs is {needs}; pass {len(operands)} flags, one for each input")
        outputs = [(spec.shape, spec.dtype) if need else None for spec, need in zip(operands, needs, strict=True)]
    empty = any(isinstance(size, int) and size == 0 for spec in inputs for size in spec.shape)
    return Plan(operator, backward, options, inputs, tuple(outputs), features.dtype, features.device, empty)


def _check_tensor(name: str, spec: Spec, first: str, features: Spec, precise: bool) -> None:
    if spec.strides is None:
        raise TypeError(f"{name} is not a strided tensor; convert it with .to_dense()")
    if spec.device != features.device:
        raise ValueError(f"{name} is on {spec.device} but {first} is on {features.device}; move them to one device")
    allowed = dict.fromkeys([features.dtype, sum_dtype(features.dtype)] if precise else [features.dtype])
    if spec.dtype not in allowed:
        raise TypeError(
            f"{name} has dtype {spec.dtype} but {first} has {features.dtype}; "
            f"convert it to {' or '.join(map(str, allowed))}"
        )
    _check_size(name, spec.shape)


def _check_size(name: str, shape: Shape) -> None:
    # Symbolic sizes are checked when the graph runs: a guard here would bound an exported dimension.
    if math.prod(max(size, 1) for size in shape if isinstance(size, int)) > MAX_ELEMENTS:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, past the limit of {MAX_ELEMENTS} elements; use smaller inputs or options"
        )
