"""Reading and writing a box of a tensor, for the portable kernels that work in chunks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import ceil_div, chunks, sum_dtype

_ACCELERATOR_CHUNKS = 4  # One of ours may be as large as this many usual ones. The benchmark's largest rows need that.


def precision(tensor: Tensor) -> torch.dtype:
    return sum_dtype(tensor.dtype)


def inside(tensor: Tensor, box: Sequence[range | None]) -> tuple[Tensor, list[int]]:
    """A view of the part of a box that lies in the tensor, and what is missing around it, as `F.pad` takes that."""
    margins: list[int] = []
    for axis, size in enumerate(tensor.shape):
        span = box[axis] if axis < len(box) else None
        if span is None:
            margins[:0] = 0, 0
            continue
        start = min(max(span.start, 0), size)
        stop = min(max(span.stop, 0), size)
        before = min(max(start - span.start, 0), len(span))
        margins[:0] = before, len(span) - before - (stop - start)
        tensor = tensor if stop - start == size else tensor.narrow(axis, start, stop - start)
    return tensor, margins


def boxed(tensor: Tensor, box: Sequence[range | None]) -> Tensor:
    """A box, with zeros where it lies outside the tensor. It may be a view."""
    part, margins = inside(tensor, box)
    if not part.numel():
        return part.new_zeros([size + sum(margins[-2 * axis - 2 :][:2]) for axis, size in enumerate(part.shape)])
    return F.pad(part, margins) if any(margins) else part


def read(tensor: Tensor, box: Sequence[range | None]) -> Tensor:
    """The same in the precision of sums."""
    return boxed(tensor, box).to(precision(tensor))


def store(target: Tensor, tiles: Tensor, box: Sequence[range]) -> None:
    """Fill the target from `tiles`, which is a box of it with the axes split. What the box leaves out becomes zero.

    Only the source is cropped or permuted, since Ascend writes through most such views on its slow AI CPU.
    """
    if [*box] == [*map(range, target.shape)]:
        target.view(tiles.shape).copy_(tiles)
    else:
        whole = [range(-span.start, size - span.start) for span, size in zip(box, target.shape, strict=True)]
        target.copy_(boxed(tiles.reshape([*map(len, box)]), whole))


def few_chunks(
    like: Tensor, sizes: Sequence[int], units: Sequence[int], cost: int, pieces: int
) -> list[tuple[range, ...]]:
    """At most that many chunks, until each needs 24 MiB on the CPU, whose cache that fills, or 1 GiB elsewhere."""
    few = list(chunks(like, sizes, units, cost, pieces=pieces))
    bounded = list(chunks(like, sizes, units, cost if like.is_cpu else ceil_div(cost, _ACCELERATOR_CHUNKS)))
    return max(few, bounded, key=len)


def overlap(tensor: Tensor, box: Sequence[range | None], values: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the same elements in the tensor, and in `values` for that box."""
    part, margins = inside(tensor, box)
    starts = margins[-2::-2]
    return part, inside(values, [range(at, at + size) for at, size in zip(starts, part.shape, strict=True)])[0]


def write(tensor: Tensor, box: Sequence[range | None], values: Tensor) -> None:
    Tensor.copy_(*overlap(tensor, box, values))


def summed_in(result: Tensor) -> Tensor:
    """Zeros to add to: the result itself, unless it is of a half type and must be rounded once."""
    return result.zero_() if result.dtype == precision(result) else torch.zeros_like(result, dtype=torch.float32)


def restrided(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
