from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from accelops.extend import Array, Case, IntOrPair, Pair, Random, Shape, both_tiers, pair

from .. import _sampling
from .._convolution import gives_channels_last
from .._window import window_output
from . import Options, deform_conv2d, op

Offsets = Callable[[Case, Random, Array], Array]


class _Layer(NamedTuple):
    outputs: int | None  # None stands for as many as there are inputs.
    kernel_size: Pair
    groups: int
    offset_groups: int
    bias: bool
    mask: bool


def _normal(case: Case, random: Random, anchors: Array, sigma: float = 2.0) -> Array:
    offset = random.normal(anchors.shape, sigma)
    return np.round(offset * 4) / 4 if case.exact else offset


def _towards(positions: Callable[[int], list[float]], case: Case, random: Random, anchors: Array) -> Array:
    """Send each coordinate to one of `positions(side)`."""
    targets = []
    for side in case.extent[2:]:
        choices = np.array(positions(side))
        targets.append(choices[random.indices(anchors[:, :, :, 0].shape, len(choices))])
    return np.asarray(np.stack(targets, 3) - anchors)


def _draw(layer: _Layer, offsets: Offsets, case: Case, random: Random) -> list[Array | None]:
    batch, channels, height, width = case.extent
    options: Options = case.options
    size, taps = window_output(height, width, layer.kernel_size, options), layer.kernel_size[0] * layer.kernel_size[1]
    steps = np.indices(layer.kernel_size).reshape(2, taps).T * options.dilation - options.padding
    grid = np.indices(size) * np.reshape(options.stride, (2, 1, 1)) + steps[..., None, None]
    anchors = np.broadcast_to(grid.astype(np.float64), (batch, layer.offset_groups, *grid.shape))
    outputs = layer.outputs or channels
    return [
        random.data(case.extent, case.exact),
        offsets(case, random, anchors).reshape(batch, layer.offset_groups * taps * 2, *size),
        random.data((outputs, channels // layer.groups, *layer.kernel_size), case.exact),
        random.data((outputs,), case.exact) if layer.bias else None,
        random.data((batch, layer.offset_groups * taps, *size), case.exact) if layer.mask else None,
    ]


def case(
    name: str,
    extent: Shape,
    outputs: int | None = None,
    offsets: Offsets = _normal,
    *,
    kernel_size: IntOrPair = 3,
    groups: int = 1,
    offset_groups: int = 1,
    bias: bool = True,
    mask: bool = True,
    padding: IntOrPair = 1,
    **options: object,
) -> Case:
    layer = _Layer(outputs, pair("kernel_size", kernel_size), groups, offset_groups, bias, mask)
    drawn = Case.drawn(name, extent, op.parse(padding=padding, **options), partial(_draw, layer, offsets))
    return drawn.replace(layout="permuted") if options.get("channels_last") else drawn


_edges, _wild = partial(_towards, _sampling.edges), partial(_towards, _sampling.wild)
ROWS = [
    case("edvr", (1, 64, 180, 320), offset_groups=8).replace(large=True),
    case("centernet", (4, 64, 128, 128)).replace(large=True),
    case("resnet", (2, 256, 50, 84)).replace(large=True),
]

_SCATTERING = [  # A GPU sums their input's gradient another way when it must repeat.
    case("plain", (2, 16, 7, 9), 6, offset_groups=2),
    case("edges", (2, 6, 5, 6), 3, _edges, offset_groups=3),
    case("collisions", (1, 8, 10, 12), 2, partial(_towards, lambda side: [1.25, 1.5, 1.75])),
    case("odd-depth", (1, 3, 5, 5), 2, mask=False),
    case("one-pixel", (70, 8, 1, 1), 2, partial(_normal, sigma=0.5)),
]

CASES = [
    *both_tiers(
        *_SCATTERING,
        *(each.replace(name=f"{each.name}-deterministic", deterministic=True) for each in _SCATTERING),
        case("open-edges", (2, 8, 5, 6), 3, _edges, open_border=True),
        case("non-finite-offsets", (2, 8, 5, 6), 3, _wild, offset_groups=2),
        case("zero-offsets", (1, 32, 5, 6), 4, partial(_normal, sigma=0)),
        case("far-offsets", (1, 8, 31, 13), 2, partial(_normal, sigma=12)),
        case("dcnv1", (2, 71, 4, 5), 5, bias=False, mask=False),
        case("grouped", (2, 12, 6, 7), 6, groups=3, offset_groups=2),
        case("depthwise", (1, 5, 6, 7), groups=5, offset_groups=5),
        case("depthwise-shared-offsets", (1, 4, 3, 5), groups=4),
        case("strided", (2, 4, 9, 10), 3, stride=(2, 1), padding=(2, 0), dilation=(3, 2)),
        case("rectangular", (1, 3, 7, 9), 2, kernel_size=(2, 4), stride=(1, 2), padding=(0, 3)),
        case("kernel1", (2, 24, 4, 5), 3, kernel_size=1, padding=0),
        case("kernel-over-the-map", (1, 2, 2, 3), 2, kernel_size=11, padding=5),
        case(  # This is the only kind of call that torch_npu's fused kernel takes.
            "one-deep-group",
            (2, 64, 5, 6),
            4,
            kernel_size=(3, 2),
            groups=2,
            stride=(1, 2),
            padding=(1, 2),
            dilation=(1, 2),
            open_border=True,
        ),
        case("long-rows", (1, 8, 2, 90), 2, kernel_size=(1, 2), padding=0),
        case("empty-batch", (0, 4, 4, 5)),
        case("float32-offsets", (1, 16, 6, 7), 4, offset_groups=2).replace(mixed=True),
        case("channels-last", (2, 16, 5, 6), 4, offset_groups=2, channels_last=True),
        case("expanded", (3, 8, 5, 6), 3).replace(layout="expanded"),
    ),
    case("tiny-offsets", (1, 4, 6, 7), 2, partial(_normal, sigma=1e-6)),
    case("wide", (1, 2, 1, 1500), 1).replace(mixed=True),
    ROWS[2],
]


def _as_users_call(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, options: Options
) -> Tensor:
    stride, padding, dilation, channels_last, open_border = options
    if channels_last != gives_channels_last(input, weight):
        return op(input, offset, weight, bias, mask, options)
    return deform_conv2d(input, offset, weight, bias, stride, padding, dilation, mask, open_border=open_border)


op.cases(CASES, through=_as_users_call)
