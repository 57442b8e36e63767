"""The checks that every call passes before a kernel runs, and the plan that results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _audit
from ._arguments import MAX_ELEMENTS
from ._operator import Operator, Shape, memory_format, sum_dtype

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Spec(NamedTuple):
    """A tensor without its data."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...] | None  # None unless the tensor is dense


class Output(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    memory_format: torch.memory_format


def signature(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """The tensors' Specs as plain tuples, which are quicker to build."""
    return tuple(
        [
            t if t is None else (t.shape, t.dtype, t.device, t.stride() if t.layout is torch.strided else None)
            for t in tensors
        ]
    )


@dataclass(frozen=True, eq=False)
class Plan:
    """A checked call. Like calls share one Plan, so a backend may cache on it.

    Forward takes the operands and gives the output. Backward takes `grad_output` and the operands, and gives a
    gradient for each operand, None where it is not needed.
    """

    operator: Operator
    backward: bool
    options: Any
    inputs: tuple[Spec | None, ...]  # None for an optional operand that is left out
    outputs: tuple[Output | None, ...]
    dtype: torch.dtype  # of the features
    device: torch.device
    empty: bool  # an operand or the output has no elements, so every sum is zero; or no gradient is needed

    @property
    def kernel(self) -> str:
        return self.operator.name + "_backward" * self.backward

    @property
    def precision(self) -> torch.dtype:
        return sum_dtype(self.dtype)

    @cached_property
    def reads(self) -> tuple[bool, ...]:
        """Whether the results depend on each input's values. Of a bilinear pair, each serves the other's gradient."""
        if not self.backward or self.operator.aten_backward:
            return (True,) * len(self.inputs)
        return (True, self.outputs[1] is not None, self.outputs[0] is not None, False)[: len(self.inputs)]

    def allocate(self) -> list[Tensor | None]:
        return [None if spec is None else _audit.empty(*spec, self.device) for spec in self.outputs]

    def zeros(self) -> Sequence[Tensor | None]:
        return [None if output is None else output.zero_() for output in self.allocate()]


def make_plan(operator: Operator, backward: bool, tensors: Sequence[Any], arguments: Sequence[Any]) -> Plan:
    """Check a call, given its tensors' `signature` and its other arguments. Sizes may be symbolic."""
    inputs: tuple[Any, ...] = tuple(tensor and Spec(*tensor) for tensor in tensors)
    operands = inputs[backward:]
    names = ["grad_output"] * backward + [operand.name for operand in operator.operands if not operand.optional]
    for name, spec in zip(names, inputs, strict=False):
        if spec is None:
            raise TypeError(f"{name} is a NoneType; pass a plain torch.Tensor")
    features, first = operands[0], operator.operands[0].name
    if features.dtype not in DTYPES:
        raise TypeError(f"{first} has dtype {features.dtype}; convert it to float64, float32, float16 or bfloat16")
    for operand, spec in zip(operator.operands, operands, strict=True):
        if spec is not None:
            _check_tensor(operand.name, spec, first, features, operand.precise, operand.integer)
            if len(spec.shape) != len(operand.axes):
                raise ValueError(f"{operand.name} has shape {tuple(spec.shape)}; pass ({', '.join(operand.axes)})")

    options = operator.options(*operator.parse(arguments[: len(operator.kinds)]))
    shape = tuple(operator.output_shape(*(spec and spec.shape for spec in operands), options))
    _check_size("the output", shape)
    outputs: list[Output | None] = [Output(shape, features.dtype, memory_format(options))]
    if backward:
        _check_tensor("grad_output", inputs[0], first, features, precise=False)
        if tuple(inputs[0].shape) != shape:
            raise ValueError(f"grad_output has shape {tuple(inputs[0].shape)}; give it the output's, {shape}")
        if len(needs := arguments[-1]) != len(operands):
            raise ValueError(f"needs is {needs}; pass {len(operands)} flags, one for each input")
        outputs = [
            Output(spec.shape, spec.dtype, memory_format(operand.permuted and options))
            if spec and need and not operand.integer
            else None
            for operand, spec, need in zip(operator.operands, operands, needs, strict=True)
        ]
    sizes = [*shape, *(size for spec in operands if spec for size in spec.shape)]
    empty = not any(outputs) or any(isinstance(size, int) and size == 0 for size in sizes)
    return Plan(operator, backward, options, inputs, tuple(outputs), features.dtype, features.device, empty)


_plans: dict[Any, Plan] = {}


def plan_for(operator: Operator, backward: bool, tensors: Sequence[Tensor | None], arguments: Sequence[Any]) -> Plan:
    """The Plan of a call on real tensors. Its arguments are told apart by their text, since 1 == 1.0 == True."""
    key = operator, backward, signature(tensors), repr(arguments)
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= 1024:
            _plans.clear()
        plan = _plans[key] = make_plan(*key[:3], arguments)
    return plan


def _check_tensor(name: str, spec: Spec, first: str, features: Spec, precise: bool, integer: bool = False) -> None:
    if spec.strides is None:
        raise TypeError(f"{name} is not a strided tensor; convert it with .to_dense()")
    if spec.device != features.device:
        raise ValueError(f"{name} is on {spec.device} but {first} is on {features.device}; move them to one device")
    if integer and spec.dtype != torch.int64:
        raise TypeError(f"{name} has dtype {spec.dtype}; convert it to torch.int64")
    allowed = dict.fromkeys([features.dtype, sum_dtype(features.dtype)] if precise else [features.dtype])
    if spec.dtype not in allowed and not integer:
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
