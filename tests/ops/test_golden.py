"""Values that did not come from this project: recorded results, and sums worked out by hand."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from samples import EACH_DTYPE, ROOT, results

import accelops
from accelops.compat import _corr_sampler
from accelops.compat._channelnorm_cuda import channel_norm
from accelops.compat._resample2d_cuda import resample2d
from accelops.compat._spatial_correlation_sampler import spatial_correlation_sample

FILES = sorted((ROOT / "tests/golden").glob("*.npz"))
assert FILES


def stereo_lookup(fmap1, fmap2, coords, num_levels, radius):
    volume = fmap1.permute(0, 2, 3, 1) @ fmap2.transpose(1, 2) / fmap1.shape[1] ** 0.5
    windows = []
    for level in range(num_levels):
        windows += _corr_sampler.forward(volume, coords / 2**level, radius)
        volume = (volume[..., :-1:2] + volume[..., 1::2]) / 2
    return torch.cat(windows, 1)


STAND_INS = {each.__name__: each for each in (spatial_correlation_sample, stereo_lookup, resample2d, channel_norm)}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_matches_the_original_implementation(device, path, dtype):
    with np.load(path) as file:
        call = json.loads(str(file["call"]))
        recorded = {key: torch.from_numpy(file[key]).to(device, dtype) for key in file.files if key != "call"}
    target, kwargs = call["target"], call["kwargs"]
    kwargs |= {name: torch.tensor(kwargs[name], device=device) for name in ("f", "fu", "fd") if name in kwargs}

    if target.startswith("nn."):
        function = getattr(accelops.nn, target[3:])(**kwargs).to(device, dtype).eval()
        state = {key[6:]: value for key, value in recorded.items() if key.startswith("state.")}
        function.load_state_dict(state, strict=True)
        assert list(function.state_dict()) == list(state)
        if "query" in call["inputs"]:
            function = lambda x, query, layer=function: layer(x, query=query)  # noqa: E731
    elif target in STAND_INS:
        function = partial(STAND_INS[target], **kwargs)
    else:
        function = lambda *x: getattr(accelops, target)(**dict(zip(call["inputs"], x, strict=True)), **kwargs)  # noqa: E731
    actual = results(function, recorded["grad_output"], [recorded[name] for name in call["inputs"]])
    expected = [recorded["output"], *(recorded[f"grad_{name}"] for name in call["inputs"])]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(**EACH_DTYPE)
def test_correlation_of_ones_with_a_ramp(device, dtype):
    ramp = torch.arange(20, dtype=dtype, device=device).view(1, 1, 4, 5)
    output = accelops.correlation(torch.ones_like(ramp), ramp, max_displacement=1, dilation_patch=2)
    assert output.double().sum((3, 4)).flatten().tolist() == [21, 45, 33, 102, 190, 126, 81, 145, 93]


def test_correlation_runs_on_the_tensors_device_not_the_current_one(device):
    if device.type != "cpu":
        device = torch.device(device.type, torch.accelerator.device_count() - 1)
    ones = torch.ones(1, 96, 5, 9, device=device)
    assert torch.equal(accelops.correlation(ones, ones, max_displacement=0), ones.new_full((1, 1, 1, 5, 9), 96))


def test_a_gradient_of_stride_zero_is_as_a_dense_one(device):
    inputs = [torch.randn(1, 4, 6, 7, device=device, requires_grad=True) for _ in range(2)]
    output = accelops.correlation(*inputs, max_displacement=4)
    dense = torch.autograd.grad(output, inputs, torch.ones_like(output), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), inputs), dense)


def test_an_even_patch_shifts_alike_in_both_directions(device):
    one = torch.zeros(1, 1, 1, 9, device=device)
    one[..., 3] = 1
    ramp = torch.arange(9.0, device=device).view(1, 1, 1, 9).requires_grad_()
    output = torch.ops.accelops.correlation(one, ramp, 1, [1, 4], 1, 0, 1, 2)
    assert (output[0, 0, :, 0, 3] - 3).tolist() == [-2, 0, 2, 4]
    assert (torch.autograd.grad(output.sum(), ramp)[0].flatten().nonzero().flatten() - 3).tolist() == [-2, 0, 2, 4]


@pytest.mark.parametrize(**EACH_DTYPE)
def test_dcnv3_at_whole_pixels_takes_the_gradient_from_the_right(device, dtype):
    input = torch.arange(1, 10, dtype=dtype, device=device).view(1, 3, 3, 1)
    offset = input.new_zeros(1, 3, 3, 18).requires_grad_()
    output = accelops.dcnv3(input, offset, input.new_ones(1, 3, 3, 9))
    assert output.flatten().tolist() == [12, 21, 16, 27, 45, 33, 24, 39, 28]
    (grad,) = torch.autograd.grad(output[0, 0, 0, 0], offset)
    assert grad[0, 0, 0].view(9, 2).tolist() == [[1, 3] if tap in (4, 5, 7, 8) else [0, 0] for tap in range(9)]


@pytest.mark.parametrize(**EACH_DTYPE)
def test_depthwise_weight_gradient_at_24_channels(device, dtype):
    input, weight = (torch.ones(shape, dtype=dtype, device=device) for shape in ((1, 24, 8, 8), (24, 1, 3, 3)))
    accelops.depthwise_conv2d(input, weight.requires_grad_(), stride=2, padding=1).sum().backward()
    assert weight.grad.tolist() == [[[[9, 12, 12], [12, 16, 16], [12, 16, 16]]]] * 24


@pytest.mark.parametrize("light", [False, True], ids=["dynamic", "light"])
def test_17_taps_with_8_on_the_left(device, light):
    ramp = torch.arange(20.0, device=device).view(20, 1, 1).expand(20, 2, 4)
    if light:
        layer = accelops.nn.LightconvLayer(4, 17, padding_l=8, num_heads=2).to(device)
        torch.nn.init.ones_(layer.weight)
        output = layer(ramp)
    else:
        output = accelops.dynamic_conv1d(ramp, ramp.new_ones(20, 2, 2, 17), padding_l=8)
    assert output.flatten(1).tolist() == [[sum(range(max(t - 8, 0), min(t + 9, 20)))] * 8 for t in range(20)]


def test_dcnv3_reaches_both_ends_of_the_widest_map(device):
    last = 16_000_000 - 1
    input = torch.zeros(1, 1, last + 1, 1, device=device)
    input[0, 0, 0], input[0, 0, last] = 3, 5
    for offsets, expected in ([last, -last], [5, 3]), ([-0.25, 0.5], [2.25, 2.5]), ([last + 1, -last - 1], [0, 0]):
        offset = input.new_tensor([[x, 0] for x in offsets]).view(1, 1, 2, 2)
        output = accelops.dcnv3(input, offset, input.new_ones(1, 1, 2, 1), kernel_size=1, padding=0, stride=last)
        assert output.flatten().tolist() == expected
