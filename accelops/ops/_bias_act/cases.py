import math
from functools import partial

from torch import Tensor

from accelops.extend import Case, Extent, Random, Shape, both_tiers

from .. import _signs
from .._convolution import is_channels_last
from . import Options, bias_act, op
from .activations import SMOOTH


def _as_users_call(x: Tensor, b: Tensor | None, fixed_signs: Tensor | None, options: Options) -> object:
    if fixed_signs is not None or options.derivative or options.channels_last != is_channels_last(x):
        return op(x, b, fixed_signs, options)  # The gradient rules call it so.
    return bias_act(x, b, options.dim, options.act, options.alpha, options.gain, options.clamp)


def _draw(shape: Shape | None, bias: bool, fixed: bool, case: Case, random: Random) -> list[object]:
    """A smooth activation gets numbers that reach into its flat ends."""
    shape = shape or case.extent
    x = random.data(shape, case.exact) * (6 if case.options.act in SMOOTH else 1)
    b = random.data((shape[case.options.dim],), case.exact) if bias else None
    return [x, b, _signs.drawn(_signs.shape_for((), x.size), random) if fixed else None]


def case(name: str, shape: Shape, bias: bool = True, fixed: bool = False, **options: object) -> Case:
    layout = options.pop("layout", "contiguous")
    parsed = op.parse(**{"channels_last": layout == "permuted", "act": "lrelu", "alpha": 0.25} | options)
    is_a_map = len(shape) == 4
    extent = shape if is_a_map else Extent(1, 1, 1, math.prod(shape))
    draw = partial(_draw, None if is_a_map else shape, bias, fixed)
    return Case.drawn(name, extent, parsed, draw, layout=layout, large=math.prod(shape) > 200_000)


_MAP = 2, 5, 7, 9
CASES = [
    *both_tiers(
        case("plain", _MAP, gain=2, clamp=2),
        case("relu", (2, 3, 8, 16), act="relu", gain=0.5, clamp=1),
        case("linear", _MAP, act="linear", gain=-2),
        case("linear-clamped", (2, 3, 9, 33), act="linear", clamp=1),
        case("negative-slope", _MAP, alpha=-2, clamp=2),
        case("no-bias", (3, 4, 5, 7), bias=False, clamp=1),
        case("one-axis", (37,), dim=0),
        case("features", (9, 131), clamp=2),
        case("features-whole-vectors", (33, 64)),
        case("last-axis", (3, 5, 3), dim=-1, clamp=2),
        case("first-axis", (7, 2, 9), dim=0),
        case("five-axes", (2, 3, 4, 5, 3), dim=3, clamp=2),
        case("long-planes", (2, 2, 67, 131), clamp=2),
        case("odd-planes-whole-vectors", (4, 2, 17, 19), clamp=2),
        case("whole-planes", (3, 5, 16, 24), clamp=2),
        case("many-channels", (2, 2100, 1, 2)),
        case("one-element", (1, 1, 1, 1)),
        case("empty-batch", (0, 3, 4, 5)),
        case("channels-last", (2, 19, 5, 7), clamp=2, layout="permuted"),
        case("channels-last-whole-vectors", (3, 64, 9, 11), act="relu", layout="permuted"),
        case("channels-last-rgb", (2, 3, 33, 47), act="linear", clamp=2, layout="permuted"),
        case("channels-last-along-rows", _MAP, dim=2, clamp=2, layout="permuted"),
        case("sliced-to-channels-last", _MAP, clamp=2, layout="sliced", channels_last=True),
        case("contiguous-to-channels-last", (2, 70, 5, 15), clamp=2, channels_last=True),
        case("channels-last-to-contiguous", (2, 19, 7, 11), clamp=2, layout="permuted", channels_last=False),
        case("expanded", (3, 4, 5, 8), layout="expanded"),
        case("fixed-signs", (2, 5, 9, 13), fixed=True, gain=2, clamp=2),
        case("fixed-signs-channels-last", (2, 16, 5, 7), bias=False, fixed=True, layout="permuted"),
        case("fixed-signs-odd-planes", (1, 8, 17, 19), fixed=True, clamp=2),
        case("stylegan2", (2, 32, 128, 128), gain=2, clamp=256),
        case("stylegan2-nhwc", (2, 512, 32, 32), gain=2, clamp=256, layout="permuted"),
    ),
    case("float32-bias", _MAP, alpha=0.2, gain=math.sqrt(2), clamp=1.5).replace(mixed=True),
    *(case(act, _MAP, act=act, gain=1.3, clamp=1.1) for act in SMOOTH),
    *(case(f"{act}-unclamped", (2, 16, 3, 5), act=act, layout="permuted") for act in SMOOTH),
    case("many-planes", (3, 47, 19, 27)),
    case("swish-odd-planes", (1, 3, 17, 19), act="swish"),
    case("tanh-odd-planes", (2, 4, 17, 19), act="tanh"),
    *(case(f"{act}-derivative", _MAP, act=act, gain=1.3, clamp=1.1, derivative=True) for act in SMOOTH),
    *(case(f"{act}-spoiled", _MAP, act=act).replace(spoiled="x") for act in ("relu", "lrelu", *SMOOTH)),
    case("unclamped-spoiled-b", _MAP).replace(spoiled="b"),
    case("swish-derivatives", (2, 3, 4), act="swish", gain=1.3, clamp=2).replace(derivatives=True),
]
op.cases(CASES, through=_as_users_call)
