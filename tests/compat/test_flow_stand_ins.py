"""The compiled modules of flow, video and detection models, called as the originals' Python files call them."""

import math
import sys
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from samples import results
from torch.testing import assert_close

import accelops
from accelops.compat import _dcnv2_ext, _deform_conv_cuda, _deform_conv_ext, _mmcv_ext
from accelops.compat._channelnorm_cuda import channel_norm
from accelops.compat._resample2d_cuda import resample2d

pytestmark = pytest.mark.usefixtures("stand_ins")


def random(device, *shapes):
    return [torch.randn(shape).to(device) for shape in shapes]


def blank(*tensors):
    return [torch.full_like(each, math.nan) for each in tensors]


def test_alt_cuda_corr_is_one_unscaled_level_with_gradients_inside_and_outside_a_function(device):
    module = import_module("alt_cuda_corr")
    grad, *inputs = random(device, (2, 2, 9, 3, 4), (2, 3, 4, 5), (2, 2, 3, 5), (2, 2, 3, 4, 2))

    def plain(fmap1, fmap2, coords):
        maps = fmap1.movedim(3, 1), fmap2.movedim(3, 1)
        return torch.stack([accelops.flow_lookup(*maps, each, 1, 1) for each in coords.movedim(4, 2).unbind(1)], 1)

    expected = results(lambda *x: plain(*x) * 5**0.5, grad, inputs)
    assert_close(results(lambda *x: module.forward(*x, 1)[0], grad, inputs), expected)
    assert_close(module.backward(*inputs, grad, 1), [*expected[1:3], torch.zeros_like(inputs[2])])
    assert_close(module.backward(*inputs[:2], inputs[2].clone().requires_grad_(), grad, 1), expected[1:])
    (half,) = module.forward(inputs[0].half(), inputs[1].half(), inputs[2], 1)
    assert half.is_contiguous()
    assert_close(half, expected[0].half(), atol=0.02, rtol=0.01)
    with pytest.raises(ValueError, match=r"coords has shape \(2, 3, 4, 2\); pass \(2, M, 3, 4, 2\)"):
        module.forward(*inputs[:2], inputs[2][:, 0], 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_corr_sampler_at_whole_pixels_at_the_ends_and_nowhere(device, dtype):
    module = import_module("corr_sampler")
    coords = torch.tensor([0, 2.5, -1.75, math.nan, 1e30], device=device).view(1, 1, 1, 5)
    volume = torch.tensor([1, 2, 4], dtype=dtype, device=device).repeat(1, 1, 5, 1)
    grad = torch.randn(1, 3, 1, 5).to(device, dtype)
    output, grad_volume, _ = results(lambda *x: module.forward(*x, 1)[0], grad, [volume, coords])
    assert output.dtype == dtype
    assert output[0, :, 0].cpu().T.tolist() == [[0, 1, 2], [3, 2, 0], [0, 0, 0.25], [0, 0, 0], [0, 0, 0]]
    assert_close(module.backward(volume, coords, grad, 1), [grad_volume])
    slopes = results(lambda x: module.forward(volume, x, 0)[0], torch.ones_like(grad[:, :1]), [coords])[1]
    assert slopes.cpu().flatten().tolist() == [1, -4, 0, 0, 0]


@pytest.mark.parametrize("size", [(4, 5), (6, 3)], ids=str)
def test_resample2d_repeats_the_border_of_an_input_of_any_size(device, size):
    module = import_module("resample2d_cuda")
    grad, input, flow = random("cpu", (2, 3, 4, 5), (2, 3, *size), (2, 2, 4, 5))

    def plain(input, flow, mode="bilinear"):
        x, y = flow[:, 0] + torch.arange(5), flow[:, 1] + torch.arange(4)[:, None]
        grid = torch.stack([x / (size[1] - 1), y / (size[0] - 1)], 3) * 2 - 1
        return F.grid_sample(input, grid, mode, "border", align_corners=True)

    expected, nearest = results(plain, grad, [input, flow]), plain(input, flow, "nearest")
    grad, *inputs = (each.to(device) for each in (grad, input, flow))
    for last, output in ((), expected[0]), ((True,), expected[0]), ((False,), nearest):
        actual = blank(grad, *inputs)
        assert (
            module.forward(*inputs, actual[0], 1, *last) == module.backward(*inputs, grad, *actual[1:], 1, *last) == 1
        )
        assert_close(actual, [output, *expected[1:]], check_device=False)
        assert_close(results(lambda *x, last=last: resample2d(*x, 1, *last), grad, inputs), actual)
    with pytest.raises(NotImplementedError, match="kernel_size is 2, but accelops' resample2d_cuda has only 1; pass 1"):
        module.forward(*inputs, grad, 2)


def test_channelnorm_reads_a_gradient_of_any_strides_and_is_flat_at_zero(device):
    module, (input, wide) = import_module("channelnorm_cuda"), random(device, (2, 3, 4, 5), (2, 4, 4, 5))
    input[0, :, 0, 0] = 0
    grad = wide[:, 1:2]
    actual = blank(grad, input)
    assert module.forward(input, actual[0], 2) == module.backward(input, actual[0], grad, actual[1], 2) == 1
    assert_close(actual, results(lambda x: x.norm(dim=1, keepdim=True), grad.cpu(), [input.cpu()]), check_device=False)
    assert_close(results(channel_norm, grad, [input]), actual)
    assert channel_norm(input.new_full((1, 4, 1, 1), 300, dtype=torch.float16)).item() == 600


GEOMETRY = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
V1 = {"kW": 3, "kH": 2, "dW": 1, "dH": 2, "padW": 2, "padH": 1, "dilationW": 2, "dilationH": 1}
V2 = {"kernel_h": 2, "kernel_w": 3, "stride_h": 2, "stride_w": 1, "pad_h": 1, "pad_w": 2}
V2 |= {"dilation_h": 1, "dilation_w": 2}
GROUPS = {"group": 2, "deformable_group": 2}


def convolution(device, groups=2):
    """Whole offsets put some taps at exactly -1."""
    shapes = (3, 6, 3, 5), (3, 4, 4, 5), (3, 24, 3, 5), (3, 12, 3, 5), (6, 4 // groups, 2, 3), (6,)
    grad, input, offset, *others = random(device, *shapes)
    return grad, input, (offset * 2).round() / 2, *others


def convolved(input, offset, mask, weight, bias=None):
    return accelops.deform_conv2d(input, offset, weight, bias, **GEOMETRY, mask=mask, open_border=True)


def call(entry, tensors, numbers):
    """mmcv passes the numbers by name, and the others by position."""
    return entry[1](*tensors, **numbers) if entry[0] is _mmcv_ext else entry[1](*tensors, *numbers.values())


def entries(module):
    return [(module, getattr(module, name)) for name in sorted(module.__all__) if "deform_conv" in name]


@pytest.mark.parametrize("module", [_deform_conv_ext, _deform_conv_cuda, _mmcv_ext], ids=lambda each: each.__name__)
def test_the_five_entries_of_the_deformable_convolution(device, module):
    by_input, by_weight, forward, modulated_backward, modulated_forward = entries(module)
    grad, input, offset, mask, weight, bias = convolution(device)
    scratch, step = input.new_empty(0), {"im2col_step": 2}
    actual = [*blank(grad, input, offset), torch.ones_like(weight)]
    call(forward, (input, weight, offset, actual[0], scratch, scratch), V1 | GROUPS | step)
    call(by_input, (input, offset, grad, *actual[1:3], weight, scratch), V1 | GROUPS | step)
    call(by_weight, (input, offset, grad, actual[3], scratch, scratch), V1 | GROUPS | {"scale": 0.5} | step)
    *expected, grad_weight = results(lambda x, o, w: convolved(x, o, None, w), grad, [input, offset, weight])
    assert_close(actual, [*expected, 1 + grad_weight / 2])

    for with_bias in False, True:
        numbers = V2 | GROUPS | {"with_bias": with_bias}
        tensors = input, weight, bias if with_bias else scratch, scratch, offset, mask
        output, x, o, m, w, b = actual = blank(grad, input, offset, mask, weight, tensors[2])
        with torch.autocast(device.type, torch.float16):  # The originals do not follow it either.
            call(modulated_forward, (*tensors, output, scratch), numbers)
        call(modulated_backward, (*tensors, scratch, x, w, b, o, m, grad), numbers)
        expected = results(convolved, grad, [input, offset, mask, weight, bias][: 4 + with_bias])
        assert_close(actual[: 5 + with_bias], expected)
    with pytest.raises(ValueError, match=r"offset has shape \(3, 24, 3, 5\); pass 12 channels"):
        call(modulated_forward, (*tensors, output, scratch), numbers | {"deformable_group": 1})
    with pytest.raises(TypeError, match="pass kernel_h, kernel_w"):
        call(modulated_forward, (*tensors, output, scratch), V2)


def test_dcnv2s_entries_with_unequal_pads(device):
    grad, input, offset, mask, weight, bias = convolution(device, groups=1)
    tensors = input, weight, bias, offset, mask
    output = _dcnv2_ext.dcn_v2_forward(*tensors, *V2.values(), 2)
    grads = _dcnv2_ext.dcn_v2_backward(*tensors, grad, *V2.values(), 2)
    assert_close([output, *grads], results(convolved, grad, [input, offset, mask, weight, bias]))
    with pytest.raises(NotImplementedError, match="accelops has no stand-in for DCNv2's deformable pooling; build"):
        _dcnv2_ext.dcn_v2_psroi_pooling_forward(input)


def test_flash_deform_attn_takes_one_softmax_over_all_levels(device):
    package, shapes, starts = import_module("DCNv4"), torch.tensor([[2, 3], [1, 2]]), torch.tensor([0, 6])
    grad, value, packed = random(device, (2, 5, 8), (2, 8, 2, 4), (2, 5, 2, 18))

    def plain(value, packed):
        weights = packed[..., 12:].softmax(3).view(2, 5, 2, 2, 3)
        return accelops.ms_deform_attn(value, shapes, packed[..., :12].view(2, 5, 2, 2, 3, 2), weights)

    expected, table = results(plain, grad, [value, packed]), (shapes.to(device), starts.to(device))
    output = package.ext.flash_deform_attn_forward(value, *table, packed, 64, 3, 8, 256)
    grads = package.ext.flash_deform_attn_backward(value, *table, packed, grad, 64, 3, 1, 256)
    assert_close([output, *grads], expected)
    function = package.functions.flash_deform_attn_func.FlashDeformAttnFunction
    assert_close(results(lambda v, p: function.apply(v, *table, p, 64, 3), grad, [value, packed]), expected)
    with pytest.raises(ValueError, match=r"pass \(N, Q, G, 48\), for 2 levels and K = 8"):
        function.apply(value, *table, packed, 64)
    assert package.FlashDeformAttn is package.modules.flash_deform_attn.FlashDeformAttn
    assert isinstance(package.FlashDeformAttn(8, 2, 2, 3), accelops.nn.MSDeformAttn)


def test_mmcvs_boxes_name_what_they_lack(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(
        NotImplementedError, match=r"accelops runs mmcv._ext.nms on torchvision, which is missing; inst"
    ):
        _mmcv_ext.nms(torch.ones(1, 4), torch.ones(1), iou_threshold=0.5, offset=0)
    with pytest.raises(NotImplementedError, match="has no pool_mode 'max'; pass 'avg', or install the full mmcv"):
        _mmcv_ext.roi_align_forward(*torch.ones(5, 1), 2, 2, 1.0, 0, pool_mode=0, aligned=True)
