"""What is particular to the portable kernels: chunks, few calls, and no waiting for the host."""

import pytest
import torch
from samples import OPERATORS, SMALL_CASES, as_users_call, assert_agrees, drawn, plan_of, results, sample

import accelops
from accelops._benchmark.measure import aten_calls, peak_bytes
from accelops._core.audit import audit as audited
from accelops.extend import _chunks
from accelops.ops._correlation.cases import case as correlation_case

pytestmark = pytest.mark.accel("portable")


@pytest.fixture(
    params=[name for name, op in OPERATORS.items() if any("portable" in each.backends for each in op.kernels)]
)
def operator(request):
    return OPERATORS[request.param]


@pytest.mark.parametrize("bound", [30_000, 300_000])
def test_any_chunking_gives_the_exact_result(backend, operator, monkeypatch, bound):
    monkeypatch.setattr(_chunks, "CPU_BYTES", bound)
    for case in (case for op, case in SMALL_CASES if op is operator and case.exact and "many" not in case.name):
        assert_agrees(backend, operator, case, torch.bfloat16)


def test_more_displacements_than_one_product_takes(backend):
    case = correlation_case("far", (1, 2, 3, 150), patch_size=(2, 141), kernel_size=(1, 2))
    assert_agrees(backend, OPERATORS["correlation"], case.replace(exact=True), torch.float16)


def test_temporaries_stay_under_the_bound(backend, operator):
    for row in filter(lambda row: row.on_cpu, operator.suite.rows):
        grad_output, *inputs = drawn(operator, row.replace(exact=True), torch.float32, 0)
        peak = peak_bytes(lambda: results(as_users_call(operator, row), grad_output, inputs), backend.device)  # noqa: B023
        bordered = 2 * 1.5 * inputs[0].nbytes * callable(operator.gradient)  # the map and its gradient
        assert peak - sum(t.nbytes for t in (grad_output, *inputs)) <= _chunks.CPU_BYTES + bordered, row.name


@pytest.mark.parametrize(("steps", "taps"), [(8, 16384), (300, 601)])
def test_many_taps_take_no_memory_in_their_square(backend, steps, taps):
    def call(input, weight):
        return accelops.dynamic_conv1d(input, weight, taps // 2)

    grad_output, *inputs = (torch.randint(-3, 4, (steps, 1, *last)).float() for last in ([4], [4], [1, taps]))
    assert peak_bytes(lambda: results(call, grad_output, inputs), backend.device) <= _chunks.CPU_BYTES
    actual = results(call, grad_output, inputs)
    with accelops.use_backend("cpu"):
        assert all(map(torch.equal, actual, results(call, grad_output, inputs)))


def test_the_number_of_calls_does_not_grow_with_the_size_of_one_chunk(backend, operator, monkeypatch):
    monkeypatch.setattr(_chunks, "CPU_BYTES", _chunks.ACCELERATOR_BYTES)
    small, large = (sample(operator, extent=extent) for extent in ((2, 4, 65, 18), (5, 16, 135, 42)))
    few, as_few = (aten_calls(lambda each=each: results(*each)) for each in (small, large))
    assert 10 < few < (240 if "L*P" in operator.operands[1].axes else 200)  # A pyramid's corners each need a test.
    assert abs(as_few - few) <= 8  # padding comes and goes with the sizes


def test_no_value_is_read_on_the_host(backend, operator):
    """Meta tensors have none."""
    _, grad_output, inputs = sample(operator, "meta", torch.float16)
    for backward in False, True:
        tensors, needs = [grad_output] * backward + operator.filled(inputs), [True] * len(operator.operands)
        plan = plan_of(operator, tensors, operator.suite.tiny.case.options, needs if backward else None)
        outputs, _ = backend.run(plan, tensors)
        assert [each.shape for each in outputs[: len(inputs)]] == [
            each.shape for each in (inputs if backward else [grad_output])
        ]


def test_a_lowered_matmul_is_declared(backend):
    torch.set_float32_matmul_precision("medium")
    try:
        with audited() as audit:
            accelops.correlation(*torch.ones(2, 1, 2, 3, 3))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert audit.kernels == ["portable:vendor_correlation"]
