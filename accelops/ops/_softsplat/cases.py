from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from accelops.extend import Array, Case, Extent, Random, Shape, both_tiers

from .. import _flows, _sampling
from .._convolution import is_channels_last
from . import Options, op, softsplat

Flow = Callable[[Extent, Random], Array]


def _as_users_call(input: Tensor, flow: Tensor, metric: Tensor | None, options: Options) -> Tensor:
    if options.channels_last != is_channels_last(input):
        return op(input, flow, metric, options)
    return softsplat(input, flow, metric, options.mode, options.eps)


def _draw(flow: Flow, metrics: tuple[float, float], case: Case, random: Random) -> list[Array | None]:
    batch, _, height, width = case.extent
    drawn = flow(case.extent, random)
    return [
        random.data(case.extent, case.exact),
        np.round(drawn * 4) / 4 if case.exact else drawn,
        random.uniform((batch, 1, height, width), *metrics) if case.options.has_metric else None,
    ]


def case(
    name: str, extent: Shape, flow: Flow = _flows.rough, metrics: tuple[float, float] = (-2, 2), **options: object
) -> Case:
    """`metrics` is the range of the metric."""
    drawn = Case.drawn(name, extent, op.parse(**options), partial(_draw, flow, metrics))
    return drawn.replace(layout="permuted") if options.get("channels_last") else drawn


def _summed_too(*cases: Case) -> list[Case]:
    """Only a plain sum has an exact result."""
    return [
        twin.replace(options=twin.options._replace(mode="sum")) if twin.exact else twin for twin in both_tiers(*cases)
    ]


ROWS = [
    case("360p", (1, 64, 360, 640), _flows.smooth).replace(large=True),
    case("180p", (1, 96, 180, 320), _flows.smooth).replace(large=True),
]

_SCATTERING = [  # A GPU sums them another way when it must repeat.
    case("plain", (2, 19, 9, 11)),
    case("edges", (2, 3, 5, 6), partial(_flows.towards, _sampling.edges)),
    case("non-finite-flow", (2, 8, 5, 6), partial(_flows.towards, _sampling.wild)),
    case("collisions", (1, 4, 20, 24), partial(_flows.towards, lambda side: [1.25, 1.5, 1.75])),
    case("channels-last", (2, 24, 5, 6), channels_last=True),
    case("one-pixel", (70, 2, 1, 1), partial(_flows.rough, sigma=0.5)),
]

CASES = [
    *_summed_too(
        *_SCATTERING,
        *(each.replace(name=f"{each.name}-deterministic", deterministic=True) for each in _SCATTERING),
        case("smooth", (1, 33, 20, 40), _flows.smooth),
        case("far", (1, 5, 61, 23), partial(_flows.rough, sigma=20)),
        case("tiles", (1, 3, 36, 70), partial(_flows.rough, sigma=6)),
        case("deep", (1, 133, 2, 17)),
        case("one-row", (2, 1, 1, 13)),
        case("one-column", (2, 9, 13, 1)),
        case("empty-batch", (0, 4, 4, 5)),
        case("float32-flow", (1, 16, 6, 7)).replace(mixed=True),
        case("channels-last-rgb", (2, 3, 4, 19), channels_last=True),
        case("expanded", (3, 4, 5, 6)).replace(layout="expanded"),
    ),
    case("sum", (2, 5, 6, 7), mode="sum"),
    case("avg", (2, 5, 6, 7), mode="avg"),
    case("linear", (2, 5, 6, 7), metrics=(0.1, 2), mode="linear"),
    case("zero-flow", (1, 4, 5, 6), partial(_flows.rough, sigma=0)),
    case("wide", (1, 2, 2, 1500)).replace(mixed=True),
    # The sums of these metrics lie on both sides of 1e-7, and some are zero.
    *(case(f"faint-{eps}", (2, 3, 6, 7), metrics=(-18, -13), eps=eps) for eps in ("addeps", "zeroeps", "clipeps")),
    ROWS[1],
]
op.cases(CASES, through=_as_users_call)
