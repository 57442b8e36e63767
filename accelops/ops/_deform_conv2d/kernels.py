"""On every backend, `deform_columns` samples a tile of output pixels, and the device's GEMM multiplies the tile."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from accelops.extend import Tensors, chunks, converted, sum_dtype

from .._deform_columns import op as sampler
from . import Options, op


def _tiles(input: Tensor, offset: Tensor, weight: Tensor) -> Iterator[tuple[slice, slice]]:
    """Some samples, and some rows of their outputs."""
    batch, _, rows, width = offset.shape
    cost = width * input.shape[1] * weight.shape[2] * weight.shape[3]
    for samples, some in chunks(input, (batch, rows), (1, 1), cost):
        yield slice(samples.start, samples.stop), slice(some.start, some.stop)


def _filters(weight: Tensor, groups: int) -> Tensor:
    return weight.permute(0, 2, 3, 1).reshape(groups, len(weight) // groups, -1)


@op.kernel()
def forward(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    options: Options,
    out: Tensor,
) -> None:
    input, weight, bias, offset, mask = converted([input, weight, bias, offset, mask], sum_dtype(input.dtype))
    maps, filters = input.permute(0, 2, 3, 1).contiguous(), _filters(weight, input.shape[1] // weight.shape[1])
    for samples, rows in _tiles(input, offset, weight):
        operands = maps[samples], offset[samples, :, rows], None if mask is None else mask[samples, :, rows]
        (columns,) = sampler.run(operands, options.of_columns(input.shape, weight.shape, rows.start))
        assert columns is not None
        products = (filters @ columns.flatten(3).permute(0, 2, 3, 1)).reshape(out[samples, :, rows].shape)
        out[samples, :, rows] = products if bias is None else products + bias[:, None, None]


@op.kernel(backward=True)
def backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    options: Options,
    needs: Sequence[bool],
) -> Tensors:
    grad, input, weight, offset, mask = converted([grad, input, weight, offset, mask], sum_dtype(input.dtype))
    groups = input.shape[1] // weight.shape[1]
    maps, filters = input.permute(0, 2, 3, 1).contiguous(), _filters(weight, groups)
    grad_maps, grad_filters, grad_offset = torch.zeros_like(maps), torch.zeros_like(filters), torch.empty_like(offset)
    grad_mask = None if mask is None else torch.empty_like(mask)
    for samples, rows in _tiles(input, offset, weight):
        operands = maps[samples], offset[samples, :, rows], None if mask is None else mask[samples, :, rows]
        of_columns = options.of_columns(input.shape, weight.shape, rows.start)
        grads = grad[samples, :, rows].flatten(2).unflatten(1, (groups, -1))
        if needs[2]:
            (columns,) = sampler.run(operands, of_columns)
            assert columns is not None
            grad_filters += (grads @ columns.flatten(3).transpose(1, 2)).sum(0)
        if needs[0] or needs[1] or needs[4]:
            grad_columns = (grads.mT @ filters).transpose(1, 2).unflatten(3, (-1, weight.shape[1]))
            found = sampler.run([grad_columns, *operands], of_columns, needs=[needs[0], needs[1], needs[4]])
            if found[0] is not None:
                grad_maps[samples] += found[0]
            for whole, part in zip((grad_offset, grad_mask), found[1:], strict=True):
                if whole is not None and part is not None:
                    whole[samples, :, rows] = part
    grad_weight = grad_filters.view(len(weight), *weight.shape[2:], -1).permute(0, 3, 1, 2)
    return grad_maps.permute(0, 3, 1, 2), grad_offset, grad_weight, grad.sum((0, 2, 3)), grad_mask
