"""Elementwise calls in place, on some rows at a time. A float32 chunk is computed in the output itself.

A tensor is a matrix here, in the order of the output's memory, which is that of the signs. The bias has an entry for
each column if its axis is the innermost, and otherwise one for each row.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from accelops.extend import Tensors, ceil_div, chunks

from .._boxes import precision
from .._sign_bits import SignReader, SignWriter, activate
from .._signs import GROUP
from . import Options, in_steps, op, smooth
from .activations import SMOOTH

# These are the most chunks that keep a call within 40 launches forward and 60 backward.
_PIECES_INFERENCE, _PIECES_WITH_SIGNS, _PIECES_BACKWARD, _PIECES_SMOOTH = 6, 3, 4, 2
_TEMPORARIES = 3  # Each element of a chunk needs this many.


class _Chunk(NamedTuple):
    rows: slice
    groups: slice  # of the signs


class _Matrix:
    """The way in which the tensors of one call are matrices."""

    def __init__(self, x: Tensor, has_bias: bool, options: Options) -> None:
        self.order = [0, 2, 3, 1] if options.channels_last and x.dim() == 4 else [*range(x.dim())]
        sizes = [x.shape[axis] for axis in self.order]
        place = self.order.index(options.dim % x.dim()) if has_bias else len(sizes)
        inner = math.prod(sizes[place + 1 :])
        self.by_rows = inner > 1
        self.columns = inner if self.by_rows else math.prod(sizes[place:])
        self.rows = x.numel() // self.columns

    def of(self, tensor: Tensor) -> Tensor:
        """This is a view of an output. An operand in another order is copied."""
        return tensor.permute(self.order).reshape(self.rows, self.columns)

    def bias(self, b: Tensor | None) -> Tensor | None:
        """A matrix with all the rows, in the precision of sums."""
        if b is None:
            return None
        if self.by_rows:
            return b.new_empty((self.rows // len(b), len(b)), dtype=precision(b)).copy_(b).view(-1, 1)
        return b.to(precision(b)).expand(self.rows, -1)

    def chunks(self, like: Tensor, pieces: int) -> Iterator[_Chunk]:
        """Each starts with a new group of signs."""
        unit = GROUP // math.gcd(GROUP, self.columns)
        for (rows,) in chunks(like, (self.rows,), (unit,), _TEMPORARIES * unit * self.columns, pieces=pieces):
            groups = slice(rows.start * self.columns // GROUP, ceil_div(rows.stop * self.columns, GROUP))
            yield _Chunk(slice(rows.start, rows.stop), groups)


def _room(like: Tensor, target: Tensor | None) -> Tensor:
    """Where a chunk is computed: in its target, if that has the precision of sums."""
    if target is not None and target.dtype == precision(like):
        return target
    return like.new_empty(like.shape, dtype=precision(like))


def _biased(x: Tensor, bias: Tensor | None, rows: slice, target: Tensor | None, in_one_call: bool = False) -> Tensor:
    """One call is slower for a half type, which `add` converts into a temporary of its own."""
    t = _room(x[rows], target)
    if bias is None:
        return t.copy_(x[rows])
    return torch.add(x[rows] if in_one_call or x.dtype == t.dtype else t.copy_(x[rows]), bias[rows], out=t)


@op.kernel("portable")
def forward(x: Tensor, b: Tensor | None, fixed_signs: Tensor | None, options: Options, out: Tensors) -> None:
    y, signs = out
    assert y is not None
    matrix = _Matrix(x, b is not None, options)
    x, y, bias = matrix.of(x), matrix.of(y), matrix.bias(b)
    writer = None if signs is None else SignWriter(options.leaky, x)
    reader = None if fixed_signs is None else SignReader(options.leaky, x)
    pieces = _PIECES_SMOOTH if options.act in SMOOTH else _PIECES_WITH_SIGNS if writer or reader else _PIECES_INFERENCE
    for rows, groups in matrix.chunks(x, pieces):
        target = y[rows].view(-1)
        t = _biased(x, bias, rows, y[rows], in_one_call=writer is not None).view(-1)
        if options.act in SMOOTH:
            target.copy_(in_steps(t, None, None, options)[0])
            continue
        if writer and signs is not None:
            writer.activate(t, signs[groups])
        elif reader and fixed_signs is not None:
            reader.times_derivative(t, fixed_signs[groups], out=t)
        else:
            activate(t, options.leaky)
        if t.dtype != y.dtype:
            target.copy_(t)
        del t


@op.kernel("portable", backward=True)
def backward(
    grad: Tensor,
    x: Tensor,
    b: Tensor | None,
    fixed_signs: Tensor | None,
    options: Options,
    signs: Tensor | None,
    out: Tensors,
) -> None:
    matrix = _Matrix(grad, b is not None, options)
    grad = matrix.of(grad)
    grad_x = None if out[0] is None else matrix.of(out[0])
    grad_b = out[1]
    signs = signs if fixed_signs is None else fixed_signs
    reader = None if signs is None else SignReader(options.leaky, grad)
    is_smooth = options.act in SMOOTH
    x, bias = (matrix.of(x), matrix.bias(b)) if is_smooth else (x, None)
    sums = []
    for rows, groups in matrix.chunks(grad, _PIECES_SMOOTH if is_smooth else _PIECES_BACKWARD):
        change = grad[rows].to(precision(grad))
        result = change if change.dtype != grad.dtype else _room(change, None if grad_x is None else grad_x[rows])
        result = result.contiguous()
        if is_smooth:
            torch.mul(change, smooth(_biased(x, bias, rows, None), 1 + options.derivative, options), out=result)
        elif reader and signs is not None:
            reader.times_derivative(change.flatten(), signs[groups], out=result.view(-1))
        else:
            torch.mul(change, options.gain, out=result)
        if grad_x is not None and result.dtype != grad_x.dtype:
            grad_x[rows].copy_(result)
        if grad_b is not None:
            sums.append(result.sum(1 if matrix.by_rows else 0))
        del change, result
    if grad_b is not None:
        grad_b.copy_(torch.cat(sums).view(-1, len(grad_b)).sum(0))
