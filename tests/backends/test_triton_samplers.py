"""The Triton sampler where `verify` does not take it: a device's tiles, its limits, and wrong sizes on the device."""

from importlib import import_module

import pytest
import torch
from samples import OPERATORS, named, needs, plan_of, results

import accelops
from accelops._core import backends
from accelops.testing._parity import Trial

pytestmark = needs("BUILT_TRITON", "triton")


@pytest.fixture
def sampler():
    return import_module("accelops.ops._triton_sampler")


@pytest.fixture
def launches(monkeypatch, triton_base, kernels_alone):
    """The arguments of each launch of the sampler. There has to be one, or the test has been of other code."""
    seen = []
    launch = triton_base.launch

    def record(kernel, tasks, like, **arguments):
        if kernel.__name__ == "sampler":
            seen.append(arguments | {"tasks": tasks})
        launch(kernel, tasks, like, **arguments)

    monkeypatch.setattr(triton_base, "launch", record)
    with backends.using(kernels_alone):
        yield seen
    assert seen


@pytest.fixture(params=["gpu", "ascend"])
def device_tiles(request, monkeypatch, triton_base, sampler):
    """The interpreter gets that device's tiles and layout, in launches of at most two programs."""
    tile = sampler._tile

    def as_compiled(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(triton_base, "INTERPRETED", False)
            return tile(*arguments)

    monkeypatch.setattr(sampler, "_tile", as_compiled)
    monkeypatch.setattr(triton_base, "on_ascend", lambda call: request.param == "ascend")
    monkeypatch.setattr(triton_base, "_GPU_PROGRAMS", 2)
    monkeypatch.setattr(triton_base, "_ASCEND_PROGRAMS", 2)


def small_case(name):
    """Each has few taps, and several tiles of which the last is not full."""
    if name == "ms_deform_attn":
        cases = import_module("accelops.ops._ms_deform_attn.cases")
        return cases.case("small", (2, 35, 2, 32), [(3, 4), (1, 2)], 1, on_device=True)
    case = import_module("accelops.ops._dcnv3.cases").case("small", (2, 64, 5, 6), groups=2, kernel_size=(1, 2))
    return case if name == "dcnv3" else import_module("accelops.ops._dcnv4.cases").packed(case)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) for name in ("dcnv3", "dcnv4")] + ["ms_deform_attn"]
)
def test_a_devices_tiles_agree_with_the_definition(name, device_tiles, launches, kernels_alone):
    result, _ = Trial(OPERATORS[name], small_case(name), torch.bfloat16, seed=0).run(
        kernels_alone, kernels_alone.device
    )
    assert result.status == "pass", result.message
    assert all(launch["tile_taps"] == 1 for launch in launches)
    assert max(launch["tasks"] for launch in launches) > 2
    assert not any(launch["enable_fp_fusion"] for launch in launches)


@pytest.mark.slow
def test_a_tap_outside_the_map_neither_reads_nor_spoils_the_row_that_stands_in_for_it(device_tiles, launches):
    input = torch.ones(1, 2, 2, 8)
    input[0, 0, 0] = torch.nan
    offset = torch.tensor([torch.nan, 0, 9, 0, 0, -torch.inf, 0.5, 0.5]).view(1, 2, 2, 2)
    mask = torch.tensor([torch.inf, torch.nan, 1, 1]).view(1, 2, 2, 1)
    grad = torch.tensor([torch.nan, torch.inf, torch.nan, 1]).view(1, 2, 2, 1).expand(1, 2, 2, 8)
    actual = results(lambda *tensors: accelops.dcnv3(*tensors, kernel_size=1, padding=0), grad, [input, offset, mask])
    assert not any(tensor.flatten(0, 2)[:3].any() for tensor in actual)
    assert [tensor[0, 1, 1].unique().tolist() for tensor in actual] == [[0.25], [0.25], [-4], [2]]


@pytest.mark.parametrize("needed", [0, 1, 2])
def test_only_what_a_needed_gradient_takes_reaches_the_kernel(needed, launches):
    tensors = [torch.ones(1, 2, 2, size, requires_grad=place == needed) for place, size in enumerate((8, 2, 1))]
    accelops.dcnv3(*tensors, kernel_size=1, padding=0).sum().backward()
    given = {name for name in ("map", "for_map", "for_pairs", "for_weights") if launches[-1][name] is not None}
    assert given == [{"for_map"}, {"map", "for_pairs"}, {"map", "for_weights"}][needed]


@pytest.mark.parametrize(
    "last_levels",
    [[(3, 4), (2, 3)], [(3, 4), (1, 1)], [(-4, -3), (2, 2)], [(0, 9), (4, 4)], [(2**62 + 3, 4), (2, 2)]],
    ids=str,
)
def test_wrong_shapes_on_the_device_make_every_result_nan(last_levels, launches):
    shapes = torch.tensor([(1, 1), (1, 1), (1, 1), *last_levels])
    operands = torch.randn(2, 19, 3, 8), torch.rand(2, 4, 3, 5, 2), torch.randn(2, 4, 3, 5)

    def attend(*tensors):
        return torch.ops.accelops.ms_deform_attn(*tensors, shapes, [1] * 5, [])

    actual = results(attend, torch.randn(2, 4, 24).half(), [operand.half() for operand in operands])
    assert all(tensor.isnan().all() for tensor in actual)
    assert not launches[-1]["table"].any(), "Ascend reads a level's first row even if no tap counts"


def is_served(input, needed=None):
    """Whether DCNv3's Triton kernel takes the forward call, or the backward call for these gradients."""
    operator = OPERATORS["dcnv3"]
    operator.load("triton")
    operands = [input, input.new_empty(*input.shape[:3], 2), input.new_empty(*input.shape[:3], 1)]
    options = named(operator, "kernel1").options
    plan = plan_of(operator, operands if needed is None else [input, *operands], options, needed)
    return operator.kernel_for(plan, "triton") is not None


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_deterministic_mode_declines_only_the_gradient_that_needs_atomics(deterministic):
    assert is_served(meta(1, 2, 2, 8))
    assert is_served(meta(1, 2, 2, 8), needed=(False, True, True))
    assert not is_served(meta(1, 2, 2, 8), needed=(True, False, False))


def test_a_call_past_a_limit_is_declined(triton_base, sampler):
    assert is_served(meta(1, 2, 2, sampler.MAX_DEPTH))
    assert not is_served(meta(1, 2, 2, sampler.MAX_DEPTH + 1))
    most = triton_base.MAX_ELEMENTS // 10**7
    assert is_served(meta(most, 1000, 1000, 10))
    assert not is_served(meta(most + 1, 1000, 1000, 10))
    assert not is_served(meta(1, 1000, 1000, 10).expand(most + 1, -1, -1, -1))
    assert not is_served(meta(most + 1, 1000, 1000, 10)[::most])


def test_ascend_declines_float64_and_rows_that_it_would_move_by_element(monkeypatch, triton_base):
    calls = meta(1, 2, 2, 8), meta(1, 2, 2, 8, dtype=torch.float16), meta(1, 2, 2, 8, dtype=torch.float64)
    assert [is_served(input) for input in calls] == [True, True, True]
    monkeypatch.setattr(triton_base, "on_ascend", lambda call: True)
    assert [is_served(input) for input in calls] == [True, False, False]


def test_a_bfloat16_result_is_rounded_to_nearest_with_ties_to_even(launches):
    mask = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -2 + 2**-9, 3.4e38, torch.inf, torch.nan])
    input = torch.ones(len(mask), 1, 1, 1, dtype=torch.bfloat16)
    offset = torch.zeros(len(mask), 1, 1, 2)
    actual = accelops.dcnv3(input, offset, mask.view(input.shape), kernel_size=1, padding=0)
    torch.testing.assert_close(actual.flatten(), mask.bfloat16(), rtol=0, atol=0, equal_nan=True)
