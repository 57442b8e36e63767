"""Cutting a kernel's work into chunks, so that its temporaries stay under a bound whatever the size of the call."""

import itertools
from collections.abc import Iterator, Sequence

from torch import Tensor

from .._core import audit
from .._core.definition import sum_dtype
from .._core.kernels import short_of_memory

CPU_BYTES = 24 << 20  # This much stays in the last cache.
ACCELERATOR_BYTES = 256 << 20  # This much makes each launch worth its cost.
# The least and the most for a kernel that asks for a number of pieces.
CPU_PIECE_BYTES = 1 << 19, 512 << 20
ACCELERATOR_PIECE_BYTES = ACCELERATOR_BYTES, 12 << 30


def chunks(
    like: Tensor, sizes: Sequence[int], units: Sequence[int], cost: int, *, pieces: int | None = None
) -> Iterator[tuple[range, ...]]:
    """Boxes that cover `sizes` in whole `units`, given that a unit needs memory for `cost` sums of `like`'s kind.

    The last axes stay whole where they can. A kernel that uses this is also checked with every axis cut in two.

    A box needs at most 24 MiB on the CPU and 256 MiB on an accelerator, unless one unit needs more. A kernel that must
    make few calls gives `pieces` instead. It gets at most that many boxes, as long as each needs no more than 512 MiB
    on the CPU and 12 GiB on an accelerator. A small call gets fewer. If the device then runs out of memory, the kernel
    is called once more, and `pieces` is ignored.

    >>> list(chunks(torch.ones(1), sizes=(4, 6), units=(1, 1), cost=2**19))
    [(range(0, 2), range(0, 6)), (range(2, 4), range(0, 6))]
    >>> list(chunks(torch.ones(1), sizes=(4, 6), units=(1, 1), cost=2**19, pieces=1))
    [(range(0, 4), range(0, 6))]
    """
    record = audit.current.get()
    if record is not None:
        record.chunked = True
    counts = [ceil_div(size, unit) for size, unit in zip(sizes, units, strict=True)]
    room = _room(like, counts, cost, None if short_of_memory.get() else pieces)
    axes: list[list[range]] = []
    for size, unit, count in zip(reversed(sizes), reversed(units), reversed(counts), strict=True):
        most = min(room, ceil_div(count, 2)) if record is not None and record.halving else room
        step = even_size(count, most) * unit
        axes.insert(0, [range(start, min(start + step, size)) for start in range(0, size, step)])
        room = max(room // count, 1)
    return itertools.product(*axes)


def _room(like: Tensor, counts: Sequence[int], cost: int, pieces: int | None) -> int:
    """The most units in a box."""
    unit_bytes = cost * sum_dtype(like.dtype).itemsize
    if pieces is None:
        return max((CPU_BYTES if like.is_cpu else ACCELERATOR_BYTES) // unit_bytes, 1)
    if pieces < 1:
        raise ValueError(f"pieces is {pieces}; pass at least 1, or None")
    share = 1
    for count in counts:
        share *= ceil_div(count, pieces)
        pieces = max(pieces // count, 1)
    least, most = CPU_PIECE_BYTES if like.is_cpu else ACCELERATOR_PIECE_BYTES
    return max(min(max(share, least // unit_bytes), most // unit_bytes), 1)


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def even_size(whole: int, most: int) -> int:
    """The size of the fewest nearly equal pieces of `whole` that are no larger than `most`."""
    return ceil_div(whole, ceil_div(whole, most))
