"""mmcv-lite's own Python on the stand-ins, beside torchvision's layers and mmcv's definitions in plain loops."""

import itertools
import math
from importlib import import_module

import pytest
import torch
from samples import leaves, results
from torch.testing import assert_close

import accelops

torchvision = pytest.importorskip("torchvision")
pytest.importorskip("mmcv")
#: These are fractional, partly outside, wholly outside, tiny, and inside out.
ROIS = [[0, 1.3, 0.6, 9.2, 7.7], [1, -4, -3, 6, 20], [1, 40, 2, 50, 5], [0, 3.2, 3.2, 3.3, 3.4], [1, 8, 8, 2, 9]]


@pytest.fixture
def ops(stand_ins):
    return import_module("mmcv.ops")


def assert_same_layer(theirs, ours, *inputs):
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    grad = torch.randn_like(theirs(*inputs))
    assert_close(results(ours, grad, inputs), results(theirs, grad, inputs), atol=1e-4, rtol=1e-4)


def test_our_layers_load_torchvisions_and_mmcvs(ops):
    x, offset, mask = torch.randn(2, 4, 5, 6), torch.randn(2, 36, 3, 3).round(), torch.rand(2, 18, 3, 3)
    sizes, given, predicting = (4, 6, 3, 2, 1, 1, 2), accelops.nn.DeformConv2d, accelops.nn.DeformConv2dPack
    assert_same_layer(torchvision.ops.DeformConv2d(*sizes), given(*sizes), x, offset, mask)
    assert_same_layer(ops.DeformConv2d(*sizes, 2), given(*sizes, bias=False, open_border=True), x, offset)
    assert_same_layer(ops.ModulatedDeformConv2d(*sizes, 2), given(*sizes, open_border=True), x, offset, mask)
    assert_same_layer(ops.DeformConv2dPack(*sizes, 2), predicting(*sizes, 2, bias=False, modulated=False), x)
    assert_same_layer(ops.ModulatedDeformConv2dPack(*sizes, 2), predicting(*sizes, 2), x)


def test_mmcvs_convolutions_get_second_gradients_any_batch_and_the_offsets_dtype(ops):
    x, offset, weight = (torch.randn(shape).double() for shape in [(3, 2, 3, 3), (3, 2, 3, 3), (1, 2, 1, 1)])
    options = 1, 0, 1, 1, 1, False, 2
    tensors = leaves([x, offset, weight])
    assert torch.autograd.gradgradcheck(lambda *x: ops.deform_conv2d(*x, *options), tensors, fast_mode=True)
    output = ops.modulated_deform_conv2d(x, offset.float(), offset[:, :1], weight)
    assert_close(output, torchvision.ops.deform_conv2d(x, offset, weight, mask=offset[:, :1]).float())


@pytest.mark.parametrize("offset", [0, 1])
def test_nms_adds_its_offset_to_every_side(ops, offset):
    corners, scores = torch.randint(6, (60, 2)).float(), torch.rand(60)
    boxes = torch.cat([corners, corners + torch.randint(1, 6, (60, 2))], 1)

    def overlap(a, b):
        shared = (a[2:].minimum(b[2:]) - a[:2].maximum(b[:2]) + offset).clamp(min=0).prod()
        return shared / ((a[2:] - a[:2] + offset).prod() + (b[2:] - b[:2] + offset).prod() - shared)

    kept = []
    for index in scores.argsort(descending=True).tolist():
        if not any(overlap(boxes[index], boxes[each]) > 0.2 for each in kept):
            kept.append(index)
    assert ops.nms(boxes, scores, 0.2, offset)[1].tolist() == kept
    assert ops.nms(boxes[:0], scores[:0], 0.2, offset)[1].tolist() == []


@pytest.mark.parametrize("aligned", [False, True])
def test_roi_align_is_mmcvs_own_path_through_torchvision(ops, aligned):
    x, rois, grad = torch.randn(2, 3, 6, 7), torch.tensor(ROIS[:4]), torch.randn(4, 3, 2, 3)
    ours, theirs = (ops.RoIAlign((2, 3), 0.7, 0, "avg", aligned, each) for each in (False, True))
    assert_close(results(lambda x: ours(x, rois), grad, [x]), results(lambda x: theirs(x, rois), grad, [x]))
    assert ours(x.bfloat16(), rois[:0]).shape == (0, 3, 2, 3)
    with pytest.raises(ValueError, match="rois names the sample 1; pass one from 0 to 0"):
        ours(x[:1], rois)


def pooled(x, roi, row, column):
    """One of 2 x 3 bins, at a scale of a half."""
    spans = []
    for first, last, index, bins in (roi[2], roi[4], row, 2), (roi[1], roi[3], column, 3):
        size = (last + 1 - first) / 2 / bins
        ends = math.floor(first / 2 + index * size), math.ceil(first / 2 + (index + 1) * size)
        spans.append(slice(*(max(end, 0) for end in ends)) if size > 0 else slice(0))
    pixels = x[roi[0], :, spans[0], spans[1]].flatten(1)
    return pixels.amax(1) if pixels.numel() else x.new_zeros(x.shape[1])


def test_roi_pool_does_not_round_its_boxes_as_torchvision_does(ops):
    x, rois, grad = torch.randn(2, 3, 6, 7), torch.tensor(ROIS), torch.randn(5, 3, 2, 3)

    def plain(x):
        bins = [pooled(x, *each) for each in itertools.product(ROIS, range(2), range(3))]
        return torch.stack(bins).view(5, 2, 3, 3).movedim(3, 1)

    assert_close(results(lambda x: ops.roi_pool(x, rois, (2, 3), 0.5), grad, [x]), results(plain, grad, [x]))
    assert not plain(x).equal(torchvision.ops.roi_pool(x, rois, (2, 3), 0.5))
    assert ops.roi_pool(x, rois[:0], 2).shape == (0, 3, 2, 2)
