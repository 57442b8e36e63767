"""What the Triton kernels share: the calls that they serve, the launch, and the one rounding of a result.

Kernels index with 32-bit integers, which Ascend's vector unit has and which take half of a GPU's registers.
"""

import math
import os
import threading

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from accelops.extend import Plan

MAX_ELEMENTS = 2_000_000_000  # This leaves room below 2**31 for the lanes of a last tile.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

# An NPU refuses more than 65535 programs. With multiples of 16, Triton compiles one kernel for every `first_task`.
_ASCEND_PROGRAMS = 65520
_GPU_PROGRAMS = 2**31 - 16
_TRUNCATES = tl.constexpr(INTERPRETED)  # The interpreter makes a bfloat16 by dropping bits.
_interpreter = threading.Lock()  # It keeps the running program in global variables.


def on_ascend(call: Tensor | Plan) -> bool:
    return call.device.type == "npu"


def serves(plan: Plan) -> bool:
    """For `when=`: every tensor has and spans at most `MAX_ELEMENTS`, and the device has the dtype."""
    sizes = [math.prod(spec.shape) for spec in (*plan.inputs, *plan.outputs) if spec is not None]
    spans = [
        1 + sum((size - 1) * stride for size, stride in zip(spec.shape, spec.strides or (), strict=True))
        for spec in plan.inputs
        if spec is not None
    ]
    return max(*sizes, *spans) <= MAX_ELEMENTS and not (on_ascend(plan) and plan.dtype == torch.float64)


def launch(kernel: triton.JITFunction, tasks: int, like: Tensor, **arguments: object) -> None:
    """Run a program for each task. The kernel's task is its argument `first_task` plus `tl.program_id(0)`.

    `arguments` may have a GPU's options, `num_warps` and `enable_fp_fusion`. Ascend prints a warning about either.
    """
    most = _GPU_PROGRAMS
    arguments.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns that its own default will change.
    if on_ascend(like):
        most = _ASCEND_PROGRAMS
        arguments = {name: value for name, value in arguments.items() if name in kernel.arg_names}
    for first in range(0, tasks, most):
        run = kernel[(min(most, tasks - first),)]
        if INTERPRETED:
            with _interpreter, np.errstate(all="ignore"):  # NumPy warns of the NaNs that a device makes quietly.
                run(first_task=first, **arguments)
        else:
            run(first_task=first, **arguments)


def sum_type(tensor: Tensor) -> tl.dtype:
    """The type in which a kernel sums these features, for a `tl.constexpr` argument."""
    return tl.float64 if tensor.dtype == torch.float64 else tl.float32


@triton.jit
def store(pointers: tl.tensor, sums: tl.tensor, mask: tl.tensor) -> None:
    """Round to the nearest value of the pointers' type, with ties to even."""
    if _TRUNCATES and pointers.dtype.element_ty == tl.bfloat16:
        bits = sums.to(tl.uint32, bitcast=True)
        bits = tl.where(sums == sums, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        tl.store(pointers, (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True), mask=mask)
    else:
        tl.store(pointers, sums.to(pointers.dtype.element_ty), mask=mask)
