"""The cases of `verify` reach every option, every subset of the gradients and every path.

Each test plants one kind of fault in every place that it can have, and `verify` must notice each.
"""

import itertools
import math
from functools import cache

import pytest
import torch
from samples import EACH_DTYPE, OPERATORS, SMALL_CASES, faulty_kernels, is_composite, plan_of

from accelops import conv2d_gradfix
from accelops._core import backends
from accelops._core.checks import forget_plans
from accelops._core.definition import DTYPES
from accelops.extend import Operator, _chunks
from accelops.testing._parity import Trial

EACH_PASS = {"argnames": "backward", "argvalues": [False, True], "ids": ["forward", "backward"]}
OPTIONS = [(operator, name) for operator in OPERATORS.values() for name in operator.options._fields]


def name_of(value):
    return getattr(value, "name", None)


def floats(operator):
    return [operand.name for operand in operator.operands if not operand.integer]


def variables(operator):
    return [operand.name for operand in operator.operands if operand.gradient]


def reads_its_input(operator):
    """In backward, in its first case."""
    return operator.reads((True,) * len(operator.operands), (), operator.suite.cases[0].options)[0]


@cache
def trial(operator, case, dtype):
    return Trial(operator, case, dtype, seed=0)


def first_failure(operator, dtype=torch.float32, backend="cpu", wanted=lambda case: True):
    """Of the small cases. `wanted` only saves the time of those that cannot matter."""
    trials = (trial(op, case, dtype) for op, case in SMALL_CASES if op is operator and wanted(case))
    results = (each.run(backends.find(backend), torch.device("cpu"))[0] for each in trials)
    return next((result for result in results if result.status != "pass"), None)


@pytest.fixture
def plant(monkeypatch):
    def plant(operator, fault):
        monkeypatch.setattr(operator, "kernels", faulty_kernels(operator, fault))
        forget_plans()

    yield plant
    forget_plans()


def misreadings(operator, name):
    """Ways to get an option wrong: to ignore it, or for a pair to ignore either half or to swap them."""
    default = operator.options._field_defaults[name]
    if operator.signature.kinds[name].schema == "int[4]":
        return {f"side {i} ignored": lambda value, i=i: (*value[:i], 0, *value[i + 1 :]) for i in range(4)}
    if operator.signature.kinds[name].schema != "int[2]":
        return {"ignored": lambda value: default}
    return {
        "height ignored": lambda value: (default[0], value[1]),
        "width ignored": lambda value: (value[0], default[1]),
        "swapped": lambda value: value[::-1],
    }


def test_with_no_fault_planted_nothing_fails(plant, operator):
    plant(operator, lambda run, plan, inputs: run(plan, inputs))
    assert first_failure(operator) is None


@pytest.mark.parametrize(**EACH_PASS)
@pytest.mark.parametrize(("operator", "name"), OPTIONS, ids=name_of)
def test_a_kernel_that_misreads_an_option_fails(plant, monkeypatch, operator, name, backward):
    if (operator.name, name, backward) == ("filtered_lrelu", "clamp", True):
        pytest.skip("the signs tell backward all that it needs of the clamp")
    if (name, backward) == ("open_border", False):
        pytest.skip("it changes only a gradient")
    for how, misread in misreadings(operator, name).items():

        def fault(run, plan, inputs, misread=misread):
            if plan.backward != backward:
                return run(plan, inputs)
            options = plan.options._replace(**{name: misread(getattr(plan.options, name))})
            return run(plan_of(operator, inputs, options, plan.needs if backward else None), inputs)

        def matters(case, misread=misread):
            return misread(getattr(case.options, name)) != getattr(case.options, name)

        plant(operator, fault)
        assert first_failure(operator, wanted=matters), how
        monkeypatch.undo()


INTERNAL = "channels_last", "history", "shared", "derivative"  # These are no argument of a public function.


@pytest.mark.parametrize(
    ("operator", "name"), [(op, name) for op, name in OPTIONS if name not in INTERNAL], ids=name_of
)
def test_a_public_function_that_drops_an_argument_fails(monkeypatch, operator, name):
    call, index = Operator.__call__, operator.options._fields.index(name)

    def forgetful(self, *arguments):
        *tensors, options = arguments
        if not isinstance(options, operator.options):  # It has come from the public function, and not from the case.
            options = [*options[:index], operator.options._field_defaults[name], *options[index + 1 :]]
        return call(self, *tensors, options)

    monkeypatch.setattr(Operator, "__call__", forgetful)
    monkeypatch.setattr(conv2d_gradfix, "_directly", lambda *arguments: None)  # That way skips `__call__`.
    default = operator.options._field_defaults[name]
    assert first_failure(operator, wanted=lambda case: getattr(case.options, name) != default)


@pytest.mark.parametrize(**EACH_DTYPE)
def test_a_gradient_that_is_zero_for_one_subset_of_requires_grad_fails(plant, monkeypatch, operator, dtype):
    slots = [slot.name for slot in operator.operands]
    for subset in itertools.product([False, True], repeat=len(variables(operator))):
        names = list(itertools.compress(variables(operator), subset))
        for name in names:

            def fault(run, plan, inputs, names=names, name=name):
                results = run(plan, inputs)
                if plan.backward and list(itertools.compress(slots, plan.needs)) == names:
                    results[slots.index(name)].zero_()
                return results

            def reaches(case, subset=subset, names=names):
                return all(subset) or names in trial(operator, case, dtype).subsets

            plant(operator, fault)
            failure = first_failure(operator, dtype, wanted=reaches)
            assert failure, (subset, name)
            assert f"grad_{name}[" in failure.message
            monkeypatch.undo()


def test_each_geometry_meets_every_subset_in_its_dtypes_and_tiers(operator):
    if operator.name == "softsplat":
        pytest.skip("its exact tier has no metric")
    twins = [case for case in operator.suite.cases if case.name.removesuffix("-exact") == "shuffled-strides"]
    subsets = {tuple(*trial(operator, case, dtype).subsets) for case in twins for dtype in DTYPES}
    assert len(subsets) == min(2 ** len(variables(operator)) - 1, 2 * len(DTYPES))


SWALLOWED = {
    "nan": {"nan": 0.0, "posinf": math.inf, "neginf": -math.inf},
    "inf": {"nan": math.nan, "posinf": 1e4, "neginf": -math.inf},
    "-inf": {"nan": math.nan, "posinf": math.inf, "neginf": -1e4},
}


@pytest.mark.parametrize("value", SWALLOWED)
def test_a_kernel_that_swallows_a_non_finite_value_of_any_tensor_fails(plant, monkeypatch, operator, value):
    for index, name in enumerate(["grad_output", *floats(operator)]):
        if name in ("offset", "sampling_locations", "coords", "flow"):  # A tap at no position does not count.
            continue
        if name == "metric" and value != "nan":  # The exponential of a huge metric is that of an infinite one.
            continue
        if name in ("fu", "fd") and value != "nan":  # The NaN among their taps spoils every result.
            continue

        def fault(run, plan, inputs, index=index):
            at = index - (not plan.backward)
            swallowed = [t.nan_to_num(**SWALLOWED[value]) if i == at else t for i, t in enumerate(inputs)]
            return run(plan, swallowed)

        plant(operator, fault)
        failure = first_failure(operator, wanted=lambda case, name=name: case.spoiled == name)
        assert failure, name
        assert failure.status == "mismatch", failure.message
        monkeypatch.undo()


@pytest.mark.parametrize(**EACH_DTYPE)
@pytest.mark.parametrize(**EACH_PASS)
def test_a_kernel_that_makes_its_results_finite_fails(plant, operator, backward, dtype):
    def fault(run, plan, inputs):
        return [
            each.nan_to_num() if each is not None and plan.backward == backward else each for each in run(plan, inputs)
        ]

    plant(operator, fault)
    assert first_failure(operator, dtype, wanted=lambda case: case.spoiled is not None).status == "mismatch"


@pytest.mark.parametrize("operator", [op for op in OPERATORS.values() if reads_its_input(op)], ids=name_of)
def test_a_shortcut_for_a_zero_gradient_that_forgets_a_nan_fails(plant, operator):
    def fault(run, plan, inputs):
        results = run(plan, inputs)
        return plan.zeros() if plan.backward and not inputs[0].any() else results

    plant(operator, fault)
    assert first_failure(operator, wanted=lambda case: case.zero_gradient).case == "zero-gradient-spoiled"


@pytest.mark.parametrize("kept", [slice(1), slice(-1)], ids=["only the first", "all but the last"])
@pytest.mark.parametrize(
    "operator", [op for op in OPERATORS.values() if not (op.vendor or is_composite(op))], ids=name_of
)
def test_portable_kernels_that_leave_out_a_chunk_fail(monkeypatch, operator, kept):
    def product(*axes):
        boxes = list(itertools.product(*axes))
        return iter(boxes[kept] or boxes)

    monkeypatch.setattr(_chunks, "CPU_PIECE_BYTES", (_chunks.CPU_BYTES,) * 2)  # No small case is cut by its size.
    monkeypatch.setattr(_chunks, "itertools", type("Faulty", (), {"product": product}))
    assert "in small chunks: " in first_failure(operator, backend="portable", wanted=lambda case: case.exact).message
