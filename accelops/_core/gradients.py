"""The derivatives of an operator's forward and backward calls, which between them give gradients of every order."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from . import torch_private
from .definition import converted, sum_dtype, vjp
from .protocol import Declaration, Role
from .signature import Call, Tensors


def split(tensors: Tensors) -> tuple[list[Any], list[Tensor | None]]:
    """The primals and the tangents. forward_ad's record of the level is stale in compiled graphs; it is always 0."""
    pairs = [(None, None) if tensor is None else torch_private.unpack_dual(tensor, 0) for tensor in tensors]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def has_tangent(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.layout is not torch.strided:
        return False
    return torch_private.unpack_dual(tensor, 0)[1] is not None


class Rule:
    """The default: a first gradient comes from a backward call, and all else from the definition.

    `run` makes a call of the operator, forward or backward, in such a way that it can be differentiated again.
    """

    def __init__(self, operator: Declaration, run: Callable[[Call], Tensors]) -> None:
        self.operator = operator
        self.signature = operator.signature
        self.run = run

    def gradients(self, backward: Call) -> Tensors:
        """The gradient of each operand, or None where it is not needed."""
        assert backward.needs is not None
        needs = backward.needs
        wanted = self.operator.wanted
        if wanted and (fewer := wanted(needs)) != tuple(needs) and not torch_private.tracing():
            needs = fewer
            backward = Call(backward.tensors, backward.options, backward.lengths, needs)
        if not any(needs):
            return [None] * len(needs)
        if not torch.compiler.is_dynamo_compiling() and self._needs_the_definition(backward):
            return self._in_aten(backward)
        grads = self.run(backward)
        return grads if all(needs) else _needed(grads, needs)

    def _needs_the_definition(self, backward: Call) -> bool:
        """A backward call could not be differentiated by this rule, since no transform can start in the dispatcher."""
        return torch.is_grad_enabled() or torch_private.may_be_transformed() or self._is_unbatchable(backward)

    def _is_unbatchable(self, backward: Call) -> bool:
        """`is_grads_batched` cannot pass a list of tensors through the dispatcher."""
        return self.signature.has_lists and torch_private.may_be_batched(backward.tensors)

    def tangents(self, duals: Call, saved: Tensors) -> Tensors:
        """The tangent of each result of a forward call, which has given these saved results."""
        return split(self.operator.results(*self._widened(duals)))[1]

    def gradients_of_backward(self, backward: Call, changes: Tensors, needs: Sequence[bool]) -> Tensors:
        """The gradient of each tensor of a backward call, given the gradients of its results."""

        def first_order(tensors: Tensors) -> Tensors:
            return self._in_aten(backward._replace(tensors=tensors))

        return vjp(first_order, backward.tensors, needs, changes)

    def tangents_of_backward(self, duals: Call) -> Tensors:
        """The tangent of each result of a backward call."""
        if torch_private.transforms_active():
            raise NotImplementedError(f"torch.func.jvp cannot take the backward call of {self.operator.name} by itself")
        return split(self._in_aten(duals))[1]

    def _in_aten(self, backward: Call) -> Tensors:
        """A backward call as differentiable calls of PyTorch."""
        return self._by_definition(backward)

    def _by_definition(self, backward: Call) -> Tensors:
        return self._narrowed(self.operator.gradients(*self._widened(backward)), backward)

    def _widened(self, call: Call) -> tuple[Call, torch.dtype]:
        operands: Any = call.tensors if call.needs is None else self.signature.parts(call.tensors)[1]
        precision = sum_dtype(operands[self.operator.features(operands, call.lengths)].dtype)
        return Call(converted(call.tensors, precision), self.signature.parse(call.options), *call[2:]), precision

    def _narrowed(self, grads: Tensors, backward: Call) -> Tensors:
        assert backward.needs is not None
        operands: Any = self.signature.parts(backward.tensors)[1]
        return [
            None if not need else torch.zeros_like(operand) if grad is None else grad.to(operand.dtype)
            for grad, operand, need in zip(grads, operands, backward.needs, strict=True)
        ]


class _Formula(Rule):
    """Every first gradient comes from a backward call, and higher orders from the operator's gradient function."""

    def _needs_the_definition(self, backward: Call) -> bool:
        return self._is_unbatchable(backward)

    def tangents_of_backward(self, duals: Call) -> Tensors:
        return split(self._in_aten(duals))[1]

    def _in_aten(self, backward: Call) -> Tensors:
        """The saved results are computed again, so that they depend on the operands."""
        wide, precision = self._widened(backward)
        if not self.signature.saves_only_integers:
            grads, operands, _ = self.signature.parts(wide.tensors)
            results = self.operator.results(Call(operands, wide.options, wide.lengths), precision)
            wide = wide._replace(tensors=[*grads, *operands, *(results[index] for index in self.signature.saved)])
        return self._narrowed(self.operator.by_formula(wide, precision), backward)


class _Tangent(_Formula):
    """The operator's tangent function also gives the second order, since `<changes, backward(grads)>` is
    `<tangent(changes), grads>`.
    """

    def tangents(self, duals: Call, saved: Tensors) -> Tensors:
        operands, changes = split(duals.tensors)
        found = iter(self._changed(duals._replace(tensors=operands), changes, saved))
        return [None if result.auxiliary else next(found) for result in self.signature.results]

    def gradients_of_backward(self, backward: Call, changes: Tensors, needs: Sequence[bool]) -> Tensors:
        grads, operands, saved = self.signature.parts(backward.tensors)
        for_grads, for_operands, _ = self.signature.parts(needs)

        def changed(tensors: Tensors) -> Tensors:
            return self._changed(Call(tensors, backward.options, backward.lengths), changes, saved)

        by_grads = _needed(changed(operands), for_grads) if any(for_grads) else [None] * len(grads)
        reads = self.operator.reads(tuple(for_operands), backward.lengths, backward.options)
        varying = [need and read for need, read in zip(for_operands, reads, strict=True)]
        by_operands: list[Tensor | None] = [None] * len(operands)
        if any(varying):
            by_operands = list(vjp(changed, operands, varying, grads))
        for place, need in enumerate(for_operands):
            if need and not reads[place]:
                by_operands[place] = _change(operands[place], None)
        return [*by_grads, *by_operands, *[None] * len(saved)]

    def _changed(self, forward: Call, changes: Tensors, saved: Tensors) -> Tensors:
        """The change of each visible result."""
        assert self.operator.tangent is not None
        signature = self.signature
        given = []
        for slot, operand, change in zip(signature.slots(forward.lengths), forward.tensors, changes, strict=True):
            left_out = not slot.gradient or (slot.optional and change is None)
            given.append(None if left_out else _change(operand, change))
        offered = {signature.results[index].name: each for index, each in zip(signature.saved, saved, strict=True)}
        arguments = signature.arguments(forward.tensors, signature.parse(forward.options), forward.lengths)
        returned = arguments.apply(self.operator.tangent, tuple(signature.nested(given, forward.lengths)), **offered)
        return [returned] if isinstance(returned, Tensor) else list(returned)  # type: ignore[call-overload]


class _Multilinear(Rule):
    """`product(first, second) + linear(added)`. Every derivative is again a forward or a backward call."""

    def _needs_the_definition(self, backward: Call) -> bool:
        return self._is_unbatchable(backward)

    def tangents(self, duals: Call, saved: Tensors) -> Tensors:
        operands, changes = split(duals.tensors)
        return self._product_rule(duals._replace(tensors=operands), changes)

    def gradients_of_backward(self, backward: Call, changes: Tensors, needs: Sequence[bool]) -> Tensors:
        grads, operands, _ = self.signature.parts(backward.tensors)
        for_grads, for_operands, _ = self.signature.parts(needs)
        forward = Call(operands, backward.options, backward.lengths)
        by_grads = self._product_rule(forward, changes) if any(for_grads) else [None] * len(grads)
        return [*_needed(by_grads, for_grads), *self._exchanged(backward, changes, for_operands)]

    def tangents_of_backward(self, duals: Call) -> Tensors:
        assert duals.needs is not None
        primals, tangents = split(duals.tensors)
        grads, operands, _ = self.signature.parts(primals)
        grad_changes, changes, _ = self.signature.parts(tangents)
        by_operands = self._exchanged(duals._replace(tensors=primals), changes, duals.needs)
        if all(change is None for change in grad_changes):
            return by_operands
        changed = [_change(grad, change) for grad, change in zip(grads, grad_changes, strict=True)]
        return _sums([self.gradients(duals._replace(tensors=[*changed, *operands])), by_operands])

    def _roles(self, call: Call, changes: Tensors) -> tuple[Sequence[Role], list[Role]]:
        """Each operand's role, and the roles of those that change."""
        roles = self.signature.per_tensor(self.operator.roles, call.lengths)
        return roles, [role for role, change in zip(roles, changes, strict=True) if change is not None]

    def _product_rule(self, forward: Call, changes: Tensors) -> Tensors:
        """The change of the results, with a term for each factor that changes. The first term takes the added ones."""
        roles, changed = self._roles(forward, changes)
        slots = self.signature.slots(forward.lengths)
        factors = [[role] for role in ("first", "second") if role in changed]
        terms: list[Tensors] = []
        for replaced in factors or [["first", "second"]] * ("added" in changed):
            tensors = []
            for slot, role, operand, change in zip(slots, roles, forward.tensors, changes, strict=True):
                if role == "added" and (terms or change is None):
                    left_out = slot.optional and factors and operand is not None and operand.is_floating_point()
                    tensors.append(None if left_out else _change(operand, None))
                else:
                    tensors.append(_change(operand, change) if role in replaced or role == "added" else operand)
            terms.append(self.run(forward._replace(tensors=tensors)))
        return _sums(terms) if terms else [None] * len(self.signature.results)

    def _exchanged(self, backward: Call, changes: Tensors, needs: Sequence[bool]) -> Tensors:
        """Each factor's gradient, with the other factor replaced by its change."""
        roles, changed = self._roles(backward, changes)
        grads, operands, _ = self.signature.parts(backward.tensors)
        through = {"first": "second" in changed, "second": "first" in changed, "added": False, "constant": False}
        tensors = [
            _change(operand, change) if role in ("first", "second") and role in changed else operand
            for role, operand, change in zip(roles, operands, changes, strict=True)
        ]
        needs = tuple([need and through[role] for need, role in zip(needs, roles, strict=True)])
        return self.gradients(Call([*grads, *tensors], backward.options, backward.lengths, needs))


def rule_of(operator: Declaration, run: Callable[[Call], Tensors]) -> Rule:
    if operator.tangent:
        return _Tangent(operator, run)
    kind = Rule if operator.gradient is None else _Formula if callable(operator.gradient) else _Multilinear
    return kind(operator, run)


def _change(tensor: Tensor | None, change: Tensor | None) -> Tensor | None:
    """What takes the tensor's place in a derivative. An integer tensor is a constant."""
    if tensor is None or not tensor.is_floating_point():
        return tensor
    return torch.zeros_like(tensor) if change is None else change.to(tensor.dtype)


def _sums(terms: Sequence[Tensors]) -> Tensors:
    columns = [[term for term in column if term is not None] for column in zip(*terms, strict=True)]
    return [reduce(torch.add, column) if column else None for column in columns]


def _needed(tensors: Tensors, needs: Sequence[bool]) -> Tensors:
    return [tensor if need else None for tensor, need in zip(tensors, needs, strict=True)]
