"""What the Triton kernels share: the choice of a target's tiles, and the launch."""

import triton
from torch import Tensor

_ASCEND_PROGRAMS = 65535  # An NPU refuses a larger grid.
_GPU_PROGRAMS = 2**31 - 1


def on_ascend(tensor: Tensor) -> bool:
    return tensor.device.type == "npu"


def launch(kernel: triton.JITFunction, tasks: int, like: Tensor, **arguments: object) -> None:
    """Run a program for each task. The kernel's task is its argument `first_task` plus `tl.program_id(0)`."""
    most = _ASCEND_PROGRAMS if on_ascend(like) else _GPU_PROGRAMS
    for first in range(0, tasks, most):
        kernel[(min(most, tasks - first),)](first_task=first, **arguments)
