"""Cutting a call into tiles of output pixels, whose columns take a bounded amount of memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from accelops.extend import ceil_div, chunks, sum_dtype

from .._deform_columns import Options

# These count the columns as sums, whatever their dtype.
_DEVICE_BYTES = 256 << 20  # This much makes each launch worth its cost.
_THREAD_BYTES, _FEWEST_THREADS = 2 << 20, 4  # A CPU's tile stays in the last cache, and gives each thread enough to do.
# Each tile reads all the weights, and adds to the gradient of all the rows that it may read. Its columns are at least
# this many times as large as those, or the cost of a call would grow with the square of its size.
_WEIGHTS, _MAPS = 4, 2
_REACH_STEP = 4  # A reach is rounded up to this, so that like calls have like tiles, which share their plans.


class Tile(NamedTuple):
    outputs: tuple[slice, ...]  # This selects its part of the output, the offsets and the mask.
    inputs: tuple[slice, ...]  # This selects the rows of the maps that it may read.
    options: Options
    is_last: bool  # No further tile has any of its samples.


def tiles(
    maps: Tensor, offset: Tensor, weight: Tensor, options: Options, *, on_host: bool, scatters: bool
) -> Iterator[Tile]:
    """A pass that `scatters` gives the gradient of the maps. `on_host`, it looks at the offsets to crop them."""
    batch, groups, height, width, depth = maps.shape
    sizes = batch, *offset.shape[2:]
    pixel = groups * depth * math.prod(options.kernel_size)
    room = _THREAD_BYTES * max(torch.get_num_threads(), _FEWEST_THREADS) if on_host else _DEVICE_BYTES
    room = max(room // sum_dtype(maps.dtype).itemsize, _WEIGHTS * weight.numel())
    span = (options.kernel_size[0] - 1) * options.dilation[0]
    reach = None
    if scatters and pixel * math.prod(sizes[1:]) > room:
        reach = _reach(offset, height) if on_host else None
        rows_read = height if reach is None else min(2 * reach + span, height)
        room = max(room, _MAPS * rows_read * width * groups * depth)
    pieces = ceil_div(pixel * math.prod(sizes), room)
    for box in chunks(maps, sizes, (1, 1, 1), pixel, pieces=pieces):
        samples, rows, columns = (slice(each.start, each.stop) for each in box)
        y = options.origin[0] + rows.start * options.stride[0]
        x = options.origin[1] + columns.start * options.stride[1]
        top, bottom = 0, height
        if reach is not None and len(box[1]) < sizes[1]:
            top = min(max(y - reach, 0), height - 1)
            bottom = max(y + (len(box[1]) - 1) * options.stride[0] + span + reach, top) + 1
        yield Tile(
            outputs=(samples, slice(None), rows, columns),
            inputs=(samples, slice(None), slice(top, bottom)),
            options=options._replace(origin=(y - top, x)),
            is_last=(rows.stop, columns.stop) == sizes[1:],
        )


def _reach(offset: Tensor, height: int) -> int | None:
    """No tap reads a row this far from its own, or None if some offset is too large to say so."""
    in_order = offset if offset.is_contiguous() else offset.movedim(1, 3)
    least, most = (float(each) for each in in_order.aminmax())
    if not -height < least <= most < height:
        return None
    return ceil_div(math.ceil(max(-least, most)) + 2, _REACH_STEP) * _REACH_STEP
