"""What the Triton kernels of correlation and dynamic convolution share.

Both sum products of one tensor with shifted copies of another. A shift is a tap, and a tile has an axis of taps. Ascend
keeps only a mask that is a box, and the edges of several shifted copies do not make one, so it loads a tap at a time.
"""

import math
from typing import NamedTuple

import triton
from torch import Tensor

from . import _triton

_ASCEND_PROGRAMS = 240  # Each program costs an NPU time to start. This many keep 40 or 48 vector cores equally busy.
_INTERPRETED_ELEMENTS = 2**17  # NumPy takes about as long for these as Python does for a kernel's statements.


class Tiles(NamedTuple):
    """A kernel's tile on each kind of device."""

    ascend: tuple[int, ...]
    gpu: tuple[int, ...]

    def choose(self, like: Tensor, **whole: int) -> dict[str, int]:
        """The size along each axis. The interpreter is slow at each statement, so it gets much of the `whole`."""
        if _triton.on_ascend(like):
            return dict(zip(whole, self.ascend, strict=True))
        if not _triton.INTERPRETED:
            return dict(zip(whole, self.gpu, strict=True))
        tile = {axis: triton.next_power_of_2(size) for axis, size in whole.items()}
        while math.prod(tile.values()) > _INTERPRETED_ELEMENTS:
            tile[max(tile, key=tile.__getitem__)] //= 2
        return tile


def launch(kernel: triton.JITFunction, tasks: int, like: Tensor, **arguments: object) -> None:
    """Run a kernel on such features. On Ascend a few programs take turns at the tasks; elsewhere each has one."""
    ascend = _triton.on_ascend(like)
    _triton.launch(
        kernel,
        min(tasks, _ASCEND_PROGRAMS) if ascend else tasks,
        like,
        task_count=tasks,
        PROGRAMS=_ASCEND_PROGRAMS if ascend else 1,
        ASCEND=ascend,
        SUM=_triton.sum_type(like),
        **arguments,
    )
