import math
from collections.abc import Callable
from functools import partial
from typing import cast

import numpy as np

from accelops.extend import Array, Case, Random

from .._dcnv3 import cases as dcnv3
from . import dcnv4, op, padded_width


def _draw(separately: Callable[[Case, Random], list[Array]], padded: bool, case: Case, random: Random) -> list[Array]:
    """The padding is NaN, since nothing may read it."""
    input, *parts = separately(case, random)
    pixels, groups = parts[0].shape[:3], case.options.groups
    packed = np.concatenate([part.reshape(*pixels, groups, part.shape[3] // groups) for part in parts], 4)
    packed = packed.reshape(*pixels, math.prod(packed.shape[3:]))
    margin = padded_width(case.options) - packed.shape[3] if padded else 0
    return [input, np.pad(packed, [(0, 0)] * 3 + [(0, margin)], constant_values=0 if case.large else np.nan)]


def packed(case: Case, padded: bool = True) -> Case:
    """A case of DCNv3, with its offset and its mask in one tensor."""
    separately = cast(Callable[[Case, Random], list[Array]], case.draw)
    return case.replace(draw=partial(_draw, separately, padded))


# The kernels are DCNv3's, so these are the cases in which the packing or an option matters.
_SHARED = """
    plain edges many-vectors many-scalars many-groups far-offsets kernel5 rectangular one-pixel empty-batch many-tiles
    strided inexact-scale float32-offsets channels-first sliced many-scalars-deterministic internimage-stage3 detection
"""
CASES = [
    *(packed(each) for each in dcnv3.CASES if each.name.removesuffix("-exact") in _SHARED.split()),
    *(packed(dcnv3.case(f"strided-d{depth}", (1, 2 * depth, 5, 6), groups=2, stride=2)) for depth in (1, 30, 71, 1025)),
    packed(dcnv3.case("no-center", (2, 24, 6, 13), groups=3, remove_center=True)),
    packed(dcnv3.case("unpadded", (2, 24, 6, 13), groups=3), padded=False),
    packed(dcnv3.case("expanded", (3, 32, 6, 7), groups=2), padded=False).replace(layout="expanded"),
]
op.cases(CASES, through=lambda input, offset_mask, options: dcnv4(input, offset_mask, **options._asdict()))
