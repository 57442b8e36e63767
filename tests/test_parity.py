"""The cases of `accelops verify`, on every backend."""

from functools import lru_cache

import pytest
import torch
from samples import SMALL_CASES, named

from accelops import _backend
from accelops._dispatch import OPERATORS
from accelops.cli._checks import repeat_command
from accelops.testing import _inputs
from accelops.testing._parity import Trial


@lru_cache(maxsize=4)
def trial(op, case, dtype):
    return Trial(op, case, dtype, seed=0)


@pytest.mark.parametrize(("op", "case"), SMALL_CASES, ids=lambda each: each.name)
def test_backend_agrees_with_float64(op, case, accel_backend, accel_dtype):
    result, _ = trial(op, case, accel_dtype).run(accel_backend, accel_backend.device)
    assert result.status == "pass", f"{result.message}\nrepeat: {repeat_command(result, 0)}"


@pytest.mark.parametrize(
    ("op", "case", "dtype", "digest"),
    [
        ("correlation", "pwc", torch.float64, "b0d29a9014026d0c"),
        ("correlation", "pwc-exact", torch.float16, "e0deccb51feccf8d"),
        ("dcnv3", "plain", torch.bfloat16, "efad3d9f27ec6e79"),
        ("dcnv3", "internimage-g4-d30", torch.float64, "6e744cce5482d4e9"),
    ],
)
def test_a_seed_gives_the_same_inputs_everywhere(op, case, dtype, digest):
    def draw(seed):
        return _inputs.digest(_inputs.draw(OPERATORS[op], named(OPERATORS[op], case), dtype, seed))

    assert draw(7) == digest
    assert draw(8) != digest


@pytest.mark.parametrize("name", [name for name, each in _backend.KNOWN.items() if each.automatic])
def test_the_backend_has_its_device_here(name):
    """So that a run shows which hardware it says nothing of."""
    if name in _backend.UNAVAILABLE:
        pytest.skip(f"no test ran on {name}: {_backend.UNAVAILABLE[name]}")
    assert torch.ones(2, device=_backend.find(name).device).sum().item() == 2


def test_case_names_are_unique(operator):
    assert len({case.name for case in operator.cases}) == len(operator.cases)


def test_the_aten_gradients_equal_the_references():
    """Higher orders are taken from them."""
    for op, case in SMALL_CASES:
        if op.aten_backward and case.exact:
            tensors = _inputs.draw(op, case, torch.float64, 0)
            _, *expected = op.reference_results(*tensors, options=case.options, precision=torch.float64)
            actual = op.aten_backward(tensors[0], *op.filled(tensors[1:]), case.options, torch.float64)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
