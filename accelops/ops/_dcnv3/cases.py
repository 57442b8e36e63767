import math
from collections.abc import Callable
from functools import partial

import numpy as np

from accelops.extend import Array, Case, Random, Shape, both_tiers

from .. import _sampling
from . import dcnv3, op, sampled_shape


def _tap_shape(case: Case) -> tuple[int, ...]:
    batch, channels, height, width = case.extent
    pixels = sampled_shape((batch, height, width, channels), case.options)[:3]
    return *pixels, case.options.groups, case.options.tap_count()


def _flat(*arrays: Array) -> list[Array]:
    return [array.reshape(*array.shape[:3], math.prod(array.shape[3:])) for array in arrays]


def _draw(case: Case, random: Random, sigma: float = 2.0) -> list[Array]:
    batch, channels, height, width = case.extent
    offset = random.normal((*_tap_shape(case), 2), sigma)
    if case.exact or case.large:  # The positions are then the same in float32 and float64.
        grid = 4 if case.exact else 4096
        offset = np.round(offset * grid) / grid
    input = random.data((batch, height, width, channels), case.exact)
    return _flat(input, offset, random.data(_tap_shape(case), case.exact))


def _draw_internimage(case: Case, random: Random) -> list[Array]:
    """The distributions of InternImage's own test."""
    batch, channels, height, width = case.extent
    mask = random.integers(_tap_shape(case), 1, 2**24)
    input, offset = random.uniform((batch, height, width, channels), 0, 0.01), random.uniform((*mask.shape, 2), 0, 10)
    return _flat(input, offset, mask / mask.sum(-1, keepdims=True))


def _draw_at(positions: Callable[[int], list[float]], case: Case, random: Random) -> list[Array]:
    """Send each coordinate to one of `positions(side)`."""
    input, _, mask = _draw(case, random)
    offsets = []
    for axis in 1, 0:
        choices = np.array(positions(case.extent[2 + axis]))
        targets = choices[random.integers(_tap_shape(case), 0, len(choices) - 1).astype(int)]
        anchors = case.options.anchors(axis, targets.shape[1 + axis]).numpy()
        offsets.append(targets - anchors - np.array(case.options.steps())[:, axis])
    return _flat(input, np.stack(offsets, -1), mask)


_edges, _wild = partial(_draw_at, _sampling.edges), partial(_draw_at, _sampling.wild)
_one_cell = partial(_draw_at, lambda side: [1.25, 1.5, 1.75])


def case(name: str, extent: Shape, draw: Callable[[Case, Random], list[Array]] = _draw, **options: object) -> Case:
    return Case.drawn(name, extent, op.parse(**options), draw)


ROWS = [
    case("internimage-stage1", (8, 64, 56, 56), groups=4).replace(large=True),
    case("internimage-stage3", (8, 256, 14, 14), groups=16).replace(large=True),
    case("detection", (1, 64, 200, 320), groups=4).replace(large=True),
]
ACCELERATOR_ROWS = [
    case("batch-512", (32, 64, 64, 64), groups=4).replace(large=True, on_cpu=False),
    case("depth-32", (4, 128, 56, 56), groups=4).replace(large=True, on_cpu=False),
]

_SCATTERING = [  # A GPU sums their input's gradient another way when it must repeat.
    case("plain", (2, 64, 9, 11), groups=4),
    case("edges", (2, 24, 5, 6), _edges, groups=3),
    case("non-finite-offsets", (2, 16, 5, 6), _wild, groups=2),
    case("collisions", (1, 8, 20, 24), _one_cell),
    case("many-scalars", (1, 17, 33, 32), kernel_size=1, padding=0),
]

CASES = [
    *both_tiers(
        *_SCATTERING,
        *(each.replace(name=f"{each.name}-deterministic", deterministic=True) for each in _SCATTERING),
        case("many-vectors", (1, 24, 65, 64), kernel_size=1, padding=0),
        case("deep-vectors", (1, 72, 6, 7)),
        case("many-tiles", (1, 4 * 65, 6, 6), groups=65),
        case("strided-tiles", (1, 24, 19, 37), stride=2, padding=2, dilation=2, remove_center=True),
        case("zero-offsets", (1, 32, 6, 7), partial(_draw, sigma=0), groups=2),
        case("far-offsets", (1, 16, 61, 23), partial(_draw, sigma=20)),
        case("wide", (1, 4, 2, 2500)),
        case("many-groups", (1, 3 * 67, 3, 4), groups=67),
        case("kernel5", (1, 60, 7, 8), kernel_size=5, padding=2, groups=2, remove_center=True),
        case("kernel1", (2, 71, 4, 5), kernel_size=1, padding=0),
        case("strided", (2, 12, 9, 10), stride=2, padding=2, dilation=2, groups=2, offset_scale=0.5),
        case("rectangular", (1, 10, 7, 9), kernel_size=(2, 4), stride=(1, 2), padding=(0, 3), dilation=(3, 1)),
        case("kernel-over-the-map", (1, 5, 2, 3), kernel_size=25, padding=12),
        case("one-pixel", (300, 4, 1, 1), partial(_draw, sigma=0.5)),
        case("one-row", (2, 9, 1, 13)),
        case("one-column", (2, 9, 13, 1)),
        case("empty-batch", (0, 8, 4, 5), groups=2),
        case("float32-offsets", (2, 32, 7, 9), groups=2).replace(mixed=True),
        case("channels-first", (2, 38, 6, 11), groups=2).replace(layout="permuted"),
        case("sliced", (2, 32, 6, 7), groups=2).replace(layout="sliced"),
        case("expanded", (3, 32, 6, 7), groups=2).replace(layout="expanded"),
        *ROWS,
        ROWS[1].replace(name="internimage-stage3-deterministic", deterministic=True),
    ),
    case("inexact-scale", (2, 16, 8, 40), groups=2, offset_scale=0.7),
    case("tiny-offsets", (2, 8, 6, 7), partial(_draw, sigma=1e-6)),
    *(
        case(
            f"internimage-g{groups}-d{depth}{'-no-center' * remove_center}",
            (2, groups * depth, 8, 8),
            _draw_internimage,
            groups=groups,
            offset_scale=2.0,
            remove_center=remove_center,
        )
        for groups in (2, 4)
        for depth in (1, 16, 30, 32, 64, 71, 1025)
        for remove_center in (False, True)
    ),
]
op.cases(CASES, through=lambda input, offset, mask, options: dcnv3(input, offset, mask, **options._asdict()))
