from functools import partial
from typing import Any

from torch import Tensor

from accelops.conv2d_gradfix import conv2d, conv_transpose2d
from accelops.extend import Array, Case, IntOrPair, Pair, Random, Shape, both_tiers, pair

from .. import _convolution
from . import Options, op


def _as_users_call(input: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    stride, padding, dilation, channels_last, groups, transposed, output_padding = options
    if channels_last != _convolution.gives_channels_last(input, weight):
        return op(input, weight, bias, options)  # The gradient rules call it so.
    if transposed:
        return conv_transpose2d(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv2d(input, weight, bias, stride, padding, dilation, groups)


def _draw(outputs: int, kernel: Pair, bias: bool, case: Case, random: Random) -> list[Array]:
    channels, groups = case.extent.channels, case.options.groups
    weight = (channels, outputs // groups) if case.options.transposed else (outputs, channels // groups)
    return [random.data(shape, case.exact) for shape in [case.extent, (*weight, *kernel), (outputs,)][: 2 + bias]]


def case(
    name: str, extent: Shape, outputs: int, kernel_size: IntOrPair = 3, bias: bool = True, **options: object
) -> Case:
    layout = options.pop("layout", "contiguous")
    parsed = op.parse(**{"channels_last": layout == "permuted"} | options)
    return Case.drawn(
        name, extent, parsed, partial(_draw, outputs, pair("kernel_size", kernel_size), bias), layout=layout
    )


_UP: dict[str, Any] = {"transposed": True, "stride": 2, "padding": 1, "output_padding": 1}
CASES = [
    case("plain", (2, 5, 9, 11), 7, padding=1),
    case("strided", (2, 16, 9, 10), 8, stride=2, padding=1, bias=False),
    case("dilated", (1, 4, 11, 12), 6, dilation=2, padding=2),
    case("grouped", (2, 12, 7, 8), 9, groups=3, padding=1),
    case("pointwise", (2, 24, 7, 9), 10, 1),
    case("rectangular", (2, 3, 9, 14), 2, (2, 3), stride=(1, 3), padding=(2, 0), dilation=(2, 1)),
    case("transposed", (2, 6, 5, 7), 4, **_UP),
    case("transposed-grouped", (2, 6, 5, 4), 4, (2, 3), groups=2, dilation=(3, 1), **_UP),
    case("transposed-rectangular", (1, 3, 4, 5), 2, stride=(3, 2), output_padding=(2, 1), transposed=True),
    case("transposed-to-one-channel", (1, 3, 8, 8), 1, padding=1, transposed=True, bias=False),
    case("transposed-past-the-stride", (1, 4, 5, 6), 4, groups=4, dilation=3, output_padding=2, transposed=True),
    case("empty-batch", (0, 4, 5, 6), 3),
    case("channels-last", (2, 8, 7, 9), 16, padding=1, layout="permuted"),
    case("channels-last-pointwise", (2, 24, 7, 9), 10, 1, layout="permuted"),
    case("channels-last-transposed", (2, 8, 5, 6), 6, layout="permuted", groups=2, **_UP),
    case("sliced", (2, 6, 7, 9), 5, padding=1, layout="sliced"),
    case("expanded", (3, 6, 7, 9), 5, layout="expanded"),
    # PyTorch's CPU convolution gets each of these wrong when it is called as it stands.
    case("one-image-shuffled", (1, 6, 7, 9), 4, groups=2, layout="shuffled", channels_last=True),
    case("one-tap-wide-shuffled", (2, 6, 7, 9), 6, (3, 1), groups=2, layout="shuffled", channels_last=True),
    case("one-column-strided", (2, 16, 9, 1), 16, stride=2, padding=1),
    case("channels-last-dilated", (1, 20, 14, 34), 16, padding=2, dilation=2, layout="permuted"),
    *both_tiers(
        case("depthwise", (2, 12, 8, 9), 24, groups=12, stride=2, padding=1),
        case("depthwise-transposed", (2, 18, 5, 6), 9, groups=9, **_UP),
        case("depthwise-channels-last-transposed", (2, 9, 5, 6), 9, 4, False, layout="permuted", groups=9, **_UP),
    ),
]
op.cases(CASES, through=_as_users_call)
