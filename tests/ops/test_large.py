"""Sizes at which 32-bit indices, and sums in float32, give out."""

import math
import os

import pytest
import torch
from samples import results

import accelops

pytestmark = pytest.mark.accel("cpu", "cuda*", "rocm*")


@pytest.fixture
def large(backend):
    """A device with room."""
    if backend.execution == "emulated" and not os.environ.get("EMULATE_LARGE"):
        pytest.skip("an emulator takes minutes over this; set EMULATE_LARGE=1")
    if backend.device.type == "cpu":
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        torch.cuda.empty_cache()
        memory = torch.cuda.mem_get_info()[0] / 2  # it copies expanded inputs, and has no pages that are never made
    if memory < 15e9:
        pytest.skip("needs 16 GB of memory, or 32 on a GPU")
    return backend.device


def ramp(length, device):
    return (torch.arange(length, device=device) % 61).bfloat16()


@pytest.mark.accel("cpu", "cuda*", "rocm*", "portable")
def test_a_huge_window_costs_no_more_than_the_map(device):
    ones = torch.ones(1, 2, 3, 3, device=device)
    size = 2**24 - 1
    output, grad, _ = results(
        lambda *x: accelops.correlation(*x, size, 0, 1, size // 2), ones[None, :, :1], [ones, ones]
    )
    assert (output == 18).all()
    assert (grad == 9).all()


def test_sums_over_a_large_batch_do_not_stall(large, set_threads):
    """In float32, 2**24 plus one is 2**24."""
    set_threads(1)
    one = torch.ones(1, 1, 1, 1, device=large)
    ones = one.expand(5, 1, 2048, 2048)
    _, _, weight, bias = results(accelops.depthwise_conv2d, ones, [ones, one, one.flatten()])
    ones = ones.flatten()[:, None, None]
    _, shared = results(lambda weight: torch.ops.accelops.dynamic_conv1d(ones, weight, 0, 0, True), ones, [one])
    assert weight.item() == bias.item() == shared.item() == 5 * 2**22


def test_correlation_with_more_than_2_to_the_31_outputs(large):
    side = 15450
    line = ramp(side, large)
    output = accelops.correlation(
        torch.ones_like(line).expand(1, 1, side, side), line[:, None].expand(1, 1, side, side)
    )
    assert output.numel() > 2**31
    assert torch.equal(output[0, 2, 2, :-1, -2], line[1:])
    assert torch.equal(output[0, 2, 1, -2], line[-1].expand(side))
    assert not output[0, 2, 2, -1].any()


def test_depthwise_with_a_multiplier_and_more_than_2_to_the_31_outputs(large):
    side = 11590
    line, weight = ramp(side, large), ramp(16, large).view(16, 1, 1, 1) % 4 + 1
    output = accelops.depthwise_conv2d(line.expand(1, 8, side, side), weight)
    assert output.numel() > 2**31
    assert torch.equal(output[0, :, -1], line * weight.view(16, 1))


def test_depthwise_3x3_with_more_than_2_to_the_31_outputs(large):
    samples = ramp(2**14 + 1, large)
    input = samples[:, None, None, None].expand(-1, 32, 64, 64)
    output = accelops.depthwise_conv2d(input, samples.new_ones(32, 1, 3, 3), padding=1)
    assert output.numel() > 2**31
    assert torch.equal(output[:, -1, -1, -1], samples * 4)


def test_dynamic_convolution_with_more_than_2_to_the_31_outputs(large):
    steps = ramp(2**14 + 1, large)
    input = steps[:1024].expand(len(steps), 128, 1024)
    output = accelops.dynamic_conv1d(input, steps[:, None, None, None].expand(-1, 128, 4, 2), padding_l=1)
    assert output.numel() > 2**31
    assert torch.equal(output[-1], input[0] * steps[-1] * 2)


@pytest.mark.parametrize("name", ["correlation", "dcnv3"])
def test_an_input_of_more_than_2_to_the_31_elements(large, name):
    """Only the corners are read."""
    side = math.isqrt(2**31) + 2
    input = torch.empty(1, side, side, 1, device=large)
    input[0, :2, :2], input[0, -2:, -2:], input[0, :2, -2:], input[0, -2:, :2] = 1, 4, 2, 3
    grad_output = input.new_tensor([[5.0, 6.0], [7.0, 8.0]])
    if name == "dcnv3":
        tensors = grad_output.view(1, 2, 2, 1), input, input.new_zeros(1, 2, 2, 2), input.new_ones(1, 2, 2, 1)
        call = lambda x: accelops.dcnv3(x, *tensors[2:], 1, side - 1, 0)  # noqa: E731
    else:
        tensors = grad_output.view(1, 1, 1, 2, 2), input.view(1, 1, side, side)
        call = lambda x: accelops.correlation(x.new_ones(1).expand_as(x), x, 1, 0, side - 1, 0, 1, side - 1)  # noqa: E731
    output, grad = results(call, tensors[0], tensors[1:2])
    assert output.flatten().tolist() == [1, 2, 3, 4]
    assert torch.equal(grad.view(side, side)[:: side - 1, :: side - 1], grad_output)
    assert grad.sum() == 26


def test_a_level_that_starts_after_2_to_the_31_elements(large):
    levels = [(2**15, 2**15), (2, 2)]
    value = torch.empty(1, 2**30 + 4, 1, 2, device=large)
    value[0, :2], value[0, 2**15 : 2**15 + 2], value[0, -4:] = 1, 0, torch.arange(8).view(4, 1, 2)
    locations = value.new_tensor([2.0**-16, 0.5])[:, None].expand(1, 1, 1, 2, 2)
    output = accelops.ms_deform_attn(value, levels, locations, value.new_ones(1, 1, 1, 2), [1, 1])
    assert output.flatten().tolist() == [1 + 3, 1 + 4]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["upfirdn2d", "bias_act", "filtered_lrelu"])
def test_stylegans_operators_with_more_than_2_to_the_31_elements(large, name):
    """They are all in one plane."""
    side = math.isqrt(2**31) + 2
    line = ramp(side, large) - 20
    two = torch.full((1, 1), 2.0, device=large)
    call, expected, slopes = {
        "upfirdn2d": (lambda x: accelops.upfirdn2d(x, two), 2 * line, 2),
        "bias_act": (lambda x: accelops.bias_act(x, act="relu", gain=2), 2 * line.relu(), 2 * (line > 0)),
        "filtered_lrelu": (lambda x: accelops.filtered_lrelu(x, two, gain=1, slope=0), 2 * line.relu(), 2 * (line > 0)),
    }[name]
    x = line[:, None].expand(1, 1, side, side)
    output, grad = results(call, x, [x])
    assert torch.equal(output[0, 0, :, -1], expected)
    assert torch.equal(grad[0, 0, :, -1], line * slopes)
