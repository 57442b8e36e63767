"""What the cases of `verify` cannot show of softsplat."""

import math
from functools import partial

import pytest
import torch
from samples import results
from torch.testing import assert_close

import accelops
from accelops._core import backends
from accelops.testing._parity import determinism

pytestmark = pytest.mark.accel("cpu", "cuda*", "rocm*")


@pytest.fixture(autouse=True, params=[False, True], ids=["usual", "deterministic"])
def _either_way(request):
    with determinism(request.param):
        yield


def row(values, device):
    return torch.tensor(values, dtype=torch.float32, device=device).view(1, 1, 1, -1)


def along_the_row(dx, device):
    return torch.cat([row(dx, device), torch.zeros_like(row(dx, device))], 1)


def drawn(channels, height, width, sigma):
    """The output's gradient, the input, the flow and the metric."""
    generator = torch.Generator().manual_seed(0)
    grad, input, flow, metric = (
        torch.randn(2, each, height, width, generator=generator) for each in (channels, channels, 2, 1)
    )
    return grad, input, flow * sigma, metric


@pytest.mark.parametrize(
    ("mode", "metric", "expected"),
    [
        ("sum", None, [0, 2 + 3, 1 + 8]),
        ("avg", None, [0, 5 / 1.75, 9 / 1.25]),
        ("linear", [1, 4, 3], [0, (2 + 12) / 4, (4 + 24) / 4]),
        ("soft", [0, math.log(4), math.log(3)], [0, (2 + 12) / 4, (4 + 24) / 4]),
    ],
)
def test_each_mode_by_hand(device, mode, metric, expected):
    """The first pixel moves onto the second, a quarter of the second onto the third, and nothing onto the first."""
    flow = along_the_row([1, 0.25, 0], device)
    actual = accelops.softsplat(row([2, 4, 8], device), flow, metric and row(metric, device), mode)
    assert_close(actual, row(expected, device))


@pytest.mark.parametrize(("eps", "expected"), [("addeps", [0.2, 0.75]), ("zeroeps", [1, 1]), ("clipeps", [0.25, 1])])
def test_each_eps_by_hand(device, eps, expected):
    ones, metric = row([1, 1, 1], device), row([0.25e-7, 3e-7, 0], device)
    actual = accelops.softsplat(ones, along_the_row([0, 0, 0], device), metric, "linear", eps)
    assert_close(actual, row([*expected, 0], device))


def test_the_soft_mode_holds_over_the_whole_range_of_float32(backend):
    """The first importance is subnormal, and has no reciprocal. A GPU's atomics may flush it to zero."""
    metrics = [-95] * (backend.device.type == "cpu") + [-87, -40, 0, 40, 88.5, -200, 89]
    metric = row(metrics, backend.device)
    flow = along_the_row([0] * len(metrics), backend.device)
    *usual, faded, overflowed = accelops.softsplat(torch.ones_like(metric), flow, metric, eps="zeroeps").flatten().cpu()
    assert_close(torch.stack(usual[:-1]), torch.ones(len(usual) - 1))
    assert usual[-1] == pytest.approx(1, rel=1e-6)
    assert faded == 0
    assert overflowed.isnan()


@pytest.mark.parametrize("axis", [0, 1], ids=["x", "y"])
def test_a_target_at_exactly_minus_one_adds_nothing_but_has_the_slope_from_the_right(device, axis):
    """The second pixel is at the other end, where the same slope is zero."""
    shape = (1, 1, 2, 1) if axis else (1, 1, 1, 2)
    flow = torch.zeros(1, 2, *shape[2:], device=device)
    flow[0, axis] = row([-1, 1], device).view(shape[2:])
    grad, input = row([5, 7], device).view(shape), row([2, 3], device).view(shape)
    output, grad_input, grad_flow = results(partial(accelops.softsplat, mode="sum"), grad, [input, flow])
    assert not output.any()
    assert not grad_input.any()
    assert grad_flow[0, axis].flatten().tolist() == [2 * 5, 0]


@pytest.mark.parametrize("places", [2, 1000], ids=["colliding", "wild"])
def test_what_stays_inside_the_map_keeps_its_mass(device, places):
    """All terms are multiples of 1/16, so every sum is exact."""
    height, width, generator = 20, 150, torch.Generator().manual_seed(0)
    input = torch.randint(0, 4, (1, 5, height, width), generator=generator).float()
    shares = torch.randint(0, places, (1, 2, height, width), generator=generator) / (places - 1)
    targets = (shares * torch.tensor([width - 1, height - 1]).view(2, 1, 1) * 4).round() / 4
    flow = targets - torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"))
    output = accelops.softsplat(input.to(device), flow.to(device), mode="sum")
    assert torch.equal(output.sum((2, 3)).cpu(), input.sum((2, 3)))


@pytest.mark.parametrize("mode", ["sum", "soft"])
@pytest.mark.parametrize("spoiled", range(3), ids=["grad_output", "input", "metric"])
def test_a_nan_reaches_only_what_reads_it(backend, mode, spoiled):
    """Each lies at a corner of the map, where cells reach outside."""
    grad, input, flow, metric = drawn(7, 5, 9, sigma=0.7)
    tensor = (grad, input, metric)[spoiled]
    tensor[0, -1, 0, 0] = tensor[1, 0, -1, -1] = math.nan
    operands = [input, flow, metric][: 2 + (mode == "soft")]
    call = partial(accelops.softsplat, mode=mode)
    actual = results(call, grad.to(backend.device), [each.to(backend.device) for each in operands])
    with backends.using(backends.find("reference")):
        expected = results(call, grad, operands)
    assert any(each.isnan().any() for each in expected) == (mode == "soft" or tensor is not metric)
    for found, wanted in zip(actual, expected, strict=True):
        assert torch.equal(found.isnan().cpu(), wanted.isnan())


def test_a_pixel_that_lands_nowhere_spoils_nothing_and_gets_zeros(device):
    input, metric = row([math.nan, 3, math.inf], device), row([math.inf, 0, math.nan], device)
    flow = along_the_row([-1.5, 0, math.nan], device)
    output, *grads = results(accelops.softsplat, row([math.nan, 1, 1], device), [input, flow, metric])
    assert_close(output, row([0, 3, 0], device))
    assert not any(grad[..., ::2].any() for grad in grads)


def test_the_output_can_be_edited_in_place_before_backward(device):
    grad, *operands = (each.to(device) for each in drawn(5, 4, 6, sigma=1))
    _, *actual = results(lambda *x: accelops.softsplat(*x).mul_(2), grad, operands)
    _, *expected = results(accelops.softsplat, 2 * grad, operands)
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.accel("cpu")
def test_no_bit_depends_on_the_threads_or_the_memory_format(backend, set_threads):
    """Both change the tiles."""
    grad, *operands = drawn(48, 40, 150, sigma=9)
    set_threads(1)
    expected = results(accelops.softsplat, grad, operands)
    set_threads(7)
    grad, *operands = (each.contiguous(memory_format=torch.channels_last) for each in (grad, *operands))
    assert all(map(torch.equal, results(accelops.softsplat, grad, operands), expected))
