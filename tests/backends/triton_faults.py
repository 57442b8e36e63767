"""Operators whose Triton kernels have planted faults, for `python -m ci.fused --load triton_faults`.

Each picks rows of a table, and its backward adds the gradient's rows back. `planted::sound` does it right.
"""

from typing import Annotated

import torch
import triton
import triton.language as tl
from torch import Tensor

from accelops.extend import Case, Operand, operator
from accelops.ops import _triton

DEPTH = tl.constexpr(32)


@triton.jit
def pick(first_task, table, index, out, count, ROWS: tl.constexpr, FAULT: tl.constexpr):
    row = (first_task + tl.program_id(0)) * ROWS + tl.arange(0, ROWS)
    channel = tl.arange(0, DEPTH)[None, :]
    source = tl.load(index + row, mask=row < count, other=-1 if FAULT == "masked_gather" else 0)
    values = tl.load(table + source[:, None] * DEPTH + channel, mask=(row < count)[:, None], other=0)
    if ROWS >= 1024:  # The sum keeps the whole tile alive.
        values += 0 * tl.sum(values, 0)[None, :]
    if FAULT == "late_start":
        values += 0 * tl.load(table + channel, mask=channel >= count - 25, other=0)
    if FAULT == "half_precision":
        values = values.to(tl.float16)
    if FAULT == "long_store":
        count += 1
    if FAULT == "crossed_bounds":  # Elsewhere this stores nothing.
        tl.store(out + row, 0, mask=(row >= count) & (row < count - 2))
    tl.store(out + row[:, None] * DEPTH + channel, values, mask=(row < count)[:, None])


@triton.jit
def add_back(first_task, grad, index, sums, count, ROWS: tl.constexpr, FAULT: tl.constexpr):
    channel = tl.arange(0, DEPTH)[None, :]
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS)
        exists = (row < count)[:, None]
        target = tl.load(index + row, mask=row < count, other=-1 if FAULT == "masked_scatter" else 0)
        values = tl.load(grad + row[:, None] * DEPTH + channel, mask=exists, other=1 if FAULT == "unzeroed_tail" else 0)
        tl.atomic_add(sums + target[:, None] * DEPTH + channel, values.to(tl.float32), mask=exists)


def plant(fault, forward_rows=16, backward_rows=16, when=None):
    @operator(f"planted::{fault}", gradient="linear", tolerance="sum_of_products")
    def op(table: Tensor, index: Annotated[Tensor, Operand(dtype=torch.int32)]) -> Tensor:
        return table[index]

    def launch(kernel, tasks, rows, index, **tensors):
        own = fault if fault in kernel.src else ""  # A kernel that does not have this fault is compiled only once.
        _triton.launch(kernel, tasks, index, index=index, count=len(index), ROWS=rows, FAULT=own, **tensors)

    @op.kernel("triton", when=when)
    def forward(table, index, out):
        launch(pick, triton.cdiv(len(index), forward_rows), forward_rows, index, table=table.contiguous(), out=out)

    @op.kernel("triton", backward=True, when=when)
    def backward(grad, table, index):
        sums = table.new_zeros(table.shape, dtype=torch.float32)
        launch(add_back, 1, backward_rows, index, grad=grad.contiguous(), sums=sums)
        return sums, None

    op.cases([Case("ragged", table=(7, DEPTH.value), index=lambda random: random.indices([37], 7))])


plant("sound")
plant("masked_gather")
plant("masked_scatter")
plant("unzeroed_tail")
plant("half_precision")
plant("long_store")
plant("crossed_bounds")
plant("late_start")
plant("large_tile", forward_rows=1024)
plant("huge_tile", forward_rows=4096)
plant("no_room_for_two_buffers", backward_rows=1024)
plant("declined", when=lambda plan: False)
