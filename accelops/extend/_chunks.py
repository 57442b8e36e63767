"""Cutting a kernel's work into chunks, so that its temporaries stay under a bound whatever the size of the call."""

import itertools
from collections.abc import Iterator, Sequence

from torch import Tensor

from .._core import audit
from .._core.definition import sum_dtype

CPU_BYTES = 24 << 20  # This much stays in the last cache.
ACCELERATOR_BYTES = 256 << 20  # This much makes each launch worth its cost.


def chunks(like: Tensor, sizes: Sequence[int], units: Sequence[int], cost: int) -> Iterator[tuple[range, ...]]:
    """Boxes that cover `sizes` in whole `units`, given that a unit needs memory for `cost` sums of `like`'s kind.

    The last axes stay whole where they can. A kernel that uses this is also checked with every axis cut in two.

    >>> list(chunks(torch.ones(1), sizes=(4, 6), units=(1, 1), cost=2**19))
    [(range(0, 2), range(0, 6)), (range(2, 4), range(0, 6))]
    """
    record = audit.current.get()
    if record is not None:
        record.chunked = True
    bound = CPU_BYTES if like.device.type == "cpu" else ACCELERATOR_BYTES
    room = max(bound // (cost * sum_dtype(like.dtype).itemsize), 1)
    axes: list[list[range]] = []
    for size, unit in zip(reversed(sizes), reversed(units), strict=True):
        count = ceil_div(size, unit)
        most = min(room, ceil_div(count, 2)) if record is not None and record.halving else room
        step = even_size(count, most) * unit
        axes.insert(0, [range(start, min(start + step, size)) for start in range(0, size, step)])
        room = max(room // count, 1)
    return itertools.product(*axes)


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def even_size(whole: int, most: int) -> int:
    """The size of the fewest nearly equal pieces of `whole` that are no larger than `most`."""
    return ceil_div(whole, ceil_div(whole, most))
