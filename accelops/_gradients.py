"""The derivatives of an operator's two dispatcher entries, which between them give gradients of every order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from ._autograd import split, tracing, vjp
from ._operator import Operator, converted, floating, sum_dtype

Tensors = Sequence[Tensor]
Maybe = Sequence[Tensor | None]
Flags = Sequence[bool]
Rest = Sequence[Any]  # the options, and for a backward entry its `needs` after them


@dataclass
class Rule:
    """The derivatives of one entry."""

    operator: Operator
    forward: Callable[..., Tensor]
    backward: Callable[..., Tensors]

    def reads(self, needs: Flags) -> Flags:
        """The inputs whose values `vjp` reads. The others are not saved, and reach it as zeros."""
        return [True] * len(needs)

    def vjp(self, grads: Maybe, inputs: Tensors, rest: Rest, needs: Flags) -> Maybe:
        raise NotImplementedError

    def jvp(self, duals: Tensors, rest: Rest) -> Maybe:
        raise NotImplementedError

    def gradients(self, grad: Tensor | None, inputs: Maybe, options: Rest, needs: Flags) -> Maybe:
        if self.operator.wanted and (wanted := self.operator.wanted(needs)) != tuple(needs) and not tracing():
            needs = wanted
        if grad is None or not any(needs):
            return [None] * len(needs)
        return _needed(self.backward(grad, *inputs, *options, tuple(needs)), needs)


class _Forward(Rule):
    def vjp(self, grads: Maybe, inputs: Tensors, rest: Rest, needs: Flags) -> Maybe:
        return self.gradients(grads[0], inputs, rest, needs)


class _BilinearForward(_Forward):
    """`f(a, b) + bias`, linear in each. Every derivative of `f` or of its two gradients is again one of those three."""

    def reads(self, needs: Flags) -> Flags:
        return [needs[1], needs[0], False][: len(needs)]

    def jvp(self, duals: Tensors, rest: Rest) -> Maybe:
        return [_product_rule(self, *split(duals), rest)]


class _BilinearBackward(Rule):
    def vjp(self, grads: Maybe, inputs: Tensors, rest: Rest, needs: Flags) -> Maybe:
        (grad, *operands), options = inputs, rest[:-1]
        changes = _needed(grads, rest[-1])
        return [
            _product_rule(self, operands, changes, options) if needs[0] else None,
            *self._exchanged(grad, operands, changes, options, needs[1:]),
        ]

    def jvp(self, duals: Tensors, rest: Rest) -> Maybe:
        ((grad, *operands), tangents), options, needs = split(duals), rest[:-1], rest[-1]
        through_grad = self.gradients(tangents[0], operands, options, needs)
        return list(map(_sum, through_grad, self._exchanged(grad, operands, tangents[1:], options, needs)))

    def _exchanged(self, grad: Tensor, operands: Tensors, changes: Maybe, options: Rest, needs: Flags) -> Maybe:
        """Each operand's gradient, with the other operand replaced by its change."""
        inputs = [old if new is None else new.to(old.dtype) for old, new in zip(operands, changes, strict=True)]
        others = [changes[1], changes[0], None]
        needs = [need and other is not None for need, other in zip(needs, others, strict=False)]
        return self.gradients(grad, inputs, options, needs)


class _AtenForward(_Forward):
    """Values and first gradients come from the kernels; tangents and higher orders from the operator's ATen calls."""

    def jvp(self, duals: Tensors, rest: Rest) -> Maybe:
        precision = sum_dtype(duals[0].dtype)
        output = self.operator.reference(*converted(duals, precision), self.operator.options(*rest), precision)
        return split([output.to(duals[0].dtype)])[1]


class _AtenBackward(Rule):
    def vjp(self, grads: Maybe, inputs: Tensors, rest: Rest, needs: Flags) -> Maybe:
        live = {index: grad for index, grad in enumerate(_needed(grads, rest[-1])) if grad is not None}

        def selected(*tensors: Tensor) -> Tensors:
            results = self._in_aten([*tensors, *inputs[len(tensors) :]], rest)
            return [results[index] for index in live]

        return _needed(vjp(selected, floating(inputs), list(live.values())), needs)

    def jvp(self, duals: Tensors, rest: Rest) -> Maybe:
        return _needed(split(self._in_aten(duals, rest))[1], rest[-1])

    def _in_aten(self, tensors: Tensors, rest: Rest) -> Tensors:
        assert self.operator.aten_backward is not None
        precision, options = sum_dtype(tensors[0].dtype), self.operator.options(*rest[:-1])
        results = self.operator.aten_backward(*converted(tensors, precision), options, precision)
        return [result.to(tensor.dtype) for result, tensor in zip(results, floating(tensors[1:]), strict=True)]


def rules(operator: Operator, forward: Callable[..., Tensor], backward: Callable[..., Tensors]) -> list[Rule]:
    """The rules of the forward entry and of the backward entry."""
    kinds = (_BilinearForward, _BilinearBackward) if operator.aten_backward is None else (_AtenForward, _AtenBackward)
    return [kind(operator, forward, backward) for kind in kinds]


def _product_rule(rule: Rule, operands: Tensors, changes: Maybe, options: Rest) -> Tensor | None:
    (a, b, *_), (da, db, *bias) = operands, changes
    products = [(x, y) for x, y in ((da, b), (a, db)) if x is not None and y is not None]
    if not products and any(change is not None for change in bias):
        products = [(torch.zeros_like(a), torch.zeros_like(b))]
    terms: list[Tensor] = []
    for x, y in products:
        added = [None if change is None or terms else change.to(a.dtype) for change in bias]
        terms.append(rule.forward(x.to(a.dtype), y.to(b.dtype), *added, *options))
    return _sum(*terms)


def _sum(*terms: Tensor | None) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return reduce(torch.add, present) if present else None


def _needed(tensors: Maybe, needs: Flags) -> Maybe:
    """An integer operand may have none in `tensors`."""
    return [tensor if need else None for tensor, need in zip_longest(tensors, needs)]
