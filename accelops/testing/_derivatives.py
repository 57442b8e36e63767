"""Holding an operator's declaration, tangents, second order and `vmap` to its definition under plain autograd."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core import backends
from .._core.definition import autograd_on
from ..extend import Backend
from ._sample import Function, Named, Sample, directions, vjp
from ._tolerance import compare, scale

_EXACT = 1e-9  # This is the tolerance of an identity that holds in float64.
_VANISHING = 1e-11
_MOST_ALONE = 4
Check = Callable[[Sample, Function], Named]


def false_declarations(sample: Sample) -> list[str]:
    """Whether the definition is as linear as `gradient` says."""
    operator = sample.operator
    if not isinstance(operator.gradient, str):
        return []
    sample = sample.map(Tensor.double)
    function = sample.definition(torch.float64)
    names = [slot.name for slot in sample.slots]
    roles = dict(zip(names, operator.signature.per_tensor(operator.roles, sample.lengths), strict=True))
    zeros = {name: torch.zeros_like(sample.operands[name]) for name in sample.variables}
    added = {name: zero for name, zero in zeros.items() if roles[name] == "added"}
    factors = {name: zero for name, zero in zeros.items() if roles[name] != "added"}
    faults = []
    for role in "first", "second", "added":
        these = {name: sample.operands[name] for name in zeros if roles[name] == role}
        others = directions(these, "linearity")
        rest = factors if role == "added" else added
        mixed = function(rest | {name: 2 * these[name] - 1.5 * others[name] for name in these})
        first, second = function(rest | these), function(rest | others)
        if these and _faults(mixed, {name: 2 * first[name] - 1.5 * second[name] for name in sample.grads}, _EXACT):
            faults.append(f"linear in {' and '.join(these)}")
    product, rest = function(added), function(factors)
    if not faults and _faults(function({}), {name: product[name] + rest[name] for name in sample.grads}, _EXACT):
        faults.append(f"a product of {' and '.join(factors)}, plus a linear map of its other tensors")
    remedy = "leave `gradient` out, or declare Operand(gradient=False) for what is a constant"
    return [
        f"it declares gradient={operator.gradient!r}, but its definition is not {each}; {remedy}" for each in faults
    ]


def wrong_derivatives(
    sample: Sample, other: Sample, backend: Backend, device: torch.device, dtype: torch.dtype, factor: float
) -> tuple[list[str], list[str]]:
    """The faults, and the checks that PyTorch cannot make of the plain definition. `other` has another seed."""
    wide = sample.map(Tensor.double)
    placed = sample.on(device)
    faults, left_out = [], []
    for label, check in _checks(sample, other):
        expected = _of_the_definition(check, wide, dtype)
        try:
            with backends.using(backend):
                actual = check(placed, placed.as_users_call)
        except RuntimeError:
            if expected is not None and _of_the_definition(check, placed, dtype) is not None:
                raise
            expected = None
        if expected is None:
            left_out.append(label)
        else:
            faults += [f"{label}: {fault}" for fault in _faults(actual, expected, factor)]
    return faults, left_out


def _of_the_definition(check: Check, sample: Sample, dtype: torch.dtype) -> Named | None:
    """None if PyTorch lacks that derivative of something that the definition calls, or lacks it on that device."""
    try:
        return check(sample, sample.definition(dtype))
    except RuntimeError as error:
        if isinstance(error, NotImplementedError) or "not implemented" in str(error):
            return None
        raise


def _checks(sample: Sample, other: Sample) -> Iterator[tuple[str, Check]]:
    """Each takes all variables together, and the first few alone, since a rule may leave out what does not change."""
    names = sample.variables
    for chosen in dict.fromkeys([tuple(names), *((name,) for name in names[:_MOST_ALONE])] if names else []):
        yield f"jvp by {' and '.join(chosen)}", partial(_tangents, chosen)
        yield f"second order by {' and '.join(chosen)}", partial(_second, chosen)
    if names:
        yield "jvp of the gradient", _forward_over_reverse
    if [each.shape for each in sample.tensors] == [each.shape for each in other.tensors]:
        present = tuple(sample.operands)
        for chosen in dict.fromkeys([present, present[:1], present[-1:]]):
            yield f"vmap over {' and '.join(chosen)}", partial(_mapped, chosen, other)


def _tangents(names: tuple[str, ...], sample: Sample, function: Function) -> Named:
    def floating(operands: Named) -> Named:
        return {name: result for name, result in function(operands).items() if name in sample.grads}

    primals = {name: sample.operands[name].contiguous() for name in names}
    tangents: Named = torch.func.jvp(floating, (primals,), (directions(primals, "tangent"),))[1]
    return tangents


def _second(names: tuple[str, ...], sample: Sample, function: Function) -> Named:
    """The gradient of the first gradients of `names`, by every variable and by the results' gradients."""
    with autograd_on():
        leaves = {name: sample.operands[name].detach().requires_grad_() for name in sample.variables}
        seeds = {name: grad.detach().requires_grad_() for name, grad in sample.grads.items()}
        first = vjp(function(leaves), {name: leaves[name] for name in names}, seeds, create_graph=True)
        variables = leaves | {f"grad_{name}": seed for name, seed in seeds.items()}
        return {f"the gradient of {name}": each for name, each in vjp(first, variables, directions(first, "2")).items()}


def _forward_over_reverse(sample: Sample, function: Function) -> Named:
    with autograd_on(), forward_ad.dual_level():
        leaves = {name: sample.operands[name].detach().contiguous().requires_grad_() for name in sample.variables}
        duals = {name: forward_ad.make_dual(leaves[name], each) for name, each in directions(leaves, "dual").items()}
        pairs = {name: forward_ad.unpack_dual(each) for name, each in vjp(function(duals), duals, sample.grads).items()}
        return {
            f"grad_{name}": torch.zeros_like(grad) if tangent is None else tangent
            for name, (grad, tangent) in pairs.items()
        }


def _mapped(names: tuple[str, ...], other: Sample, sample: Sample, function: Function) -> Named:
    """The definition takes the examples in turn. A declared gradient has a `vmap` of its own, so that is mapped too."""
    examples = [{name: each.operands[name].to(sample.operands[name]) for name in names} for each in (sample, other)]
    ours = function == sample.as_users_call
    with_gradients = sample.operator.gradient is not None and bool(sample.variables)

    def one(operands: Named) -> Named:
        if not with_gradients:
            return function(operands)
        if not ours:
            example = replace(sample, operands=sample.operands | operands)
            return example.results(lambda leaves: function(operands | leaves))

        def floating(leaves: Named) -> tuple[Named, Named]:
            results = function(operands | leaves)
            return {name: results[name] for name in sample.grads}, results

        variables = {name: (sample.operands | operands)[name] for name in sample.variables}
        _, backward, results = torch.func.vjp(floating, variables, has_aux=True)  # type: ignore[misc]
        return dict(results) | {f"grad_{name}": grad for name, grad in backward(sample.grads)[0].items()}

    if ours:
        mapped: Named = torch.func.vmap(one)(_stacked(examples))
        return mapped
    return _stacked([one(example) for example in examples])


def _stacked(examples: list[Named]) -> Named:
    return {name: torch.stack([example[name] for example in examples]) for name in examples[0]}


def _faults(actual: Named, expected: Named, factor: float) -> list[str]:
    """Where the definition has no finite value, any will do."""
    finite = {name: value.detach().double().nan_to_num(0, 0, 0) for name, value in expected.items() if value.numel()}
    sizes = {name: float(value.square().mean().sqrt()) for name, value in finite.items()}
    faults = []
    for name, value in finite.items():
        found = actual[name].detach().cpu().double()
        if found.shape != value.shape:
            faults.append(f"{name} has shape {list(found.shape)}, not {list(value.shape)}")
            continue
        # A result that cancels to nothing keeps the errors of its terms, which are about as large as the directions.
        floor = 1 if sizes[name] < _VANISHING else max(sizes.values()) / 100
        deviation = compare(name, found.where(expected[name].isfinite(), 0), value, factor * (scale(value) + floor))
        if deviation.mismatches:
            faults.append(str(deviation))
    return faults
