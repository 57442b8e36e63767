"""Gradients of every order, by every route that PyTorch has."""

import itertools
import weakref

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from samples import drawn, filters_apart, leaves, reference, results, sample, with_filters
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import accelops
from accelops._core import autograd, entry
from accelops._core.audit import audit
from accelops._core.entry import outputs_of
from accelops._core.execution import execute
from accelops.extend import Extent

pytestmark = pytest.mark.usefixtures("deterministic")
SMALL = 1, 2, 2, 3


def oddest(operator):
    """The case named "rectangular", or else the one in which most options differ from the first case's."""

    def oddness(case):
        pairs = zip(case.options, operator.suite.cases[0].options, strict=True)
        return case.name == "rectangular", sum(own != first for own, first in pairs)

    return max((case for case in operator.suite.cases if not (case.large or case.exact)), key=oddness)


def energy(function):
    return lambda *inputs: function(*inputs).sin().sum()


@pytest.mark.parametrize("name", ["tiny", "odd"])
def test_gradcheck_and_gradgradcheck(device, operator, name):
    case = operator.suite.tiny.case if name == "tiny" else oddest(operator)
    case = case.replace(extent=Extent(1, 2, 4, 5))
    inputs, filters = filters_apart(operator, [each.to(device) for each in drawn(operator, case, torch.float64, 0)[1:]])
    inputs = leaves(inputs)

    def through_torch_ops(*operands):
        return outputs_of(getattr(torch.ops.accelops, operator.name)(*operator.filled(operands), *case.options))[0]

    call = with_filters(operator, through_torch_ops, filters)
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, check_fwd_over_rev=True, check_batched_grad=True, fast_mode=True)


def test_orders_one_to_four_equal_the_references(device, operator):
    call, _, inputs = sample(operator, device)

    def orders(function):
        variables = leaves(inputs)
        value = energy(function)(*variables)
        for _ in range(4):
            grads = torch.autograd.grad(value, variables, create_graph=True)
            value = sum(each.sin().mean() for each in grads)
            yield grads

    assert_close(list(orders(call)), list(orders(reference(operator))))


def _by_requires_grad(call, inputs, needs, grad_output):
    variables = [tensor.detach().requires_grad_(need) for tensor, need in zip(inputs, needs, strict=True)]
    call(*variables).backward(grad_output)
    return [tensor.grad for tensor in variables]


def _by_autograd_grad(call, inputs, needs, grad_output):
    variables = leaves(inputs)
    grads = iter(torch.autograd.grad(call(*variables), list(itertools.compress(variables, needs)), grad_output))
    return [next(grads) if need else None for need in needs]


def _by_backward_inputs(call, inputs, needs, grad_output):
    """Here the operands are no leaves."""
    variables = leaves(inputs)
    call(*(each * 1 for each in variables)).backward(grad_output, inputs=list(itertools.compress(variables, needs)))
    return [tensor.grad for tensor in variables]


@pytest.mark.parametrize("ask", [_by_requires_grad, _by_autograd_grad, _by_backward_inputs])
def test_only_the_gradients_asked_for_are_computed(device, operator, monkeypatch, ask):
    call, grad_output, inputs = sample(operator, device)
    _, *expected = results(call, grad_output, inputs)
    computed = []

    def noting(plan, tensors):
        outputs = execute(plan, tensors)
        if plan.backward:
            computed.append([each is not None for each in filters_apart(operator, outputs)[0][: len(inputs)]])
        return outputs

    monkeypatch.setattr(autograd, "execute", noting)
    monkeypatch.setattr(entry, "execute", noting)
    for needs in filter(any, itertools.product([False, True], repeat=len(inputs))):
        computed.clear()
        with audit():  # Under this, `conv2d_gradfix` does not leave a backward pass to ATen's node.
            grads = ask(call, inputs, needs, grad_output)
        assert computed == [list(needs)]
        assert_close(grads, [grad if need else None for grad, need in zip(expected, needs, strict=True)])


def test_a_bilinear_operator_keeps_only_the_input_that_its_backward_reads():
    variable = torch.ones(1, 2, 3, 4, requires_grad=True) * 2
    output, alive = accelops.correlation(variable, torch.ones(1, 2, 3, 4)), weakref.ref(variable.untyped_storage())
    del variable
    assert alive() is None
    output.sum().backward()


def test_one_tensor_passed_twice(device):
    def twice(function):
        return lambda x: function(x, x)

    operator = accelops.ops._correlation.op
    call, grad_output, inputs = sample(operator, device)
    assert_close(
        results(twice(call), grad_output, inputs[:1]), results(twice(reference(operator)), grad_output, inputs[:1])
    )
    assert torch.autograd.gradgradcheck(twice(call), leaves(inputs[:1]), fast_mode=True)
    square = torch.rand(1, 3, 3, 9, dtype=torch.float64, device=device, requires_grad=True)
    offset = torch.randn(1, 3, 3, 18, dtype=torch.float64, device=device)
    assert torch.autograd.gradgradcheck(lambda x: accelops.dcnv3(x, offset, x), [square], fast_mode=True)


def _ones(inputs):
    return tuple(tensor.cos() for tensor in inputs)


def _every(inputs):
    return tuple(range(len(inputs)))


def _dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(*map(forward_ad.make_dual, x, _ones(x))))


def _stacked(x):
    return [torch.stack([tensor, tensor.flip(-1), tensor / 2], -1) for tensor in x]


TRANSFORMS = {
    "grad": lambda f, x: grad(energy(f), _every(x))(*x),
    "grad of grad": lambda f, x: grad(lambda *y: grad(energy(f), 1)(*y).square().sum(), _every(x))(*x),
    "jvp": lambda f, x: jvp(f, tuple(x), _ones(x)),
    "jvp of one input": lambda f, x: jvp(lambda y: f(x[0], y, *x[2:]), (x[1],), _ones(x[1:2])),
    "jvp of jvp": lambda f, x: jvp(lambda *y: jvp(f, y, _ones(y))[1], tuple(x), _ones(x)),
    "jvp of jvp, each of one input": lambda f, x: jvp(
        lambda a: jvp(lambda b: f(a, b, *x[2:]), (x[1],), _ones(x[1:2]))[1], (x[0],), _ones(x[:1])
    ),
    "grad of jvp": lambda f, x: grad(lambda *y: jvp(energy(f), y, _ones(y))[1], _every(x))(*x),
    "jvp of grad": lambda f, x: jvp(grad(energy(f), _every(x)), tuple(x), _ones(x)),
    "forward_ad": _dual,
    "jacrev": lambda f, x: jacrev(f, _every(x))(*x),
    "jacfwd": lambda f, x: jacfwd(f, _every(x))(*x),
    "hessian": lambda f, x: hessian(energy(f), _every(x))(*x),
    "jacrev of jacrev": lambda f, x: jacrev(jacrev(energy(f), 1), 0)(*x),
    "vectorized hessian": lambda f, x: torch.autograd.functional.hessian(energy(f), tuple(x), vectorize=True),
    "vmap": lambda f, x: vmap(f, -1, 1)(*_stacked(x)),
    "vmap of one input": lambda f, x: vmap(lambda y: f(x[0], y, *x[2:]), -1)(_stacked(x)[1]),
    "vmap of the last input": lambda f, x: vmap(lambda y: f(*x[:-1], y), -1)(_stacked(x)[-1]),
    "jvp of the last input": lambda f, x: jvp(lambda y: f(*x[:-1], y), (x[-1],), _ones(x[-1:])),
    "vmap of vmap": lambda f, x: vmap(vmap(f, -1), -1)(*_stacked(_stacked(x))),
    "vmap of grad": lambda f, x: vmap(grad(energy(f), 1), -1)(*_stacked(x)),
    "grad of vmap": lambda f, x: grad(energy(vmap(f, -1)), _every(x))(*_stacked(x)),
    "functionalize": lambda f, x: torch.func.functionalize(lambda *y: f(*y).mul_(2))(*x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_equal_the_references(device, operator, name):
    call, _, inputs = sample(operator, device, extent=SMALL)
    functions = call, reference(operator)
    if len(inputs) == 1:  # Some transforms tell two inputs apart.
        functions = [lambda x, y, function=function: function(x * y) for function in functions]
        inputs.append(inputs[0].cos())
    assert_close(*(TRANSFORMS[name](function, inputs) for function in functions))


def test_vmap_over_nothing(operator):
    call, _, inputs = sample(operator)
    assert vmap(call)(*(tensor[None][:0] for tensor in inputs)).shape == (0, *call(*inputs).shape)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, operator, reentrant):
    call, grad_output, inputs = sample(operator, device)
    variables = leaves(inputs)
    checkpoint(call, *variables, use_reentrant=reentrant).backward(grad_output)
    assert_close([tensor.grad for tensor in variables], results(call, grad_output, inputs)[1:])


@pytest.mark.parametrize("keep", ["checkpoint", "save_on_cpu"])
def test_a_gradient_penalty_under_saved_tensor_hooks(device, operator, keep):
    call, _, inputs = sample(operator, device)

    def penalised(function):
        variables = leaves(inputs)
        grads = torch.autograd.grad(energy(function)(*variables), variables, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in grads), variables)

    expected = penalised(reference(operator))
    if keep == "checkpoint":
        assert_close(penalised(lambda *x: checkpoint(call, *x, use_reentrant=False)), expected)
    else:
        with torch.autograd.graph.save_on_cpu():
            assert_close(penalised(call), expected)


def test_editing_an_input_after_the_call_is_noticed_or_harmless(operator):
    call, grad_output, inputs = sample(operator)
    expected = results(call, grad_output, inputs)[1:]
    variables = [each * 1 for each in leaves(inputs)]
    output = call(*variables)
    edited = variables[0].detach().add_(1)
    if operator.reads((True,) * len(operator.operands), (), operator.suite.tiny.case.options)[0]:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.backward(grad_output)
    else:
        assert torch.equal(edited, inputs[0] + 1)
        assert_close(torch.autograd.grad(output, variables, grad_output), expected)
