"""Cutting a call into tiles of output pixels, whose columns take a bounded amount of memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from accelops.extend import ceil_div, chunks, sum_dtype

from .._deform_columns import Options

# This much makes each launch worth its cost. It counts the columns as sums, whatever their dtype.
_TILE_BYTES = 256 << 20
# Each tile reads all the weights, and adds to the gradient of its samples' whole maps. Its columns are at least this
# many times as large as those, or the cost of a call would grow with the square of its size.
_WEIGHTS, _MAPS = 4, 2


class Tile(NamedTuple):
    outputs: tuple[slice, ...]  # This selects its part of the output, the offsets and the mask.
    samples: slice
    options: Options
    is_last: bool  # No further tile has any of its samples.


def tiles(maps: Tensor, offset: Tensor, weight: Tensor, options: Options, *, scatters: bool) -> Iterator[Tile]:
    """A pass that `scatters` gives the gradient of the maps."""
    batch, groups, _, _, depth = maps.shape
    sizes = batch, *offset.shape[2:]
    pixel = groups * depth * math.prod(options.kernel_size)
    room = max(_TILE_BYTES // sum_dtype(maps.dtype).itemsize, _WEIGHTS * weight.numel())
    if scatters and pixel * math.prod(sizes[1:]) > room:
        room = max(room, _MAPS * math.prod(maps.shape[1:]))
    pieces = ceil_div(pixel * math.prod(sizes), room)
    for box in chunks(maps, sizes, (1, 1, 1), pixel, pieces=pieces):
        samples, rows, columns = (slice(each.start, each.stop) for each in box)
        y = options.origin[0] + rows.start * options.stride[0]
        x = options.origin[1] + columns.start * options.stride[1]
        yield Tile(
            outputs=(samples, slice(None), rows, columns),
            samples=samples,
            options=options._replace(origin=(y, x)),
            is_last=(rows.stop, columns.stop) == sizes[1:],
        )
