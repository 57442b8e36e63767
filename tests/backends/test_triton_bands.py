"""Correlation and dynamic convolution in Triton where `verify` does not take them: a device's tiles, and the limits."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from samples import OPERATORS, assert_agrees, drawn, needs, plan_of, results

import accelops
from accelops._core import backends
from accelops.ops._correlation import cases as correlations
from accelops.ops._dynamic_conv1d import cases as convolutions

pytestmark = needs("BUILT_TRITON", "triton")

# On each device these have several tiles, of which the last is not full.
RAGGED = [
    ("correlation", correlations.case("runs", (1, 2, 7, 41), patch_size=(2, 5), dilation_patch=(7, 2))),
    ("correlation", correlations.case("channels", (1, 33, 2, 3), patch_size=(1, 3))),
    ("dynamic_conv1d", convolutions.case("steps", (33, 1, 3, 1), 5, padding_l=3, history=1)),
    ("dynamic_conv1d", convolutions.case("depth", (9, 1, 130, 2), 2, shared=True)),
]


@pytest.fixture
def launches(monkeypatch, triton_base, kernels_alone):
    """Each launch's kernel and arguments. There has to be one, or the test has been of other code."""
    seen = []
    launch = triton_base.launch

    def record(kernel, tasks, like, **arguments):
        seen.append((kernel, arguments))
        launch(kernel, tasks, like, **arguments)

    monkeypatch.setattr(triton_base, "launch", record)
    with backends.using(kernels_alone):
        yield seen
    assert seen


@pytest.fixture(params=["gpu", "ascend"])
def device_tiles(request, monkeypatch, triton_base, launches):
    """The interpreter gets that device's tiles and layouts. Two of Ascend's programs take turns at the tasks."""
    bands = import_module("accelops.ops._triton_bands")
    monkeypatch.setattr(triton_base, "on_ascend", lambda call: request.param == "ascend")
    monkeypatch.setattr(bands, "_triton", SimpleNamespace(**vars(triton_base) | {"INTERPRETED": False}))
    monkeypatch.setattr(bands, "_ASCEND_PROGRAMS", 2)


def call_of(name, case):
    return lambda *operands: OPERATORS[name](*operands, case.options)


@pytest.mark.parametrize(("name", "case"), RAGGED, ids=[case.name for _, case in RAGGED])
def test_a_devices_tiles_agree_with_the_definition(name, case, device_tiles, launches):
    grad, *operands = drawn(OPERATORS[name], case.replace(exact=True), torch.float32, seed=0)
    actual = results(call_of(name, case), grad, operands)
    with accelops.use_backend("reference"):
        torch.testing.assert_close(actual, results(call_of(name, case), grad, operands), rtol=0, atol=0)
    assert max(arguments["task_count"] for _, arguments in launches) > 2


@pytest.mark.parametrize("spoiled", ["grad", "first", "second"])
@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("correlation", correlations.case("small", (1, 2, 2, 3), patch_size=(2, 3))),
        ("dynamic_conv1d", convolutions.case("small", (5, 1, 6, 2), 3, padding_l=1)),
    ],
    ids=["correlation", "dynamic_conv1d"],
)
def test_a_nan_reaches_no_result_that_does_not_read_it(name, case, spoiled, device_tiles):
    """The NaNs end a row, a plane, a head or a step, so what follows them in memory belongs to other results."""
    tensors = drawn(OPERATORS[name], case, torch.float32, seed=0)
    tensor = tensors[["grad", "first", "second"].index(spoiled)]
    tensor.view(-1)[2::9] = torch.nan
    actual = results(call_of(name, case), tensors[0], tensors[1:])
    with accelops.use_backend("reference"):
        expected = results(call_of(name, case), tensors[0], tensors[1:])
    assert any(result.isnan().any() for result in actual)
    for result, value in zip(actual, expected, strict=True):
        torch.testing.assert_close(result[value.isfinite()], value[value.isfinite()])


def test_decoding_changes_nothing_that_a_kernel_is_compiled_for(device_tiles, launches):
    for steps, history, batch in (1, 0, 2), (1, 1, 1), (3, 16, 3):
        input, weight = torch.ones(history + steps, batch, 4), torch.ones(steps, batch, 2, 2)
        OPERATORS["dynamic_conv1d"](input, weight, (1, history, False))
    kernel, first = launches[-1]
    changed = {
        name
        for _, arguments in launches
        for name, value in arguments.items()
        if not isinstance(value, torch.Tensor) and value != first[name]
    }
    assert "shift" in changed
    assert changed <= set(kernel.kwargs["do_not_specialize"])


@pytest.mark.parametrize("needed", [0, 1])
@pytest.mark.parametrize("name", ["correlation", "dynamic_conv1d"])
def test_a_gradient_is_one_launch_also_in_deterministic_mode(name, needed, launches, deterministic):
    case, call = OPERATORS[name].suite.tiny
    grad, *operands = drawn(OPERATORS[name], case, torch.float32, seed=0)
    operands[needed].requires_grad_()
    output = call(*operands)
    before = len(launches)
    output.backward(grad)
    assert len(launches) == before + 1


@pytest.mark.parametrize(("stride", "step"), [((3, 2), (3, 4)), (2**24, 2**24)], ids=["a remainder", "past the map"])
def test_any_stride_that_divides_the_step_is_taken(kernels_alone, launches, stride, step):
    case = correlations.case("strided", (1, 2, 7, 8), stride=stride, dilation_patch=step)
    assert_agrees(kernels_alone, OPERATORS["correlation"], case, torch.float16)


def test_no_pixel_of_the_widest_map_reads_the_next_row(launches):
    ones = torch.ones(1, 1, 2, import_module("accelops.ops._correlation.triton").MAX_WIDTH - 1)
    volume = OPERATORS["correlation"](ones, ones, OPERATORS["correlation"].parse(patch_size=(1, 2)))
    assert (volume[0, 0] == 0).nonzero().tolist() == [[1, row, ones.shape[3] - 1] for row in range(2)]


def is_served(name, shapes, dtype=torch.float32, **options):
    operator = OPERATORS[name]
    operator.load("triton")
    operands = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    return operator.kernel_for(plan_of(operator, operands, operator.parse(**options)), "triton") is not None


def correlates(shape, **options):
    return is_served("correlation", [shape, shape], **options)


@pytest.mark.parametrize("window", [{"kernel_size": (1, 2)}, {"padding": (1, 0)}, {"stride": 2, "dilation_patch": 3}])
def test_correlation_declines_a_window(window):
    assert correlates((1, 2, 6, 6), stride=2, dilation_patch=2)
    assert not correlates((1, 2, 6, 6), **window)


@pytest.mark.parametrize("ascend", [False, True])
def test_correlation_declines_a_call_past_a_limit(ascend, monkeypatch, triton_base):
    monkeypatch.setattr(triton_base, "on_ascend", lambda call: ascend)
    widest = import_module("accelops.ops._correlation.triton").MAX_WIDTH
    assert [correlates((1, 1, 1, width)) for width in (widest, widest + 1)] == [True, False]
    assert [correlates((1, 1, 1, 1), patch_size=(1, width)) for width in (widest, widest + 1)] == [True, False]
    most = triton_base.MAX_ELEMENTS // (2 if ascend else 1) // 10**7
    assert [correlates((batch, 10, 1000, 1000)) for batch in (most, most + 1)] == [True, False]
    assert correlates((1, 1, 1, 1), dtype=torch.float64) != ascend


def test_shared_weights_are_declined_where_their_workspace_would_be_too_large(triton_base):
    def convolves(steps, taps):
        return is_served("dynamic_conv1d", [(steps, 1, 1000), (1, 1, 100, taps)], shared=True)

    assert [convolves(5, taps) for taps in (20, 21)] == [True, False]
    most = triton_base.MAX_ELEMENTS // 2000
    assert [convolves(steps, 20) for steps in (most, most + 1)] == [True, False]
    assert is_served("dynamic_conv1d", [(5, 1, 1000), (5, 1, 100, 21)])
