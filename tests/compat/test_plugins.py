"""The entries of StyleGAN's compiled modules, called as their Python files call them, against plain PyTorch."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import accelops
from accelops.compat import _bias_act_plugin, _filtered_lrelu_plugin, _fused_act_ext, _mmcv_ext, _upfirdn2d_ext
from accelops.ops._fir import Resampling

ABSENT = torch.empty(0)  # It is on the CPU, wherever the other tensors are.
ACTIVATIONS = [
    lambda t: t,
    F.relu,
    lambda t: F.leaky_relu(t, 0.3),
    torch.tanh,
    torch.sigmoid,
    F.elu,
    F.selu,
    F.softplus,
    F.silu,
]


def random(device, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device) for shape in shapes]


def test_fused_bias_act_in_each_order(device):
    x, b, change = random(device, (2, 3, 4, 5), (3,), (2, 3, 4, 5))
    fused, column = _fused_act_ext.fused_bias_act, b[:, None, None]
    with torch.autocast(device.type, torch.float16):  # The original does not follow it.
        y = fused(x.to(memory_format=torch.channels_last), b, ABSENT, 3, 0, 0.1, 2)
        first = _mmcv_ext.fused_bias_leakyrelu(change, ABSENT, y, act=3, grad=1, alpha=0.1, scale=2)
    slopes = torch.where(x + column > 0, 2, 0.2)
    assert y.is_contiguous()
    assert_close([y, first], [(x + column) * slopes, change * slopes])
    assert_close(fused(change, b, y, 3, 1, 0.1, 2), (change + column) * slopes)
    assert_close(fused(change, b, y, 1, 1, 0.1, 2), (change + column) * 2)
    assert not fused(change, b, y, 3, 2, 0.1, 2).any()
    with pytest.raises(ValueError, match=r"act is 2 and grad is 0; pass 1 \(linear\) or 3"):
        fused(x, b, ABSENT, 2, 0, 0.1, 2)
    with pytest.raises(ValueError, match=r"the saved output has shape \(3, 4, 5\); pass the input's"):
        fused(x, b, y[0], 3, 1, 0.1, 2)


@pytest.mark.parametrize("minor", [1, 3])
def test_both_forms_of_upfirdn2d(device, minor):
    x, kernel = random(device, (2, minor, 5, 6), (3, 4))
    expected = Resampling((2, 3), (1, 2), (3, -1, 2, 4)).by_taps(x, kernel)
    sizes = {"up_x": 2, "up_y": 3, "down_x": 1, "down_y": 2, "pad_x0": 3, "pad_x1": -1, "pad_y0": 2, "pad_y1": 4}
    with torch.autocast(device.type, torch.float16):
        rosinalitys = _upfirdn2d_ext.upfirdn2d(x.permute(0, 2, 3, 1), kernel, *sizes.values())
        mmcv_1 = _mmcv_ext.upfirdn2d(x.permute(0, 2, 3, 1), kernel, **sizes)
        mmcv_2 = _mmcv_ext.upfirdn2d(x, kernel.flip(0, 1), *sizes.values(), True, 0.5)
    assert rosinalitys.is_contiguous()
    assert_close([rosinalitys.permute(0, 3, 1, 2), mmcv_1.permute(0, 3, 1, 2), mmcv_2 * 2], [expected] * 3)


@pytest.mark.parametrize("act", range(1, 10))
def test_bias_act_gives_two_derivatives_from_its_input_or_from_its_result(device, act):
    x, b, dy, change = random(device, (2, 3, 4, 5), (3,), (2, 3, 4, 5), (2, 3, 4, 5))
    x, dy, change = (each.to(memory_format=torch.channels_last) for each in (x, dy, change))
    for gain, clamp in (1.5, -1), (-1.5, 0.9):
        t = (x + b[:, None, None]).requires_grad_()
        y = (ACTIVATIONS[act - 1](t) * gain).clamp(*[-clamp, clamp] if clamp > 0 else [-math.inf, math.inf])
        (first,) = torch.autograd.grad(y, t, dy, create_graph=True)
        (second,) = torch.autograd.grad(first + 0 * t, t, change)
        settings = 1, act, 0.3, gain, clamp
        with torch.autocast(device.type, torch.float16):
            found = _bias_act_plugin.bias_act(x, b, ABSENT, ABSENT, ABSENT, 0, *settings)
        assert_close(found, y, check_stride=True)
        for xref in [x] if act == 9 else [x, ABSENT]:
            assert_close(_bias_act_plugin.bias_act(dy, b, xref, found, ABSENT, 1, *settings), first, check_stride=True)
            assert_close(_bias_act_plugin.bias_act(change, b, xref, found, dy, 2, *settings), second)


def test_bias_act_cannot_see_the_clamp_without_its_result_and_refuses_a_forks_activation(device):
    (x,) = random(device, (2, 3))
    assert_close(_bias_act_plugin.bias_act(x, *[ABSENT] * 4, 1, 1, 1, 0, 2, 0.1), x * 2)
    with pytest.raises(ValueError, match="act is 10 and grad is 0; pass a code from 1 to 9"):
        _bias_act_plugin.bias_act(x, *[ABSENT] * 4, 0, 1, 10, 0, 1, -1)
    with pytest.raises(ValueError, match="xref is empty; for swish pass"):
        _bias_act_plugin.bias_act(x, ABSENT, ABSENT, x, ABSENT, 1, 1, 9, 0, 1, -1)


@pytest.mark.parametrize(("up", "down"), [(2, 2), (4, 2), (1, 3)])
def test_filtered_lrelu_gets_its_gradients_from_transposed_calls_on_one_kernel_each(device, up, down, monkeypatch):
    x, fu, fd, b, change = random(device, (2, 3, 7, 9), (4,), (3, 5), (3,), (2, 3, 7, 9))
    padding = 5, -1, 3, 4
    leaf = x.clone().requires_grad_()
    expected = accelops.filtered_lrelu(leaf, fu, fd, b, up, down, padding, 1.5, 0.3, 4)
    dy = torch.randn_like(expected).requires_grad_()
    (first,) = torch.autograd.grad(expected, leaf, dy, create_graph=True)
    (second,) = torch.autograd.grad(first, dy, change)

    monkeypatch.setattr(_filtered_lrelu_plugin, "Signs", None)  # Moving the bits would be slow.
    entry, zeros = _filtered_lrelu_plugin.filtered_lrelu, torch.zeros_like(b)
    with torch.autocast(device.type, torch.float16):
        y, signs, code = entry(x, fu, fd, b, ABSENT, up, down, *padding, 0, 0, 1.5, 0.3, 4, False, True)
        unsigned = entry(x, fu, fd, b, ABSENT, up, down, *padding, 0, 0, 1.5, 0.3, 4, False, False)
    assert_close([y, code, *unsigned], [expected, 0, expected, None, 0])
    across = 3 + 4 - 5, 9 * up - y.shape[3] * down + 5 - (up - 1)
    along = 3 + 2 - 3, 7 * up - y.shape[2] * down + 3 - (up - 1)
    rest = 5 - 3, 3 - 3, 1.5 * up**2 / down**2, 0.3, math.inf, True, False
    close = {"rtol": 1e-4, "atol": 1e-3}
    assert_close(entry(dy.detach(), fd, fu, zeros, signs, down, up, *across, *along, *rest)[0], first, **close)
    rest = 0, 0, 1.5, 0.3, math.inf, False, False
    assert_close(entry(change, fu, fd, zeros, signs, up, down, *padding, *rest)[0], second, **close)


def test_the_activation_alone_reads_signs_at_any_offset(device):
    x, change = random(device, (1, 2, 5, 11), (1, 2, 6, 13))
    y = x.clone()
    signs = _filtered_lrelu_plugin.filtered_lrelu_act_(y, ABSENT, 0, 0, 2, 0.25, 1.5, True)
    assert_close(y, (F.leaky_relu(x, 0.25) * 2).clamp(-1.5, 1.5))
    slopes = F.pad(torch.where(x > 0, 2, 0.5) * (y.abs() < 1.5), [20] * 4, value=2)
    for sx, sy in itertools.product([-15, -3, 0, 2], [-1, 0, 7]):
        found = change.clone()
        assert _filtered_lrelu_plugin.filtered_lrelu_act_(found, signs, sx, sy, 2, 0.25, math.inf, False) is None
        assert_close(found, change * slopes[:, :, 20 + sy : 26 + sy, 20 + sx : 33 + sx])
