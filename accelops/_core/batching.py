"""`vmap`: one call with the mapped axis folded into each tensor's `fold` axis, or else one call for each example."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .checks import make_plan
from .entry import Entry, outputs_of
from .signature import Call, Tensors

Axes = Sequence[int | None]


def vmap(entry: Entry, info: Any, in_dims: Sequence[object], *args: object) -> tuple[object, object]:
    size: int = info.batch_size
    call = entry.call_of(args)
    mapped: Any = entry.call_of(in_dims).tensors
    stacks = [_stack(tensor, axis, size) for tensor, axis in zip(call.tensors, mapped, strict=True)]
    first = [None if stack is None else stack[0] if size else stack.new_empty(stack.shape[1:]) for stack in stacks]
    plan = make_plan(entry.operator, call._replace(tensors=first))  # Folding could hide a wrong shape.
    call = call._replace(options=plan.options)
    input_folds, output_folds = _folds(entry, call)
    foldable = all(fold is not None or axis is None for fold, axis in zip(input_folds, mapped, strict=True)) and all(
        fold is not None or spec is None for fold, spec in zip(output_folds, plan.outputs, strict=True)
    )
    outputs: Tensors
    if not size:
        like = next(stack for stack in stacks if stack is not None)
        outputs = [spec and like.new_zeros(0, *spec.shape, dtype=spec.dtype) for spec in plan.outputs]
    elif foldable:
        joined = _folded(entry, call, stacks, input_folds, size)
        outputs = [
            None if spec is None or fold is None else _unfolded(each, fold, size, spec.shape[fold])
            for each, fold, spec in zip(joined, output_folds, plan.outputs, strict=True)
        ]
    else:
        examples = [_run(entry, call, [None if s is None else s[index] for s in stacks]) for index in range(size)]
        columns = zip(zip(*examples, strict=True), plan.outputs, strict=True)
        outputs = [None if spec is None else torch.stack(column) for column, spec in columns]
    axes = [None if output is None else 0 for output in outputs]
    return entry.returned(entry.with_placeholders(outputs, call)), entry.returned(axes)


def _stack(tensor: Tensor | None, axis: int | None, size: int) -> Tensor | None:
    """With the examples along the first axis."""
    if tensor is None:
        return None
    return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def _folds(entry: Entry, call: Call) -> tuple[Axes, Axes]:
    """The fold axis of each input and of each output."""
    signature = entry.signature
    operands = [slot.fold for slot in signature.slots(call.lengths)]
    results = [result.fold for result in signature.results]
    if not entry.backward:
        return operands, results
    return signature.joined(results, operands), operands


def _folded(entry: Entry, call: Call, stacks: Tensors, folds: Axes, size: int) -> Sequence[Tensor]:
    joined = []
    for tensor, stack, fold in zip(call.tensors, stacks, folds, strict=True):
        if stack is not None and fold is not None:
            axis = fold % (stack.dim() - 1)
            tensor = stack.movedim(0, axis).flatten(axis, axis + 1)
        joined.append(tensor)
    if entry.operator.folded:
        call = call._replace(options=entry.operator.folded(call.options, size))
    return _run(entry, call, joined)


def _unfolded(joined: Tensor, fold: int, size: int, extent: int) -> Tensor:
    axis = fold % joined.dim()
    return torch.unflatten(joined, axis, (size, extent)).movedim(axis, 0)


def _run(entry: Entry, call: Call, tensors: Tensors) -> Sequence[Tensor]:
    return outputs_of(entry.op(*entry.arguments_of(call._replace(tensors=tensors))))
