import math
from functools import partial

from torch import Tensor

from accelops.extend import Array, Case, IntOrPair, Pair, Random, Shape, both_tiers, pair

from .. import _convolution
from . import Options, depthwise_conv2d, op


def _as_users_call(input: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    if options.channels_last != _convolution.gives_channels_last(input, weight):
        return op(input, weight, bias, options)  # The gradient rules call it so.
    return depthwise_conv2d(input, weight, bias, options.stride, options.padding, options.dilation)


def _draw(kernel: Pair, multiplier: int, bias: bool, case: Case, random: Random) -> list[Array]:
    outputs = case.extent.channels * multiplier
    shapes = [case.extent, (outputs, 1, *kernel), (outputs,)]
    return [random.data(shape, case.exact) for shape in shapes[: 2 + bias]]


def case(
    name: str, extent: Shape, kernel_size: IntOrPair = 3, multiplier: int = 1, bias: bool = True, **options: object
) -> Case:
    layout = options.pop("layout", "contiguous")
    parsed = op.parse(**{"channels_last": layout == "permuted"} | options)
    draw = partial(_draw, pair("kernel_size", kernel_size), multiplier, bias)
    large, private_formats = math.prod(extent) > 200_000, name in ("plain", "strided") or name.endswith("-bias")
    return Case.drawn(name, extent, parsed, draw, layout=layout, large=large, private_formats=private_formats)


MOBILE = {  # Each is 3x3, and has its extent, stride and padding.
    "mobilenet-112": ((32, 32, 112, 112), 1, 0),
    "shufflenet-14": ((128, 232, 14, 14), 2, 1),
    "shufflenet-7": ((128, 232, 7, 7), 1, 1),
    "shufflenet-56": ((128, 24, 56, 56), 2, 1),
}
_SMALL_MOBILE = {f"mobilenet-12-pad{padding}": ((32, 32, 12, 12), 1, padding) for padding in (0, 1)}

CASES = [
    *both_tiers(
        case("plain", (2, 19, 9, 17), padding=1),
        case("strided", (2, 24, 8, 8), stride=2, padding=1, bias=False),
        case("small-maps", (9, 17, 5, 3), padding=1),
        case("small-planes", (2, 35, 7, 7), padding=1),
        case("small-planes-strided", (2, 21, 14, 13), stride=2, padding=(1, 2)),
        case("one-pixel", (3, 5, 1, 1), padding=1),
        case("pointwise", (2, 9, 7, 8), 1, stride=(2, 3), padding=(1, 0)),
        case("multiplier", (2, 11, 6, 9), multiplier=3, padding=1),
        case("one-channel", (2, 1, 9, 17), 5, multiplier=2, padding=2),
        case("dilated", (1, 8, 13, 18), dilation=(2, 6), stride=(2, 4), padding=(2, 6)),
        case("rectangular", (2, 3, 9, 14), (2, 5), 2, stride=(3, 2), padding=(4, 0), dilation=(2, 1)),
        case("large-kernel", (1, 9, 15, 31), (11, 15), padding=(5, 7)),
        case("kernel-over-the-map", (1, 5, 2, 3), 9, padding=4),
        case("far-taps", (1, 2, 5, 6), dilation=(150, 170), padding=(150, 170)),
        case("wide-unpadded", (2, 3, 9, 43), bias=False),
        case("wide-strided", (2, 2, 45, 83), stride=2, padding=1),
        case("wide-strided-even", (1, 3, 8, 64), stride=2, padding=(0, 1)),
        case("wide-strided-unpadded", (1, 3, 7, 60), stride=2, padding=(1, 0)),
        case("wide-dilated", (1, 3, 5, 301), dilation=2, padding=1),
        case("wide", (1, 3, 4, 301), padding=1),
        case("tall", (1, 8, 150, 29), stride=(2, 1), padding=1),
        case("5x5", (3, 7, 14, 13), 5, padding=2),
        case("5x5-strided", (2, 5, 17, 14), 5, stride=2, padding=(2, 1)),
        case("7x7", (2, 6, 14, 14), 7, padding=3),
        case("large-map", (1, 2, 131, 70), padding=(1, 2)),
        case("large-map-strided", (1, 2, 150, 71), stride=2, padding=1),
        case("large-map-9x9", (1, 1, 70, 92), 9, padding=4),
        case("very-wide", (1, 1, 8, 1500), padding=1),
        case("many-planes", (2, 70, 5, 4), (1, 9), padding=(0, 4)),
        case("empty-batch", (0, 4, 5, 6)),
        case("channels-last", (2, 43, 9, 17), 7, padding=3, layout="permuted"),
        case("channels-last-whole-vectors", (2, 32, 9, 8), (7, 5), stride=(1, 2), padding=(3, 1), layout="permuted"),
        case("channels-last-9x9", (2, 5, 7, 10), 9, padding=4, layout="permuted"),
        case("channels-last-3x3", (2, 58, 7, 12), padding=1, layout="permuted"),
        case("channels-last-dilated", (1, 27, 9, 22), stride=(2, 3), padding=(5, 2), dilation=2, layout="permuted"),
        case("channels-last-strided", (2, 6, 9, 10), multiplier=2, stride=2, padding=1, layout="permuted"),
        case("channels-last-9x9-multiplier", (3, 19, 12, 30), (9, 16), 2, padding=(4, 7), layout="permuted"),
        case("channels-last-9x9-strided", (5, 72, 7, 10), 9, stride=(3, 4), padding=4, layout="permuted"),
        case(
            "channels-last-sparse",
            (2, 40, 12, 9),
            (8, 2),
            stride=(2, 17),
            dilation=(1, 16),
            padding=(3, 9),
            layout="permuted",
        ),
        case("channels-last-many-channels", (1, 2100, 2, 1), (8, 1), padding=(4, 0), layout="permuted"),
        case("sliced", (2, 10, 7, 19), padding=1, layout="sliced"),
        case("sliced-to-channels-last", (2, 10, 7, 9), stride=2, layout="sliced", channels_last=True),
        case("expanded", (3, 10, 7, 9), padding=1, layout="expanded"),
        case("one-column-shuffled", (1, 6, 9, 1), (3, 1), stride=2, layout="shuffled", channels_last=True),
        case("few-channels", (4, 3, 32, 40), multiplier=8, padding=1),
        case("tiny-maps", (32, 1000, 2, 2), padding=1),
        case("convnext-nhwc", (2, 96, 56, 56), 7, padding=3, layout="permuted"),
        case("replknet", (1, 16, 56, 56), 31, padding=15).replace(large=True),
    ),
    # A GPU has other kernels for some of the gradients than for all three.
    case("derivatives-strided", (1, 3, 9, 7), stride=2, padding=1).replace(derivatives=True),
    case("derivatives-5x5-strided", (1, 3, 8, 9), 5, stride=2, padding=2).replace(derivatives=True),
    case("derivatives-channels-last", (1, 4, 5, 9), (2, 8), padding=(0, 3), layout="permuted").replace(
        derivatives=True
    ),
    *(
        case(name + "-bias" * bias, extent, bias=bias, stride=stride, padding=padding)
        for name, (extent, stride, padding) in (MOBILE | _SMALL_MOBILE).items()
        for bias in (False, True)
    ),
]
op.cases(CASES, through=_as_users_call)
