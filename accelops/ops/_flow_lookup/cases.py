from collections.abc import Callable
from functools import partial

import numpy as np

from accelops.extend import Array, Case, Extent, Pair, Random, Shape, both_tiers

from .. import _flows, _sampling
from . import flow_lookup, op

Flow = Callable[[Extent, Random], Array]


def _draw(flow: Flow, second: Pair | None, case: Case, random: Random) -> list[Array]:
    batch, channels, height, width = case.extent
    coords = _flows.pixels(case.extent) + flow(case.extent, random)
    if case.exact:
        coords = np.round(coords * 2) / 2
    fmap1 = random.data(case.extent, case.exact)
    return [fmap1, random.data((batch, channels, *(second or (height, width))), case.exact), coords]


def case(name: str, extent: Shape, flow: Flow = _flows.rough, second: Pair | None = None, **options: object) -> Case:
    """`second` is the size of `fmap2`, if that is not `fmap1`'s."""
    return Case.drawn(name, extent, op.parse(**options), partial(_draw, flow, second))


def _window_edges(side: int) -> list[float]:
    """Some sample of a window of radius 1 is then at an end of the axis."""
    return [-2.5, -2, -1, -0.5, 0, side - 1, side - 0.5, side, side + 1]


def _far_apart(side: int) -> list[float]:
    """Neighbouring pixels then share few cells."""
    return [4, 15.5, 27, side - 3.5]


_gentle = partial(_flows.smooth, sigma=3)
ROWS = [
    case("sintel", (1, 256, 55, 128), _flows.smooth).replace(large=True, mixed=True),
    case("720p", (1, 256, 90, 160), _flows.smooth).replace(large=True, mixed=True),
]

_SCATTERING = [  # A GPU sums their second map's gradient another way when it must repeat.
    case("plain", (2, 16, 7, 9), _gentle, num_levels=2, radius=2),
    case("collisions", (1, 4, 10, 12), partial(_flows.towards, lambda side: [1, 1.5]), num_levels=2, radius=1),
    case("window-over-the-map", (1, 1, 2, 3), second=(12, 11), num_levels=2, radius=9),
    case("one-pixel", (70, 4, 1, 1), partial(_flows.rough, sigma=0.5), num_levels=1, radius=1),
]

# The root of an exact case's channels is a power of two, and so is each level's weight.
CASES = [
    *both_tiers(
        *_SCATTERING,
        *(each.replace(name=f"{each.name}-deterministic", deterministic=True) for each in _SCATTERING),
        case("raft", (1, 64, 9, 18), _gentle, num_levels=3),
        case("rough", (1, 16, 12, 11), partial(_flows.rough, sigma=6), num_levels=2, radius=3),
        case("edges", (2, 4, 5, 6), partial(_flows.towards, _window_edges), num_levels=2, radius=1),
        case("non-finite-coords", (2, 4, 5, 6), partial(_flows.towards, _sampling.wild), num_levels=2, radius=1),
        case("whole-pixels", (1, 4, 6, 7), partial(_flows.rough, sigma=0), num_levels=1, radius=1),
        case("other-size", (2, 4, 3, 5), second=(9, 7), num_levels=3, radius=0),
        case("far-apart", (1, 16, 4, 5), partial(_flows.towards, _far_apart), second=(48, 50), num_levels=2),
        case("all-lanes", (1, 256, 2, 3), num_levels=1, radius=1),
        case("empty-batch", (0, 4, 4, 5), num_levels=2),
        case("float32-coords", (1, 16, 6, 7), num_levels=2, radius=1).replace(mixed=True),
        case("channels-last", (2, 16, 5, 6), num_levels=2, radius=1).replace(layout="permuted"),
        case("expanded", (3, 4, 5, 6), num_levels=2, radius=1).replace(layout="expanded"),
    ),
    case("four-levels", (1, 37, 8, 17), _gentle),
    case("deep", (1, 259, 3, 5), num_levels=2, radius=1),
    case("deep-vectors", (1, 268, 2, 3), num_levels=1, radius=0).replace(deterministic=True),
    case("wide", (1, 3, 1, 600), num_levels=1, radius=1).replace(mixed=True),
    ROWS[0],
]
op.cases(CASES, through=lambda fmap1, fmap2, coords, options: flow_lookup(fmap1, fmap2, coords, **options._asdict()))
