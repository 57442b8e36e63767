from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import Peer

from .._counted import a_corner
from .._peers import compiled, for_grid_sample
from . import Options, deform_conv2d, op
from .cases import ROWS, case


def _grid_sample(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, options: Options
) -> Tensor:
    (batch, channels, height, width), (outputs, depth, kh, kw) = input.shape, weight.shape
    _, _, rows, columns = offset.shape
    offset_groups, groups = offset.shape[1] // (2 * kh * kw), channels // depth
    planes = for_grid_sample(input.reshape(batch * offset_groups, -1, height, width))
    pairs = offset.reshape(batch * offset_groups, kh, kw, 2, rows, columns).to(planes.dtype)
    places = []
    for axis, side in (1, width), (0, height):
        taps = torch.arange(weight.shape[2 + axis], device=input.device).view(-1, *[1] * (3 - axis))
        pixels = torch.arange(offset.shape[2 + axis], device=input.device).view(-1, *[1] * (1 - axis))
        anchors = taps * options.dilation[axis] + pixels * options.stride[axis] - options.padding[axis]
        places.append(torch.add((2 * anchors.to(planes.dtype) + 1) / side - 1, pairs[:, :, :, axis], alpha=2 / side))
    grid = torch.stack(places, 5).view(batch * offset_groups, kh * kw, rows * columns, 2)
    samples = F.grid_sample(planes, grid, align_corners=False)
    if mask is not None:
        samples = samples * mask.reshape(batch * offset_groups, 1, kh * kw, rows * columns)
    filters = weight.reshape(groups, outputs // groups, -1)
    output = filters @ samples.to(input.dtype).reshape(batch, groups, -1, rows * columns)
    output = output.view(batch, outputs, rows, columns)
    return output if bias is None else output + bias[:, None, None]


def _torchvision(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, options: Options
) -> Tensor:
    output: Tensor = import_module("torchvision.ops").deform_conv2d(input, offset, weight, bias, *options[:3], mask)
    return output


PEERS = [
    Peer("grid_sample", _grid_sample),
    Peer("compiled grid_sample", compiled(_grid_sample)),
    Peer("torchvision", _torchvision, requires="torchvision"),
]
TINY = case("tiny", (1, 4, 8, 8), bias=False, mask=False)
op.benchmark(ROWS, PEERS, tiny=(TINY, partial(deform_conv2d, padding=1)))
op.suite.count_only(a_corner)
