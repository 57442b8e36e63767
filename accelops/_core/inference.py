"""Learning the shapes and dtypes of a call's results from the definition, for an operator that declares no `shape`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from . import torch_private
from .definition import autograd_on, converted, is_floating, sum_dtype
from .protocol import Declaration, Shape
from .signature import Call, Tensors

# These are tagged as random, but draw numbers only for a dropout that is seldom on.
_SELDOM_RANDOM = "attention", "rnn", "lstm", "gru"


def infer(operator: Declaration, call: Call, dtype: torch.dtype, real: bool) -> list[tuple[Shape, torch.dtype]]:
    """Meta tensors cost nothing. A definition that reads values, or is refused there, runs on the call's own tensors.

    With `real` tensors the definition is also held to the rules without which its gradients would be wrong.
    """
    precision = sum_dtype(dtype)
    run = _run_pure if real else _run
    try:
        results = run(operator, call._replace(tensors=[_meta(tensor, dtype) for tensor in call.tensors]), precision)
        return [(result.shape, result.dtype) for result in results]
    except _Impure:
        raise
    except (RuntimeError, TypeError, IndexError, ValueError, AssertionError):
        pass  # Bad input fails again below, in the words of the device's own operators.
    try:
        results = run(operator, call._replace(tensors=converted(call.tensors, precision)), precision)
    except (RuntimeError, IndexError) as error:
        if type(error) not in (RuntimeError, IndexError):  # It is out of memory, or the compiler has something to say.
            raise
        raise ValueError(f"{operator.name} cannot take {_described(operator, call)}: {error}") from error
    return [(result.shape, dtype if result.dtype == precision else result.dtype) for result in results]


def _meta(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if tensor is None:
        return None
    return torch.empty(tensor.shape, dtype=dtype if is_floating(tensor) else tensor.dtype, device="meta")


def _described(operator: Declaration, call: Call) -> str:
    slots = zip(operator.signature.slots(call.lengths), call.tensors, strict=True)
    tensors = [f"{slot.name} of shape {tuple(tensor.shape)}" for slot, tensor in slots if tensor is not None]
    options = [f"{name}={value!r}" for name, value in zip(operator.signature.kinds, call.options, strict=True)]
    return ", ".join([*tensors, *options])


class _Impure(ValueError):
    pass


def _run(operator: Declaration, call: Call, precision: torch.dtype) -> Sequence[Any]:
    return operator.results(call, precision)


def _run_pure(operator: Declaration, call: Call, precision: torch.dtype) -> Sequence[Any]:
    """Backward runs the definition again, so it must give the same results, from its arguments alone."""
    with autograd_on():
        copies: Tensors = [
            None if tensor is None else tensor.detach().clone(memory_format=torch.contiguous_format)
            for tensor in call.tensors
        ]
        with _watching(operator, copies, call.lengths):
            results = _run(operator, call._replace(tensors=copies), precision)
    if any(result.requires_grad for result in results):
        raise _Impure(f"{operator.name} reads a tensor that requires a gradient and is no argument; make it one")
    return results


def _watching(operator: Declaration, operands: Tensors, lengths: Sequence[int]) -> AbstractContextManager[object]:
    if torch_private.DispatchMode is None:
        return nullcontext()
    slots = zip(operator.signature.slots(lengths), operands, strict=True)
    storages = [(slot.name, tensor.untyped_storage()) for slot, tensor in slots if tensor is not None]

    def watch(op: torch_private.Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if torch.Tag.nondeterministic_seeded in op.tags and not any(word in op.name() for word in _SELDOM_RANDOM):
            raise _Impure(f"{operator.name} draws random numbers with {op.name()}; pass them in as a tensor")
        in_place = op.name().partition(".")[0].endswith("_")
        target = kwargs.get("out", args[0] if in_place and args else None)
        for name, storage in storages:
            if isinstance(target, Tensor) and target.untyped_storage() is storage:
                raise _Impure(f"{operator.name} changes its argument {name} with {op.name()}; work on a clone of it")
        return op(*args, **kwargs)

    return torch_private.dispatching(watch)
