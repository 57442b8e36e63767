from functools import partial

from torch import Tensor

from accelops.extend import Array, Case, Random, Shape, both_tiers

from . import Options, dynamic_conv1d, op


def _as_users_call(input: Tensor, weight: Tensor, options: Options) -> Tensor:
    if options.history or options.shared:
        return op(input, weight, options)  # The layers call it so.
    return dynamic_conv1d(input, weight, options.padding_l)


def _draw(taps: int, case: Case, random: Random) -> list[Array]:
    batch, depth, steps, heads = case.extent
    input = random.data((case.options.history + steps, batch, heads * depth), case.exact)
    return [input, random.data((*((1, 1) if case.options.shared else (steps, batch)), heads, taps), case.exact)]


def case(name: str, sizes: Shape, taps: int, **options: object) -> Case:
    """`sizes` is (T, B, C, H), and it is causal by default. The Extent's area is the steps by the heads."""
    steps, batch, channels, heads = sizes
    parsed = op.parse(**{"padding_l": taps - 1} | options)
    return Case.drawn(name, (batch, channels // heads, steps, heads), parsed, partial(_draw, taps))


ROWS = [
    case("wmt-k7", (64, 56, 1024, 16), 7).replace(large=True),
    case("wmt-k31", (64, 56, 1024, 16), 31).replace(large=True),
    case("lm-k63", (1024, 4, 1024, 16), 63).replace(large=True),
]

CASES = both_tiers(
    case("causal", (21, 3, 256, 4), 7),
    case("centred", (40, 2, 64, 2), 17, padding_l=8),
    case("look-ahead", (9, 2, 30, 2), 4, padding_l=0),
    case("one-tap", (5, 3, 24, 3), 1),
    case("one-step", (1, 5, 32, 2), 3, padding_l=1),
    case("kernel-over-the-sequence", (3, 2, 20, 2), 31, padding_l=12),
    case("long-kernel", (170, 1, 10, 2), 301, padding_l=140),
    case("long", (700, 1, 48, 3), 5),
    case("head-per-channel", (11, 2, 301, 301), 3),
    case("deep", (6, 1, 2 * 1031, 2), 5, padding_l=3),
    case("long-kernel-deep", (75, 2, 96, 2), 45, padding_l=30),
    case("wide-heads", (38, 1, 2 * 112, 2), 10, padding_l=6, history=3),
    case("narrow-heads", (13, 2, 8 * 37, 37), 8),
    case("many-heads", (2, 70, 128, 2), 3),
    case("many-elements", (40, 3, 141, 3), 2),
    case("empty-batch", (4, 0, 8, 2), 3),
    case("empty-sequence", (0, 2, 8, 2), 3),
    case("decoding-step", (1, 5, 128, 4), 7, history=6),
    case("decoding-chunk", (4, 2, 24, 3), 7, history=2),
    case("shared-no-new-step", (0, 2, 8, 2), 3, history=2, shared=True),
    case("shared", (150, 5, 72, 3), 7, padding_l=3, shared=True),
    case("shared-one-head", (11, 9, 16, 1), 12, padding_l=4, shared=True),
    case("shared-long-kernel", (20, 2, 6, 2), 150, history=135, shared=True),
    case("float32-weights", (9, 2, 32, 2), 5).replace(mixed=True),
    case("float32-weights-deep", (37, 1, 3 * 72, 3), 13, padding_l=3).replace(mixed=True),
    case("many-deep-heads", (3, 5, 13 * 136, 13), 2, history=3),
    case("time-last", (19, 2, 36, 2), 9, padding_l=4).replace(layout="permuted"),
    case("sliced", (10, 2, 32, 2), 9, padding_l=2).replace(layout="sliced"),
    case("expanded", (10, 3, 32, 2), 4).replace(layout="expanded"),
    *ROWS,
)
op.cases(CASES, through=_as_users_call)
