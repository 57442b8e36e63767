"""`check_operator` can fail: each of these operators is wrong in one small way."""

import math
import re
from typing import Annotated

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import accelops
from accelops._core import backends
from accelops.extend import Case, Operand, chunks, operator
from accelops.testing import check_operator
from accelops.testing._parity import Trial

CASES = [Case("ragged", x=(5, 7), bias=(7,))]


def gate(**declared):
    @operator("tests::gate", **declared)
    def op(x: Tensor, bias: Tensor) -> Tensor:
        return torch.tanh(x + bias)

    return op


def fails(op, message, cases=CASES, dtypes=(torch.float32,)):
    with pytest.raises(AssertionError, match=message):
        check_operator(op, backend="portable", cases=cases, dtypes=dtypes)


@pytest.mark.parametrize(
    ("declared", "body", "message"),
    [
        ("bilinear", lambda x, bias: F.leaky_relu(x + bias), "not linear in x"),
        ("bilinear", lambda x, bias: x + bias, "not linear in x"),
        ("bilinear", lambda x, bias: x * bias.abs(), "not linear in bias"),
        ("linear", lambda x, bias: x * bias, "not linear in x and bias"),
        ("linear", lambda x, bias: x + bias + 1e-6, "not linear in x and bias"),
    ],
)
def test_a_false_declaration_is_named(declared, body, message):
    @operator("tests::declared", gradient=declared)
    def op(x: Tensor, bias: Tensor) -> Tensor:
        return body(x, bias)

    fails(op, f"declares gradient='{declared}', but its definition is {message}")


def test_a_bias_that_is_not_only_added_is_named():
    @operator("tests::trilinear", gradient="bilinear")
    def op(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return x * weight * (1 + bias)

    fails(op, "not a product of x and weight, plus", cases=[Case("row", x=(5,), weight=(5,), bias=(5,))])


def test_an_ordinary_kernel_that_rounds_at_every_step_passes_by_default_but_is_not_pointwise():
    check_operator(_with_kernel(gate()), backend="portable", cases=CASES)
    fails(_with_kernel(gate(tolerance="pointwise")), "times its tolerance", dtypes=[torch.bfloat16])


def _with_kernel(op, kernel=lambda x, bias: torch.tanh(x + bias)):
    op.kernel("portable")(kernel)
    return op


def test_a_tolerance_may_be_a_number_for_each_dtype():
    def nearly(x, bias):
        return torch.tanh(x + bias) * (1 + 1e-5)

    op = _with_kernel(gate(tolerance={torch.float32: 1e-6}), nearly)
    fails(op, "times its tolerance")
    check_operator(_with_kernel(gate(tolerance=1e-4), nearly), "portable", cases=CASES, dtypes=[torch.float32])


def _ignoring_strides(x, bias):
    return torch.tanh(x.as_strided(x.shape, (x.shape[1], 1)) + bias)


def _changing_its_input(x, bias):
    return torch.tanh(x.data.add_(bias))


def _overrunning(x, bias, out):
    out.copy_(torch.tanh(x + bias))
    out.as_strided([out.numel() + 1], [1])[-1] = 0


def _leaving_an_element(x, bias, out):
    out.view(-1)[1:] = torch.tanh(x + bias).flatten()[1:]


def _forgetting_a_chunk(x, bias, out):
    out.zero_()
    rows = next(chunks(x, [len(x)], [1], cost=1))[0]
    out[: rows.stop] = torch.tanh(x + bias)[: rows.stop]


FORWARD_FAULTS = {
    "a thousandth off": (lambda x, bias: torch.tanh(x + bias) * 1.001, r"output\[.*times its tolerance"),
    "strides": (_ignoring_strides, "case ragged-permuted"),
    "a swallowed NaN": (lambda x, bias: torch.tanh(x.nan_to_num() + bias), "spoiled-x"),
    "a changed input": (_changing_its_input, "changed its input"),
    "an overrun": (_overrunning, "wrote outside its output"),
    "an unwritten element": (_leaving_an_element, r"output\[0, 0\] is nan"),
    "a forgotten chunk": (_forgetting_a_chunk, "in small chunks"),
    "an exception": (lambda x, bias: 1 / 0, "ZeroDivisionError"),
}


@pytest.mark.parametrize("name", FORWARD_FAULTS)
def test_a_wrong_kernel_is_caught(name):
    kernel, message = FORWARD_FAULTS[name]
    fails(_with_kernel(gate(), kernel), message)


def test_a_sum_may_not_swallow_a_nan_that_its_case_holds():
    @operator("tests::scaled", tolerance="sum_of_products")
    def op(x: Tensor, gain: Tensor) -> Tensor:
        return x * gain

    op.kernel("portable")(lambda x, gain: x.nan_to_num() * gain)
    case = Case("row", x=torch.tensor([1.0, math.nan, 3.0]), gain=(3,))
    result, _ = Trial(op, case, torch.float32, seed=0).run(backends.find("portable"), torch.device("cpu"))
    assert result.status == "mismatch"
    assert re.match(r"output\[1\] is -?0.0, expected nan", result.message)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_kernel_that_is_wrong_in_one_dtype_is_caught(dtype):
    op = _with_kernel(gate(), lambda x, bias: torch.tanh(x + bias) * (1.1 if x.dtype == dtype else 1))
    fails(op, f"in {str(dtype).removeprefix('torch.')}", dtypes=None)


def _gradients(grad, x, bias):
    slope = grad * (1 - torch.tanh(x + bias) ** 2)
    return slope, slope.sum(0)


def test_a_backward_kernel_that_is_wrong_for_one_subset_is_caught():
    op = gate()

    @op.kernel("portable", backward=True)
    def _(grad, x, bias, needs):
        for_x, for_bias = _gradients(grad, x, bias)
        return for_x, for_bias if needs[0] else None

    fails(op, r"with only grad_bias: grad_bias\[")


def test_a_gradient_function_that_is_right_only_to_the_first_order_is_caught():
    check_operator(gate(gradient=_gradients), backend="portable", cases=CASES)
    fails(gate(gradient=lambda grad, x, bias: _gradients(grad, x.detach(), bias)), "second order by x")
    fails(gate(gradient=lambda grad, x, bias: _gradients(grad * 1.01, x, bias)), r"grad_x\[")


def test_a_false_fold_axis_is_caught():
    @operator("tests::centred")
    def op(x: Annotated[Tensor, Operand(fold=0)]) -> Tensor:
        return x - x.mean(0)

    fails(op, "vmap over x", cases=[Case("matrix", x=(3, 4))])


def test_a_false_shape_is_caught():
    fails(gate(shape=lambda x, bias: bias), "must be the definition's|Mismatch in shape")


def test_what_cannot_be_compiled_is_named_by_opcheck():
    @operator("tests::reading")
    def op(x: Tensor) -> Tensor:
        return x * 2 if x.sum().item() > -1e9 else x

    fails(op, "opcheck's test_faketensor|vmap", cases=[Case("row", x=(3,))])


def test_a_case_outside_the_domain_checks_nothing_and_says_so():
    @operator("tests::root")
    def op(x: Tensor) -> Tensor:
        return (-1 - x * x).sqrt()

    fails(op, "NaN throughout; draw the case's tensors within its domain", cases=[Case("row", x=(3,))])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, "has no small case"),
        ({"cases": [Case("a", x=(2,))]}, TypeError, "case 'a' of tests::gate lacks the argument 'bias'"),
        ({"cases": [Case("a", x=(2,), bias=(2,), gain=1)]}, TypeError, "unknown argument 'gain'"),
        ({"cases": CASES, "dtypes": [torch.int8]}, ValueError, "dtypes is"),
        ({"cases": CASES, "backend": "tpu"}, ValueError, "'tpu' is unknown"),
    ],
)
def test_a_check_that_cannot_run_is_no_pass(arguments, error, message):
    with pytest.raises(error, match=message):
        check_operator(gate(), **arguments)


def test_our_functions_stand_for_their_operators():
    case = Case("small", input1=(1, 2, 3, 4), input2=(1, 2, 3, 4), patch_size=2)
    check_operator(accelops.correlation, "cpu", cases=[case], dtypes=[torch.float32])
    with pytest.raises(TypeError, match=r"pass what @accelops.extend.operator returns"):
        check_operator(torch.tanh)


def test_the_expected_values_of_a_composed_operator_do_not_come_from_the_backend_under_test():
    inner = _with_kernel(gate(), lambda x, bias: torch.tanh(x + bias) * 1.01)

    @operator("tests::outer")
    def outer(x: Tensor, bias: Tensor) -> Tensor:
        return 2 * inner(x, bias)

    fails(outer, r"output\[.*times its tolerance")


def test_a_kernel_may_have_a_limit_where_the_definition_divides_infinities():
    @operator("tests::softplus")
    def op(x: Tensor) -> Tensor:
        return (1 + x.exp()).log()

    op.kernel("portable", backward=True)(lambda grad, x: grad * x.sigmoid())
    check_operator(op, backend="portable", cases=[Case("row", x=(20,))])


def test_a_derivative_that_pytorch_lacks_is_named_and_no_fault():
    @operator("tests::distances")
    def op(x: Tensor, y: Tensor) -> Tensor:
        return torch.cdist(x, y, p=3)

    case = Case("points", x=(3, 2), y=(4, 2)).replace(derivatives=True)
    result, _ = Trial(op, case, torch.float64, 0).run(backends.find("cpu"), torch.device("cpu"))
    assert result.status == "pass"
    assert "PyTorch cannot do these for the definition on cpu: jvp by x and y" in result.message


def test_an_empty_or_scalar_first_case_does_not_blunt_the_variations():
    cases = [Case("empty", x=(0, 7), bias=(7,)), Case("scalar", x=(), bias=()), *CASES]
    fails(_with_kernel(gate(), FORWARD_FAULTS["a swallowed NaN"][0]), "ragged-spoiled-x", cases=cases)
