import math
from functools import partial

from torch import Tensor

from accelops.extend import Array, Case, Random, Shape, both_tiers

from .._convolution import is_channels_last
from .._fir import drawn_filter
from . import Options, op, upfirdn2d


def _as_users_call(x: Tensor, f: Tensor | None, options: Options) -> Tensor:
    if options.channels_last != is_channels_last(x):
        return op(x, f, options)  # The gradient rules call it so.
    return upfirdn2d(x, f, options.up, options.down, options.padding, options.flip_filter, options.gain)


def _draw(f: Shape | None, case: Case, random: Random) -> list[Array | None]:
    taps = drawn_filter(f, case, random)  # It comes first, so that it is the same for every extent.
    return [random.data(case.extent, case.exact), taps]


def case(name: str, extent: Shape, f: Shape | None = (4, 4), **options: object) -> Case:
    """Its filter is float32 beside half features, as in the models."""
    layout = options.pop("layout", "contiguous")
    parsed = op.parse(**{"channels_last": layout == "permuted"} | options)
    large = math.prod(extent) > 200_000
    return Case.drawn(name, extent, parsed, partial(_draw, f), layout=layout, large=large, mixed=True)


CASES = [
    *both_tiers(
        case("rectangular", (2, 3, 6, 7), (3, 5), up=(3, 2), down=(2, 1), padding=(4, -1, -2, 3), gain=0.5),
        case("plain", (2, 3, 17, 37), padding=1, gain=4),
        case("blur-padded", (1, 2, 70, 133), padding=2, flip_filter=True),
        case("blur-whole-vectors", (1, 2, 34, 261), padding=1),
        case("blur-small-planes", (3, 19, 5, 5), padding=1),
        case("up", (2, 3, 9, 35), up=2, padding=(2, 1, 2, 1), gain=4),
        case("up-odd", (1, 2, 37, 70), up=2, padding=(3, 2, 1, 0), flip_filter=True),
        case("down", (2, 3, 18, 70), down=2, padding=1),
        case("down-odd", (1, 2, 71, 139), down=2, padding=(2, 0, 3, 1), flip_filter=True),
        case("separable-up", (2, 3, 19, 41), (12,), up=2, padding=(6, 5, 6, 5), gain=4),
        case("separable-up-odd", (1, 2, 18, 66), (12,), up=2, padding=(5, 7, 7, 5)),
        case("separable-down", (1, 2, 79, 150), (12,), down=2, padding=-1, flip_filter=True),
        case("separable-both", (1, 2, 9, 13), (7,), up=(2, 3), down=(3, 2), padding=(5, 3), gain=-2),
        case("separable-blur", (1, 2, 12, 40), (9,), padding=4),
        case("row-filter", (1, 2, 5, 33), (1, 12), up=(2, 1), padding=(6, 5, 0, 0)),
        case("column-filter", (1, 2, 33, 9), (12, 1), down=(1, 2), padding=(0, 0, 5, 5)),
        case("large-filter", (1, 1, 7, 9), (17, 23), up=4, padding=(11, 8)),
        case("no-filter", (2, 2, 5, 9), None, up=(1, 2), down=(3, 1), padding=(1, -1, 0, 2), gain=2),
        case("sparse", (1, 2, 9, 11), (2, 3), up=(5, 3), down=(7, 4), padding=(9, 6)),
        case("all-padding", (1, 2, 3, 4), (2, 2), padding=(-6, 7, 5, -4)),
        case("one-pixel", (3, 5, 1, 1), up=2, padding=(2, 1, 2, 1)),
        case("very-wide", (1, 1, 3, 2100), padding=(1, 2)),
        case("many-planes", (5, 14, 4, 5), padding=1),
        case("empty-batch", (0, 3, 5, 6)),
        case("channels-last-blur", (2, 19, 9, 12), padding=(2, 1), layout="permuted"),
        case("channels-last-up", (2, 32, 5, 9), up=2, padding=(2, 1, 2, 1), gain=4, layout="permuted"),
        case("channels-last-blur-vectors", (2, 24, 11, 37), padding=(2, 1), layout="permuted"),
        case("channels-last-up-odd", (1, 8, 6, 35), up=2, padding=(3, 2, 1, 0), layout="permuted"),
        case("channels-last-down", (1, 72, 10, 19), down=2, padding=1, layout="permuted"),
        case("channels-last-separable", (2, 3, 11, 40), (12,), up=2, padding=(6, 5, 6, 5), layout="permuted"),
        case("channels-last-rectangular", (1, 16, 6, 7), (3, 5), up=(3, 2), down=(2, 3), padding=3, layout="permuted"),
        case("channels-last-many-samples", (66, 8, 4, 5), padding=1, layout="permuted"),
        case("sliced-to-channels-last", (2, 10, 7, 9), padding=1, layout="sliced", channels_last=True),
        case("expanded", (3, 4, 7, 9), down=2, padding=1, layout="expanded"),
        case("stylegan2-blur", (1, 16, 257, 257), padding=1, gain=4),
        case("stylegan2-down-nhwc", (1, 64, 128, 128), down=2, padding=1, layout="permuted"),
        case("augment", (1, 3, 300, 300), (12,), up=2, padding=(6, 5, 6, 5), gain=4),
    ),
    case("half-filter", (1, 2, 8, 9), padding=1, gain=0.7).replace(mixed=False),
]
op.cases(CASES, through=_as_users_call)
