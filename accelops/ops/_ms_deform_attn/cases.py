import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from accelops.extend import Array, Case, Pair, Random, Shape, both_tiers

from .. import _sampling
from . import Options, ms_deform_attn, op

Place = Callable[[Case, Random, Shape, int], Array]


def _as_called(value: Tensor, locations: Tensor, weights: Tensor, shapes: Tensor | None, options: Options) -> Tensor:
    points = options.points_per_level
    if shapes is not None and shapes.is_cpu:  # The public function would read them, and never take a device's path.
        return op(value, locations, weights, shapes, options)
    levels = options.levels() if shapes is None else shapes
    if len(set(points)) > 1:
        return ms_deform_attn(value, levels, locations, weights, points_per_level=points)
    by_level = len(points), points[0]
    return ms_deform_attn(value, levels, torch.unflatten(locations, 3, by_level), torch.unflatten(weights, 3, by_level))


def _anywhere(case: Case, random: Random, shape: Shape, side: int) -> Array:
    """A little past the edges too. Exact and large cases have positions that are the same in float32 and float64."""
    locations = random.uniform(shape, 0, 1) if case.large else random.uniform(shape, -0.3, 1.3)
    grid = max(4 * (side & -side), 8) if case.exact else 4096
    return np.round(locations * grid) / grid if case.exact or case.large else locations


def _at(positions: Callable[[int], list[float]], case: Case, random: Random, shape: Shape, side: int) -> Array:
    choices: Array = (np.array(positions(side)) + 0.5) / side
    return np.take(choices, random.integers(shape, 0, len(choices) - 1).astype(int))


def _draw(heads: int, levels: Sequence[Pair], place: Place, case: Case, random: Random) -> list[Array]:
    batch, depth, rows, columns = case.extent
    slots, points = (batch, rows * columns, heads), case.options.points_per_level
    locations = [
        np.stack([place(case, random, (*slots, count), side) for side in reversed(level)], -1)
        for level, count in zip(levels, points, strict=True)
    ]
    value = random.data((batch, sum(map(math.prod, levels)), heads, depth), case.exact)
    arrays = [value, np.concatenate(locations, 3), random.data((*slots, sum(points)), case.exact)]
    return arrays if case.options.spatial_shapes else [*arrays, np.array(levels)]


def case(
    name: str,
    sizes: Shape,
    levels: Sequence[Pair],
    points: int | Shape = 4,
    place: Place = _anywhere,
    on_device: bool = False,
) -> Case:
    """`sizes` is (N, Q, M, D). The Extent's channels are a head's, and its area is the queries."""
    batch, queries, heads, depth = sizes
    sides = () if on_device else [side for level in levels for side in level]
    options = op.parse([points] * len(levels) if isinstance(points, int) else points, sides)
    return Case.drawn(name, (batch, depth, queries, 1), options, partial(_draw, heads, levels, place))


ROWS = [
    case("rt-detr", (2, 300, 8, 32), [(80, 80), (40, 40), (20, 20)]).replace(large=True),
    case("mask2former", (2, 5376, 8, 32), [(64, 64), (32, 32), (16, 16)]).replace(large=True),
]

_PYRAMID, _POWERS = [(9, 11), (5, 6), (3, 3)], [(8, 4), (2, 2), (1, 4), (2, 1), (1, 1)]
_SCATTERING = [  # A GPU sums their value's gradient another way when it must repeat.
    case("plain", (2, 19, 2, 32), _PYRAMID),
    case("edges", (2, 30, 3, 8), _POWERS, 3, partial(_at, _sampling.edges)),
    case("non-finite-locations", (2, 20, 2, 8), _POWERS[:2], 3, partial(_at, _sampling.wild)),
    case("many-scalars", (1, 530, 2, 17), [(7, 5)], 1),
    case("shapes-on-the-device", (2, 7, 2, 16), _PYRAMID, (2, 3, 1), on_device=True),
]

CASES = both_tiers(
    *_SCATTERING,
    *(each.replace(name=f"{each.name}-deterministic", deterministic=True) for each in _SCATTERING),
    case("many-vectors", (1, 4100, 1, 24), [(4, 4)], 1),
    case("few-queries", (2, 3, 4, 16), [(20, 24), (10, 12)], (3, 6)),
    case("rectangular", (2, 11, 3, 5), [(3, 7), (4, 1)], (1, 2)),
    case("many-levels", (1, 3, 2, 4), [(1 + i % 3, 1 + i % 4) for i in range(37)], 1),
    case("many-levels-on-the-device", (1, 3, 2, 4), [(1 + i % 3, 2) for i in range(19)], 2, on_device=True),
    case("many-points", (1, 2, 1, 6), [(5, 6), (2, 3)], (401, 2)),
    case("many-heads", (1, 2, 67, 3), _PYRAMID[1:], 2),
    case("deep", (1, 3, 2, 1025), _PYRAMID[2:], 2),
    case("one-channel", (3, 5, 1, 1), _PYRAMID),
    case("wide", (1, 40, 1, 4), [(2, 2048)]).replace(mixed=True),
    case("large-batch", (130, 1, 1, 4), _PYRAMID[2:], 1),
    case("empty-batch", (0, 3, 2, 4), _PYRAMID),
    case("no-queries", (2, 0, 2, 4), _PYRAMID),
    case("float32-locations", (2, 9, 2, 16), _PYRAMID).replace(mixed=True),
    case("heads-first", (2, 9, 3, 19), _PYRAMID).replace(layout="permuted"),
    case("sliced", (2, 9, 2, 16), _PYRAMID, on_device=True).replace(layout="sliced"),
    case("expanded", (3, 9, 2, 16), _PYRAMID).replace(layout="expanded"),
    *ROWS,
)
op.cases(CASES, through=_as_called)
