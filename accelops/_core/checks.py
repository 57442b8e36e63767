"""The checks that every call passes before a kernel runs. They are the same on every backend, and end in a Plan."""

import marshal
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import torch_private
from .definition import DTYPES, sum_dtype
from .inference import infer
from .parameters import Slot
from .protocol import Declaration, Output, Plan, Shape, Spec
from .signature import Call

MAX_ELEMENTS = 2**40  # This is the limit of any one tensor.
_STRIDED = torch.strided
_MOST_PLANS = 1024
_MOST_GUARDS = 4  # So many calls may take turns with the same options and first shape, as a model's layers do.
_plans: dict[object, Plan] = {}
_guarded: dict[object, list[tuple[Callable[..., bool], Plan]]] = {}


def plan_for(operator: Declaration, call: Call) -> Plan:
    """The Plan of a call on real tensors. Its options are told apart by their text, since 1 == 1.0 == True."""
    tensors, options, lengths, needs = call
    key: tuple[object, ...] = operator, repr(tuple(options)), lengths, needs
    for t in tensors:
        key += (None,) if t is None else (t.shape, t.dtype, t.is_cpu or t.device, t.layout is _STRIDED and t.stride())
    if (plan := _plans.get(key)) is None:
        if len(_plans) >= _MOST_PLANS:
            forget_plans()
        plan = _plans[key] = make_plan(operator, call, real=True)
    return plan


def direct_plan(
    operator: Declaration, call: Call, planner: Callable[[Declaration, Call], Plan | None] = plan_for
) -> Plan | None:
    """The Plan of a call that nothing observes, and None for any other.

    Asking each tensor about itself takes a third of a tiny call. So a call is first tried against the guards of the
    last few that had the same options and first shape. Only if it passes none does `planner` get it.
    """
    tensors, options, lengths, needs = call
    state = torch_private.dispatch_state(tensors)
    if state is None:
        return None
    present: Sequence[Any] = [tensor for tensor in tensors if tensor is not None]
    absent = () if len(present) == len(tensors) else [tensor is None for tensor in tensors]
    facts: Any = tuple(options), absent, lengths, needs
    try:
        text = marshal.dumps(facts, 2)  # As `repr` does, it tells 1 from 1.0 and from True.
        key = operator, state, text, present[0].shape
        known = _guarded.get(key, ())
    except (ValueError, TypeError, RuntimeError, AttributeError, IndexError):  # An option or a shape is not plain.
        return planner(operator, call) if torch_private.unobserved(tensors) else None
    for passes, earlier in known:
        if passes(*present):
            return earlier
    if not torch_private.unobserved(tensors):
        return None
    plan = planner(operator, call)
    # A NumPy scalar is marshalled as its bare bytes, which one of another type may have too.
    if plan and repr(marshal.loads(text)) == repr(facts) and (guard := torch_private.guard_of(present)):
        _guarded[key] = [(guard, plan), *known][:_MOST_GUARDS]
    return plan


def forget_plans() -> None:
    _plans.clear()
    _guarded.clear()


def make_plan(operator: Declaration, call: Call, real: bool = False) -> Plan:
    """Check a call. Unless its tensors are `real`, their sizes may be symbolic."""
    signature = operator.signature
    backward = call.needs is not None
    grads, operands, saved = signature.parts(call.tensors) if backward else ((), call.tensors, ())
    slots = signature.slots(call.lengths)
    for slot, tensor in zip(slots, operands, strict=True):
        if tensor is None and not slot.optional:
            raise TypeError(f"{slot.name} is a NoneType; pass a plain torch.Tensor")
    place = operator.features(operands, call.lengths)
    features = _Features(slots[place].name, operands[place])
    for slot, tensor in zip(slots, operands, strict=True):
        if tensor is not None:
            features.check_operand(slot, tensor)

    options = signature.parse(call.options)
    channels_last = signature.channels_last is not None and getattr(options, signature.channels_last)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    results = _results(operator, Call(operands, options, call.lengths), features.dtype, layout, real)
    outputs: Sequence[Output | None] = results
    if call.needs is not None:
        for index, grad in zip(signature.visible, grads, strict=True):
            if grad is not None or len(grads) == 1:
                features.check_like(f"grad_{signature.results[index].name}", grad, results[index])
        for index, tensor in zip(signature.saved, saved, strict=True):
            if index not in signature.optional or _has_elements(results[index]) or tensor is not None:
                features.check_like(signature.results[index].name, tensor, results[index])
        outputs = _gradients(slots, operands, call.needs, layout)

    inputs = tuple(None if t is None else Spec(t.shape, t.dtype, t.device, t.stride()) for t in call.tensors)
    sizes = [size for spec in (*inputs, *results) if spec for size in spec.shape]
    empty = not any(outputs) or any(isinstance(size, int) and size == 0 for size in sizes)
    return Plan(
        operator=operator,
        backward=backward,
        options=options,
        inputs=inputs,
        outputs=tuple(outputs),
        dtype=features.dtype,
        device=features.device,
        empty=empty,
        lengths=call.lengths,
    )


def _has_elements(result: Output | None) -> bool:
    return result is not None and all(size != 0 for size in result.shape)


def _results(
    operator: Declaration, call: Call, dtype: torch.dtype, layout: torch.memory_format, real: bool
) -> list[Output | None]:
    signature = operator.signature
    if operator.shape is None:
        found = infer(operator, call, dtype, real)
    else:
        shapes = [None if tensor is None else tensor.shape for tensor in call.tensors]
        declared: Any = signature.arguments(shapes, call.options, call.lengths).apply(operator.shape)
        found = [(shape, dtype) for shape in ([declared] if len(signature.results) == 1 else declared)]
    results: list[Output | None] = []
    for result, (shape, own) in zip(signature.results, found, strict=True):
        if shape is None and result.optional:
            results.append(None)
            continue
        _check_size("the output" if result.name == "output" else result.name, shape)
        if own.is_complex:
            raise TypeError(f"{result.name} of {operator.name} has dtype {own}; return torch.view_as_real of it")
        own = result.dtype or (sum_dtype(dtype) if result.precise else own)
        results.append(Output(tuple(shape), own, layout if len(shape) == 4 else torch.contiguous_format))
    return results


def _gradients(
    slots: Sequence[Slot], operands: Sequence[Tensor | None], needs: Sequence[bool], layout: torch.memory_format
) -> list[Output | None]:
    if len(needs) != len(operands):
        raise ValueError(f"needs is {list(needs)}; pass {len(operands)} flags, one for each input")
    return [
        Output(tensor.shape, tensor.dtype, layout if slot.permuted and tensor.dim() == 4 else torch.contiguous_format)
        if need and slot.gradient and tensor is not None and tensor.is_floating_point()
        else None
        for slot, tensor, need in zip(slots, operands, needs, strict=True)
    ]


class _Features:
    """The tensor with whose dtype and device the others must agree."""

    def __init__(self, name: str, tensor: Tensor | None) -> None:
        assert tensor is not None
        if tensor.dtype not in DTYPES:
            raise TypeError(f"{name} has dtype {tensor.dtype}; convert it to float64, float32, float16 or bfloat16")
        self.name = name
        self.dtype = tensor.dtype
        self.device = tensor.device

    def check_operand(self, slot: Slot, tensor: Tensor) -> None:
        self._check_place(slot.name, tensor)
        if slot.dtype is not None:
            if tensor.dtype != slot.dtype:
                raise TypeError(f"{slot.name} has dtype {tensor.dtype}; convert it to {slot.dtype}")
        elif slot.floating or tensor.is_floating_point() or tensor.is_complex():
            self._check_dtype(slot.name, tensor, [self.dtype, sum_dtype(self.dtype)] if slot.precise else [self.dtype])
        _check_size(slot.name, tensor.shape)
        if slot.axes is not None and not _has_axes(tensor, slot.axes):
            raise ValueError(f"{slot.name} has shape {tuple(tensor.shape)}; pass ({', '.join(slot.axes)})")

    def check_like(self, name: str, tensor: Tensor | None, result: Output | None) -> None:
        if result is None:
            raise TypeError(f"{name} is given, but the forward call has no such result; pass None")
        if tensor is None:
            raise TypeError(f"{name} is a NoneType; pass a plain torch.Tensor")
        self._check_place(name, tensor)
        self._check_dtype(name, tensor, [result.dtype])
        if tuple(tensor.shape) != result.shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; give it the output's, {result.shape}")

    def _check_place(self, name: str, tensor: Tensor) -> None:
        if tensor.layout is not torch.strided:
            raise TypeError(f"{name} is not a strided tensor; convert it with .to_dense()")
        if tensor.device != self.device:
            raise ValueError(
                f"{name} is on {tensor.device} but {self.name} is on {self.device}; move them to one device"
            )

    def _check_dtype(self, name: str, tensor: Tensor, allowed: Sequence[torch.dtype]) -> None:
        if tensor.dtype not in allowed:
            raise TypeError(
                f"{name} has dtype {tensor.dtype} but {self.name} has {self.dtype}; "
                f"convert it to {' or '.join(dict.fromkeys(map(str, allowed)))}"
            )


def _has_axes(tensor: Tensor, axes: Sequence[str]) -> bool:
    return tensor.dim() >= len(axes) - 1 if "..." in axes else tensor.dim() == len(axes)


def _check_size(name: str, shape: Shape) -> None:
    # Symbolic sizes are checked when the graph runs, since a guard here would bound an exported dimension.
    if math.prod(max(size, 1) for size in shape if isinstance(size, int)) > MAX_ELEMENTS:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, past the limit of {MAX_ELEMENTS} elements; use smaller inputs or options"
        )
