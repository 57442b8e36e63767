"""The three matrix products of a tile of columns, by the platform's fastest GEMM."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from accelops.extend import Plan

from .._resampler import may_round

_GEOMETRY = (1, 1), (0, 0), (1, 1), False, (0, 0), 1  # These are the arguments of a convolution with one tap.
_backward: Callable[..., Sequence[Tensor]] = torch.ops.aten.convolution_backward.default

# A CPU's cache holds only so many lines that lie a multiple of a page apart.
_PAGE_BYTES, _PLANES_AT_ONCE = 4096, 16


def dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A view with its channels last as a contiguous tensor of this dtype."""
    if tensor.dtype == dtype and tensor.is_contiguous():
        return tensor
    copy = tensor.new_empty(tensor.shape, dtype=dtype)
    if not tensor.is_cpu or tensor.stride(-1) * tensor.itemsize % _PAGE_BYTES:
        return copy.copy_(tensor)
    for target, source in zip(copy.split(_PLANES_AT_ONCE, -1), tensor.split(_PLANES_AT_ONCE, -1), strict=True):
        target.copy_(source)
    return copy


class Products:
    """By `matmul`. Columns are `(n, pixels, Gd, K, D)`, and outputs and their gradients are `(n, O, rows, columns)`.

    A matrix has a row of columns for each of the convolution's groups. The channels of both kinds of group are cut into
    runs of one length, and a row has the taps of each run. That is the columns' own order unless a run is under `D`.
    """

    def __init__(self, weight: Tensor, maps: Tensor, channels_last: bool) -> None:
        self._offset_groups, self._depth = maps.shape[1], maps.shape[4]
        self._groups = self._offset_groups * self._depth // weight.shape[1]
        self._taps = weight.shape[2] * weight.shape[3]
        self._run = math.gcd(self._depth, weight.shape[1])
        self._channels_last = channels_last
        runs = weight.reshape(len(weight), -1, self._run, self._taps).transpose(2, 3)
        self.filters = runs.reshape(self._groups, len(weight) // self._groups, -1)

    def as_weight(self, filters: Tensor, weight: Tensor) -> Tensor:
        return filters.reshape(len(weight), -1, self._taps, self._run).transpose(2, 3).reshape(weight.shape)

    def _matrix(self, columns: Tensor) -> Tensor:
        """`(groups, n*pixels, terms)`."""
        runs = columns.view(-1, self._taps, self._depth // self._run, self._run).transpose(1, 2)
        return runs.reshape(-1, self._groups, self.filters.shape[2]).transpose(0, 1)

    def arranged(self, grad: Tensor) -> Tensor:
        """The gradient of a tile's outputs, as both backward products take it."""
        return grad.transpose(0, 1).reshape(*self.filters.shape[:2], -1)

    def write(self, columns: Tensor, bias: Tensor | None, target: Tensor) -> None:
        """Fill the tile's part of the output."""
        sums = self._output(columns).unflatten(1, (len(target), *target.shape[2:])).transpose(0, 1)
        if bias is None:
            target.copy_(sums)
        else:
            torch.add(sums, bias[:, None, None], out=target)

    def _output(self, columns: Tensor) -> Tensor:
        """`(O, n*pixels)`, in the order that is quickest to copy to the output."""
        if self._channels_last:
            return (self._matrix(columns) @ self.filters.mT).transpose(0, 1).flatten(1).T
        return (self.filters @ self._matrix(columns).mT).flatten(0, 1)

    def grad_filters(self, grads: Tensor, columns: Tensor) -> Tensor:
        return grads @ self._matrix(columns)

    def grad_columns(self, grads: Tensor, samples: int) -> Tensor:
        rows = (grads.mT @ self.filters).transpose(0, 1)
        runs = rows.reshape(-1, self._depth // self._run, self._taps, self._run).transpose(1, 2)
        return runs.contiguous().view(samples, -1, self._offset_groups, self._taps, self._depth)


class OneDnnProducts(Products):
    """By a channels-last convolution with one tap. On AMD's processors, MKL's `matmul` is up to twice as slow."""

    @staticmethod
    def serves(plan: Plan) -> bool:
        input, _, weight, *_ = plan.inputs[plan.backward :]
        assert input is not None
        assert weight is not None
        if plan.precision != torch.float32 or input.shape[1] != weight.shape[1] or may_round(plan):
            return False
        has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
        return bool(has_onednn) and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")

    def arranged(self, grad: Tensor) -> Tensor:
        return _as_map(dense(grad.movedim(1, 3), grad.dtype), grad.shape[1])

    def _output(self, columns: Tensor) -> Tensor:
        terms = self.filters.shape[2]
        return torch.convolution(_as_map(columns, terms), _as_weight(self.filters, terms), None, *_GEOMETRY)[0, :, 0]

    def grad_filters(self, grads: Tensor, columns: Tensor) -> Tensor:
        """oneDNN is up to twice as fast when the columns are its outputs' gradient, so this is a transposed view."""
        _, outputs, terms = self.filters.shape
        unread = _as_weight(self.filters, outputs)
        found = _backward(_as_map(columns, terms), grads, unread, None, *_GEOMETRY, (False, True, False))
        return found[1].view(1, terms, outputs).mT

    def grad_columns(self, grads: Tensor, samples: int) -> Tensor:
        terms = self.filters.shape[2]
        unread = _as_map(grads.new_empty(grads.shape[3] * terms), terms)
        found = _backward(grads, unread, _as_weight(self.filters, terms), None, *_GEOMETRY, (True, False, False))
        return found[0].movedim(1, 3).contiguous().view(samples, -1, self._offset_groups, self._taps, self._depth)


def _as_weight(rows: Tensor, channels: int) -> Tensor:
    return rows.reshape(-1).view(-1, 1, 1, channels).movedim(3, 1)


def _as_map(rows: Tensor, channels: int) -> Tensor:
    """One row of a channels-last map, with the usual strides on its axes of size 1."""
    return rows.reshape(-1).view(1, 1, -1, channels).movedim(3, 1)
