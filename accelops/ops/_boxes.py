"""Reading and writing a box of a tensor, for the portable kernels that work in chunks."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import ceil_div, chunks, sum_dtype

_ACCELERATOR_CHUNKS = 4  # One of ours may be as large as this many usual ones. The benchmark's largest rows need that.


def precision(tensor: Tensor) -> torch.dtype:
    return sum_dtype(tensor.dtype)


def boxed(tensor: Tensor, box: Sequence[range | None]) -> Tensor:
    """A box along the first axes, with zeros where it lies outside the tensor. Where it does not, it is a view."""
    margins: dict[int, tuple[int, int]] = {}
    for axis, (span, size) in enumerate(zip(box, tensor.shape, strict=False)):
        if span is None:
            continue
        start = min(max(span.start, 0), size)
        length = min(max(span.stop, 0), size) - start
        if length < size:
            tensor = tensor.narrow(axis, start, length)
        if length < len(span):
            before = min(max(-span.start, 0), len(span))
            margins[axis] = before, len(span) - before - length
    if not margins:
        return tensor
    around = [margins.get(axis, (0, 0)) for axis in range(tensor.dim())]
    if not tensor.numel():
        return tensor.new_zeros([size + sum(both) for size, both in zip(tensor.shape, around, strict=True)])
    return F.pad(tensor, [margin for both in reversed(around) for margin in both])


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


def restrided(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
