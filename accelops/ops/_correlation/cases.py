from torch import Tensor

from accelops.extend import Array, Case, IntOrPair, Random, Shape, both_tiers

from . import Options, correlation, op


def _as_users_call(input1: Tensor, input2: Tensor, options: Options) -> Tensor:
    named = options._asdict()
    rows, columns = named.pop("patch_size")
    if rows % 2 and columns % 2:
        return correlation(input1, input2, max_displacement=(rows // 2, columns // 2), **named)
    return op(input1, input2, options)  # The sampler's stand-in calls it so.


def _draw(case: Case, random: Random) -> list[Array]:
    return [random.data(case.extent, case.exact) for _ in range(2)]


def case(name: str, extent: Shape, **options: IntOrPair) -> Case:
    return Case.drawn(name, extent, op.parse(**options), _draw)


ROWS = [
    case("pwc-level2", (4, 32, 96, 112), patch_size=9).replace(large=True),
    case("pwc-level4", (4, 96, 24, 28), patch_size=9).replace(large=True),
    case("flownetc", (1, 256, 48, 64), patch_size=21, dilation_patch=2).replace(large=True),
]

CASES = both_tiers(
    case("pwc", (2, 32, 12, 28), patch_size=9),
    case("flownet", (1, 20, 13, 37), patch_size=(7, 21), dilation_patch=2),
    case("ragged", (1, 4, 6, 7), patch_size=9),
    case("stereo", (1, 5, 3, 70), patch_size=(1, 49)),
    case("no-displacement", (1, 96, 5, 9), patch_size=1),
    case("even-patch", (2, 3, 6, 7), patch_size=4, dilation_patch=2),
    case("one-pixel", (3, 2, 1, 1), patch_size=5),
    case("beyond-the-map", (1, 3, 5, 6), patch_size=5, dilation_patch=(4, 1000)),
    case("deep", (1, 1031, 4, 9)),
    case("wide", (1, 70, 5, 301), patch_size=5, dilation_patch=(1, 3)),
    case("tall", (1, 7, 83, 18), patch_size=7, dilation_patch=(3, 1)),
    case("window", (2, 5, 9, 21), kernel_size=3, padding=1, patch_size=5),
    case("strided", (2, 9, 11, 38), stride=2, patch_size=7, dilation_patch=2),
    case("dilated", (1, 3, 9, 12), kernel_size=(3, 2), dilation=(2, 3), padding=1),
    case("padded", (1, 3, 4, 5), padding=(2, 3)),
    case("window-over-the-map", (1, 3, 2, 3), kernel_size=7, padding=3),
    case(
        "rectangular",
        (2, 3, 9, 14),
        kernel_size=(2, 3),
        patch_size=(3, 4),
        stride=(1, 3),
        padding=(2, 0),
        dilation=(2, 1),
        dilation_patch=(3, 1),
    ),
    case("aligned-radius3", (1, 19, 9, 36), patch_size=7),
    case("aligned-flownet", (1, 3, 3, 68), patch_size=(12, 23), dilation_patch=(1, 2)),
    case("aligned-flownet-deep", (1, 99, 2, 8), patch_size=(2, 4), dilation_patch=2),
    case("aligned-even-patch", (1, 3, 5, 8), patch_size=(2, 4)),
    case("aligned-rows-odd-shift", (1, 3, 4, 12), patch_size=(1, 11)),
    case("whole-vectors", (1, 3, 4, 32), patch_size=(3, 5), dilation_patch=(1, 3)),
    case("many-tiles", (70, 2, 3, 5)),
    case("many-windows", (2, 3, 48, 60), kernel_size=2, patch_size=2),
    case("empty-batch", (0, 3, 4, 5)),
    case("channels-last-flownet", (1, 12, 9, 20), patch_size=(5, 7), dilation_patch=2).replace(layout="permuted"),
    case("channels-last-deep", (1, 52, 5, 7), stride=(1, 2), dilation_patch=(1, 2)).replace(layout="permuted"),
    case("channels-last-window", (2, 3, 5, 6), kernel_size=2).replace(layout="permuted"),
    case("channels-last", (2, 19, 7, 21), patch_size=7).replace(layout="permuted"),
    case("sliced", (2, 6, 7, 19), patch_size=5).replace(layout="sliced"),
    case("sliced-window", (2, 6, 7, 19), kernel_size=2, stride=2).replace(layout="sliced"),
    case("expanded", (3, 6, 7, 19), patch_size=5).replace(layout="expanded"),
    *ROWS,
)
op.cases(CASES, through=_as_users_call)
