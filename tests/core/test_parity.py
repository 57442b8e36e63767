"""The cases of `accelops verify`, on every backend."""

from functools import lru_cache

import pytest
import torch
from samples import OPERATORS, SMALL_CASES, Extent, drawn, named, sample

from accelops._core import backends
from accelops._core.audit import audit
from accelops.cli._checks import repeat_command
from accelops.testing import check_operator
from accelops.testing._parity import Trial
from accelops.testing._sample import digest, draw


@lru_cache(maxsize=4)
def trial(op, case, dtype):
    return Trial(op, case, dtype, seed=0)


@pytest.mark.parametrize(("op", "case"), SMALL_CASES, ids=lambda each: each.name)
def test_backend_agrees_with_float64(op, case, accel_backend, accel_dtype):
    result, _ = trial(op, case, accel_dtype).run(accel_backend, accel_backend.device)
    assert result.status == "pass", f"{result.message}\nrepeat: {repeat_command(result, 0)}"


@pytest.mark.parametrize(
    ("op", "case", "dtype", "expected"),
    [
        ("correlation", "pwc", torch.float64, "b0d29a9014026d0c"),
        ("correlation", "pwc-exact", torch.float16, "e0deccb51feccf8d"),
        ("dcnv3", "plain", torch.bfloat16, "efad3d9f27ec6e79"),
        ("dcnv3", "internimage-g4-d30", torch.float64, "6e744cce5482d4e9"),
    ],
)
def test_a_seed_gives_the_same_inputs_everywhere(op, case, dtype, expected):
    def digest_for(seed):
        return digest(drawn(OPERATORS[op], named(OPERATORS[op], case), dtype, seed))

    assert digest_for(7) == expected
    assert digest_for(8) != expected


@pytest.mark.parametrize("name", [name for name, each in backends.KNOWN.items() if each.automatic])
def test_a_devices_tensors_reach_its_backend_unasked(name, monkeypatch):
    """Its skips show which hardware a run says nothing of."""
    if name in backends.UNAVAILABLE:
        pytest.skip(f"no test ran on {name}: {backends.UNAVAILABLE[name]}")
    monkeypatch.setattr(backends, "REQUESTED", None)
    for operator in OPERATORS.values():
        call, _, inputs = sample(operator, backends.find(name).device, torch.float32)
        with audit() as record:
            call(*inputs)
        assert [kernel.partition(":")[0] for kernel in record.kernels] == [name]


def test_our_operators_pass_the_check_that_users_run(backend, operator):
    """The test above has the other cases."""
    case = operator.suite.tiny.case.replace(extent=Extent(2, 2, 3, 4))
    check_operator(operator, backend, dtypes=[next(iter(backend.dtypes))], cases=[case])


def test_case_names_are_unique(operator):
    assert len({case.name for case in operator.suite.cases}) == len(operator.suite.cases)


def test_the_gradient_functions_equal_autograd_of_the_definitions():
    """Higher orders are taken from them."""
    for op, case in SMALL_CASES:
        if callable(op.gradient) and (case.exact or op.tangent) and not case.spoiled:
            each = draw(op, case, torch.float64, 0)
            expected = each.results(each.definition(torch.float64))
            operands, results = each.call().tensors, each.plan().by_definition(each.call().tensors)
            saved = [results[index] for index in op.signature.saved]
            grads = each.backward_plan().by_definition([*each.grads.values(), *operands, *saved])
            slack = 0 if case.exact else 1e-11
            for slot, grad in zip(op.operands, grads, strict=True):
                if grad is not None:
                    torch.testing.assert_close(grad, expected[f"grad_{slot.name}"], rtol=slack, atol=slack)
