"""The stand-ins, called as the originals' Python files call them."""

import itertools
import math
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from samples import leaves, results
from torch.testing import assert_close

import accelops
from accelops import compat
from accelops.compat import _mmcv_ext

pytestmark = pytest.mark.usefixtures("stand_ins")


def random(device, *shapes):
    return [torch.randn(shape).to(device) for shape in shapes]


def flownet2(input1, input2, pad, kernel, reach, stride1, stride2):
    """From its description: windows around the pixels that lie far enough inside the padded maps."""
    first, second = (F.pad(each, [pad] * 4) for each in (input1, input2))
    rows, columns = (size - 2 * reach for size in first.shape[2:])
    shifts = range(-(reach // stride2) * stride2, reach + 1, stride2)

    def crop(tensor, dy, dx):
        return tensor[..., reach + dy : reach + dy + rows, reach + dx : reach + dx + columns]

    planes = [(crop(first, 0, 0) * crop(second, dy, dx)).mean(1) for dy in shifts for dx in shifts]
    return F.avg_pool2d(torch.stack(planes, 1), kernel, stride1)


def run_flownet2(inputs, grad_output, *settings):
    module, (output, *grads, scratch) = import_module("correlation_cuda"), [inputs[0].new() for _ in range(4)]
    module.forward(*inputs, scratch, scratch, output, *settings, 1)
    module.backward(*inputs, scratch, scratch, grad_output, *grads, *settings, 1)
    return [output, *grads]


def test_correlation_cuda_with_padding_above_and_below_the_displacement(device):
    inputs = random(device, (2, 3, 13, 14), (2, 3, 13, 14))
    for settings in itertools.product([0, 3, 4, 7], [1, 3], [0, 4, 5], [1, 2, 3], [2]):
        grad_output = torch.randn_like(flownet2(*inputs, *settings))
        expected = results(lambda *x, settings=settings: flownet2(*x, *settings), grad_output, inputs)
        assert_close(run_flownet2(inputs, grad_output, *settings), expected, msg=str(settings))


def test_correlation_cuda_centres_a_window_of_three_and_divides_by_36(device):
    ones = torch.ones(1, 4, 8, 8, device=device)
    output = run_flownet2([ones, ones], ones.new_ones(1, 25, 8, 8), 3, 3, 2, 1, 1)[0]
    assert output.shape == (1, 25, 8, 8)
    assert (output[0, 12, [0, 0, 3, 7], [0, 3, 3, 7]] * 36).round().tolist() == [16, 24, 36, 16]


def test_correlation_cuda_takes_the_mean_before_it_rounds_and_refuses_too_small_a_map(device):
    large = torch.full((1, 256, 2, 2), 32, dtype=torch.float16, device=device)
    assert run_flownet2([large, large], large[:, :1], 0, 1, 0, 1, 1)[0].unique().tolist() == [1024]
    with pytest.raises(ValueError, match="with sides from 9 up"):
        run_flownet2([large, large], large, 0, 1, 4, 1, 1)


@pytest.mark.parametrize("last", [(), (0,), (1,)], ids=["1.0", "1.1", "without the centre"])
def test_dcnv3_in_both_versions_with_a_batch_that_im2col_step_does_not_divide(device, last):
    module, taps = import_module("DCNv3"), 15 - sum(last)
    grad, *inputs = random(device, (300, 2, 3, 6), (300, 4, 5, 6), (300, 2, 3, 4 * taps), (300, 2, 3, 2 * taps))
    geometry = 3, 5, 2, 1, 2, 1, 2, 1, 2, 3, 1.5
    expected = results(lambda *x: accelops.dcnv3(*x, (3, 5), (2, 1), (2, 1), (2, 1), 2, 1.5, *last), grad, inputs)
    with torch.autocast(device.type, torch.float16):  # The original does not follow it either.
        output = module.dcnv3_forward(*inputs, *geometry, 256, *last)
    assert_close([output, *module.dcnv3_backward(*inputs, *geometry, grad, 256, *last)], expected)
    assert_close(results(lambda *x: compat.DCNv3Function.apply(*x, *geometry, 256, *last), grad, inputs), expected)
    assert_close(results(lambda *x: compat.dcnv3_core_pytorch(*x, *geometry, *last), grad, inputs), expected)
    with pytest.raises(ValueError, match=r"pass \(N, H, W, 2 \* 4\)"):
        module.dcnv3_forward(*inputs, *geometry[:9], 4, 1.5, 256)


@pytest.mark.parametrize("name", ["dynamicconv_cuda", "lightconv_cuda"])
def test_fairseqs_kernels_with_17_taps(device, name):
    grad, x, weights = random(device, (2, 6, 20), (2, 6, 20), (2, 3, 17, 20) if "dynamic" in name else (3, 17))

    def plain(x, weights):
        windows = F.pad(x, (8, 8)).unfold(2, 17, 1).unflatten(1, (3, 2))
        return torch.einsum(f"bhrtk,{'bhkt' if weights.dim() == 4 else 'hk'}->bhrt", windows, weights).flatten(1, 2)

    module, expected = import_module(name), results(plain, grad, [x, weights])
    actual = [*module.forward(x, weights, 8), *module.backward(grad, 8, x, weights)]
    assert_close(actual, expected)
    assert all(tensor.is_contiguous() for tensor in actual)
    if "dynamic" in name:
        assert_close(results(lambda *x: compat.dynamicconvFunction.apply(*x, 8), grad, [x, weights]), expected)


def test_mmcvs_correlation_fills_its_outputs_and_pads_by_one_by_default(device):
    grad, *inputs = random(device, (2, 3, 5, 3, 7), (2, 3, 6, 7), (2, 3, 6, 7))
    sizes = {"k": (2, 1), "patch": (3, 5), "pad": (1, 0), "dilation": (2, 1), "dilation_patch": (1, 2), "d": (2, 1)}
    named = {name + axis: size for name, pair in sizes.items() for axis, size in zip("HW", pair, strict=True)}
    actual = [torch.full_like(each, math.nan) for each in (grad, *inputs)]
    _mmcv_ext.correlation_forward(*inputs, actual[0], **named)
    _mmcv_ext.correlation_backward(grad, *inputs, *actual[1:], *named.values())
    options = (2, 1), (1, 2), (2, 1), (1, 0), (2, 1), (1, 2)
    assert_close(actual, results(lambda *x: accelops.correlation(*x, *options), grad, inputs))
    with pytest.raises(ValueError, match="a tensor to fill has shape"):
        _mmcv_ext.correlation_forward(*inputs, grad.expand(2, *grad.shape), **named)
    assert_close(compat.CorrelationFunction.apply(*inputs), accelops.correlation(*inputs, padding=1))


def test_the_sampler_and_replknets_layer_have_second_gradients():
    sampler = import_module("spatial_correlation_sampler").SpatialCorrelationSampler(
        patch_size=(2, 3), dilation_patch=2
    )
    x = torch.randn(2, 1, 2, 4, 5, dtype=torch.float64)
    assert sampler(*x).shape == (1, 2, 3, 4, 5)
    assert torch.autograd.gradgradcheck(sampler, leaves(x), fast_mode=True)
    layer = import_module("depthwise_conv2d_implicit_gemm").DepthWiseConv2dImplicitGEMM(2, 7).double()
    assert list(layer.state_dict()) == ["weight"]
    assert_close(layer(x[0]), F.conv2d(x[0], layer.weight, padding=3, groups=2))
    assert torch.autograd.gradgradcheck(layer, leaves(x[:1]), fast_mode=True)


def test_dcnv4s_package(device):
    package = import_module("DCNv4")
    grad, *inputs = random(device, (2, 3, 3, 6), (2, 5, 6, 6), (2, 3, 3, 48))
    geometry = 3, 3, 2, 2, 1, 1, 1, 1, 2, 3, 1.5, 256
    expected = results(lambda *x: accelops.dcnv4(*x, 3, 2, 1, 1, 2, 1.5, True), grad, inputs)
    output = package.ext.dcnv4_forward(*inputs, *geometry, 1, 8, 256, False)
    assert_close([output, *package.ext.dcnv4_backward(*inputs, *geometry, grad, 1, 2, 256, False)], expected)
    assert_close(results(lambda *x: package.functions.DCNv4Function.apply(*x, *geometry, 1), grad, inputs), expected)
    assert package.modules.dcnv4.DCNv4(32, group=2, act_layer="GELU").group == 2


def test_deformable_attention_as_deformable_detr_and_mmcv_call_it(device):
    module = import_module("MultiScaleDeformableAttention")
    table = torch.tensor([[2, 3], [1, 2]]), torch.tensor([0, 6])
    grad, value, *taps = random(device, (3, 5, 8), (3, 8, 2, 4), (3, 5, 2, 2, 3, 2), (3, 5, 2, 2, 3))
    expected = results(lambda v, *x: accelops.ms_deform_attn(v, table[0], *x), grad, [value, *taps])
    arguments = value, *(each.to(device) for each in table), *taps
    assert_close(
        [module.ms_deform_attn_forward(*arguments, 2), *module.ms_deform_attn_backward(*arguments, grad, 2)], expected
    )
    grads = [torch.zeros_like(each) for each in (value, *taps)]
    _mmcv_ext.ms_deform_attn_backward(*arguments, grad, *grads, im2col_step=2)
    assert_close([_mmcv_ext.ms_deform_attn_forward(*arguments, im2col_step=2), *grads], expected)


def sampled(input1, input2, kernel, patch, dilation, dilation_patch):
    """From the sampler's description, at stride 1 and with no padding."""
    rows, columns = (size - (k - 1) * d for size, k, d in zip(input1.shape[2:], kernel, dilation, strict=True))
    padded, planes = F.pad(input2, [9] * 4), []
    for p, q in itertools.product(*map(range, patch)):
        top, left = (9 + (at - (n - 1) // 2) * step for at, n, step in zip((p, q), patch, dilation_patch, strict=True))
        products = (input1 * padded[..., top : top + input1.shape[2], left : left + input1.shape[3]]).sum(1)
        taps = ((i * dilation[0], j * dilation[1]) for i, j in itertools.product(*map(range, kernel)))
        planes.append(sum(products[:, y : y + rows, x : x + columns] for y, x in taps))
    return torch.stack(planes, 1).unflatten(1, patch)


@pytest.mark.parametrize("kernel", [(1, 1), (2, 3)], ids=str)
@pytest.mark.parametrize("steps", [(1, 2, 2, 1), (0, 0, 1, 1), (1, 1, 0, 0), (0, 2, 1, 0)], ids=str)
def test_the_sampler_and_its_native_half_with_any_dilation(device, kernel, steps):
    inputs, patch = random(device, (2, 3, 5, 6), (2, 3, 5, 6)), (3, 3)
    grad = torch.randn_like(sampled(*inputs, kernel, patch, steps[:2], steps[2:]))
    expected = results(lambda *x: sampled(*x, kernel, patch, steps[:2], steps[2:]), grad, inputs)
    layer = import_module("spatial_correlation_sampler").SpatialCorrelationSampler(
        kernel, 3, 1, 0, steps[:2], steps[2:]
    )
    assert_close(results(layer, grad, inputs), expected, rtol=1e-4, atol=1e-4)
    native, sizes = import_module("spatial_correlation_sampler_backend"), (*kernel, *patch, 0, 0, *steps, 1, 1)
    actual = [native.forward(*inputs, *sizes), *native.backward(*inputs, grad, *sizes)]
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_the_samplers_early_native_half_has_no_dilation():
    inputs, native = torch.randn(2, 1, 3, 5, 6), import_module("spatial_correlation_sampler_backend")
    assert_close(
        native.forward(*inputs, 1, 3, 3, 5, 0, 1, 2, 1, 1, 2),
        accelops.correlation(*inputs, (1, 3), (1, 2), (1, 2), (0, 1), 1, (2, 1)),
    )


def test_replknets_native_half(device):
    grad, x, weight = random(device, (2, 3, 6, 7), (2, 3, 6, 7), (3, 1, 5, 5))
    native = import_module("_depthwise_conv2d_implicit_gemm_C")
    actual = (
        native.forward_fp32(x, weight),
        native.backward_data_fp32(grad, weight),
        native.backward_filter_fp32(grad, x, weight),
    )
    expected = results(lambda *x: F.conv2d(*x, padding=2, groups=3), grad.cpu(), [x.cpu(), weight.cpu()])
    assert_close([each.cpu() for each in actual], expected, rtol=1e-4, atol=1e-4)
