"""The budgets of `ci/leg cost` can fail, and stay within the targets that the kernels were tuned to."""

import sys

import pytest
from samples import OPERATORS, ROOT

sys.path.append(str(ROOT))
from ci import cost

BUDGETS = cost.read_budgets()
KEY = "dcnv4", "detection", "float16", "contiguous", "forward"


def faults(**changes):
    return list(cost.faults({KEY: BUDGETS[KEY] | changes}, {KEY: BUDGETS[KEY]}))


@pytest.mark.parametrize("name", BUDGETS[KEY])
def test_a_count_that_grows_is_a_fault(name):
    assert faults() == []
    (fault,) = faults(**{name: BUDGETS[KEY][name] * 1.04 + 0.02})
    assert f"{name} is" in fault
    assert "over its budget" in fault


def test_a_budget_that_holds_nothing_is_a_fault():
    assert "should come down" in faults(passes=1)[0]
    assert "has no budget" in next(cost.faults({KEY: BUDGETS[KEY]}, {}))
    assert "launched no kernel" in next(cost.faults({}, {KEY: BUDGETS[KEY]}))


def test_every_row_with_a_kernel_of_ours_has_a_budget():
    rows = {(name, row.name) for name, op in OPERATORS.items() for row in op.suite.rows if name != "conv2d_gradfix"}
    assert {key[:2] for key in BUDGETS} == rows


def test_no_update_has_raised_a_budget_past_its_target():
    for (op, row, dtype, layout, _), budget in BUDGETS.items():
        # A permuted row has its filter transposed too, and the three channels of "augment" go by way of NCHW.
        copies = 1 + (row == "augment") if (op, layout) == ("upfirdn2d", "permuted") else 0
        if OPERATORS[op].parts:  # ATen arranges the operands of a part, and takes its results back.
            assert budget["copies"] <= 10, (op, row)
        else:
            assert budget["copies"] == copies, (op, row)
        if op in ("dcnv3", "dcnv4"):
            assert budget["atomics"] <= 2, (op, row)
        if op in ("upfirdn2d", "bias_act") and (row, dtype) != ("augment", "float16"):  # Models have float32.
            assert budget["passes"] <= 10 / 0.8, (op, row)  # An H100 then has the time for 80% of its bandwidth.
            assert budget["instructions"] <= 40 / 0.8, (op, row)
        if op == "correlation":
            assert budget["stores"] <= 1.25, row
            assert budget["passes"] <= 10 or row == "flownetc", row  # docs/counts.md says why that one cannot.
