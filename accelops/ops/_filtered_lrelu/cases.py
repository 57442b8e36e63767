import math
from functools import partial

from torch import Tensor

from accelops.extend import Case, Random, Shape, both_tiers

from .. import _signs
from .._convolution import is_channels_last
from .._fir import drawn_filter
from . import Options, filtered_lrelu, op


def _as_users_call(
    x: Tensor, fu: Tensor | None, fd: Tensor | None, b: Tensor | None, fixed_signs: Tensor | None, options: Options
) -> object:
    if fixed_signs is not None or options.channels_last != is_channels_last(x):
        return op(x, fu, fd, b, fixed_signs, options)  # The gradient rules call it so.
    up, down, padding, gain, slope, clamp, flip_filter, _ = options
    return filtered_lrelu(x, fu, fd, b, up, down, padding, gain, slope, clamp, flip_filter)


def _draw(fu: Shape | None, fd: Shape | None, bias: bool, fixed: bool, case: Case, random: Random) -> list[object]:
    filters = [drawn_filter(shape, case, random) for shape in (fu, fd)]  # They are the same for every extent.
    x = random.data(case.extent, case.exact)
    b = random.data((case.extent.channels,), case.exact) if bias else None
    fine = case.options.fine_shape(case.extent, fu, fd)
    return [x, *filters, b, _signs.drawn(_signs.shape_for(fine[:3], fine[3]), random) if fixed else None]


def case(
    name: str,
    extent: Shape,
    fu: Shape | None = (12,),
    fd: Shape | None = (12,),
    bias: bool = True,
    fixed: bool = False,
    **options: object,
) -> Case:
    """By default it is a layer of StyleGAN3-T, with numbers that keep an exact case exact and often reach the clamp."""
    layout = options.pop("layout", "contiguous")
    usual = {"up": 2, "down": 2, "padding": (9, 8, 9, 8), "gain": 0.5, "slope": 0.25, "clamp": 4}
    parsed = op.parse(**usual | {"channels_last": layout == "permuted"} | options)
    draw = partial(_draw, fu, fd, bias, fixed)
    return Case.drawn(name, extent, parsed, draw, layout=layout, large=math.prod(extent) > 100_000, mixed=True)


RADIAL = 12, 12
CASES = [
    *both_tiers(
        case("rectangular", (2, 3, 6, 7), (3, 4), (2, 3), down=3, padding=(2, 1, -1, 3), flip_filter=True, clamp=2),
        case("plain", (2, 2, 13, 21)),
        case("t-up2-tiles", (1, 1, 70, 150), padding=(10, 9, 8, 11), flip_filter=True),
        case("t-up2-relu", (1, 1, 9, 12), slope=0),
        case("t-up4", (1, 2, 20, 45), (24,), up=4, padding=(-6, -9, -6, -9), clamp=16),
        case("t-up4-shifted", (1, 1, 38, 17), (24,), up=4, padding=(-3, 2, 8, -5), clamp=None),
        case("r-up2", (1, 2, 37, 70), fd=RADIAL, padding=(11, 10, 11, 10)),
        case("r-up4", (1, 1, 14, 23), (24,), RADIAL, up=4, padding=(-2, -5, -3, -4), flip_filter=True, clamp=16),
        case("to-rgb", (2, 3, 9, 37), None, None, up=1, down=1, padding=0, gain=1, slope=1, clamp=2),
        case("to-rgb-vectors", (3, 5, 20, 40), (1, 1), (1,), up=1, down=1, padding=0, clamp=1),
        case("only-up", (1, 2, 7, 19), (8,), None, down=1, padding=(4, 3, 4, 3)),
        case("only-down", (1, 2, 17, 39), None, (6,), up=1, padding=(3, -1), clamp=1),
        case("radial-up", (1, 2, 9, 12), (6, 6), (8,), padding=(5, 6), bias=False),
        case("odd-factors", (1, 2, 8, 11), (7,), (9,), up=3, down=5, padding=(6, 7), slope=2, clamp=8),
        case("sparse", (1, 2, 6, 9), (2,), (1, 2), up=3, down=4, padding=2, slope=0),
        case("long-filters", (1, 1, 12, 14), (50,), (35,), up=4, down=4, padding=20, gain=1 / 16),
        case("all-padding", (1, 2, 3, 4), (2,), (2,), padding=(-9, 9, 7, -7)),
        case("one-pixel", (3, 5, 1, 1), padding=(11, 10, 11, 10)),
        case("very-wide", (1, 1, 2, 1100), padding=(9, 8, 10, 9)),
        case("many-planes", (2, 33, 2, 3), padding=(11, 10, 11, 10)),
        case("to-rgb-many-planes", (22, 3, 3, 5), None, None, up=1, down=1, padding=0),
        case("empty-batch", (0, 3, 8, 8)),
        case("channels-last", (2, 19, 9, 12), layout="permuted"),
        case("channels-last-radial", (1, 8, 7, 20), fd=RADIAL, layout="permuted"),
        case("sliced-to-channels-last", (2, 3, 7, 9), layout="sliced", channels_last=True),
        case("expanded", (3, 2, 7, 9), layout="expanded"),
        case("fixed-signs", (1, 2, 35, 43), fixed=True),
        case("fixed-signs-up4", (1, 1, 9, 21), (24,), RADIAL, bias=False, fixed=True, up=4, padding=3),
        case("fixed-signs-rectangular", (2, 2, 6, 7), (3, 4), (2, 3), fixed=True, down=3, padding=2),
        case("stylegan3-t", (1, 8, 150, 150)),
        case("stylegan3-r", (1, 2, 276, 276), fd=RADIAL, padding=(11, 10, 11, 10)),
    ),
    case("half-filters", (1, 2, 9, 11), gain=math.sqrt(2), slope=0.2, clamp=5.5).replace(mixed=False),
    case("t-up2-spoiled", (1, 2, 30, 33), clamp=None).replace(spoiled="x"),
    case("unclamped-spoiled-b", (1, 6, 5, 6), (2,), None, padding=0, clamp=None).replace(spoiled="b"),
    case("unclamped-spoiled-x", (1, 2, 5, 6), None, None, up=1, down=1, padding=0, clamp=None).replace(spoiled="x"),
]
op.cases(CASES, through=_as_users_call)
