"""On every backend, ATen prepares the features and `pyramid_lookup` does the rest."""

from collections.abc import Sequence

import torch
from torch import Tensor

from accelops.extend import Tensors, sum_dtype

from .. import _pyramid_lookup as lookup
from . import Options, op


def _operands(fmap1: Tensor, fmap2: Tensor, coords: Tensor, options: Options) -> Tensors:
    return *lookup.prepared(fmap1, fmap2, options.num_levels), coords.to(sum_dtype(fmap1.dtype))


@op.kernel()
def forward(fmap1: Tensor, fmap2: Tensor, coords: Tensor, options: Options) -> Tensors:
    return lookup.op.run(_operands(fmap1, fmap2, coords, options), options.of_lookup(fmap1.shape[1]))


@op.kernel(backward=True)
def backward(
    grad: Tensor, fmap1: Tensor, fmap2: Tensor, coords: Tensor, options: Options, needs: Sequence[bool]
) -> Tensors:
    for_first, for_second, for_coords = needs
    grad_queries, grad_fine, grad_coarse, grad_coords = lookup.op.run(
        [grad.to(sum_dtype(grad.dtype)), *_operands(fmap1, fmap2, coords, options)],
        options.of_lookup(fmap1.shape[1]),
        needs=[for_first, for_second, for_second and options.num_levels > 1, for_coords],
    )
    return (
        None if grad_queries is None else grad_queries.permute(0, 3, 1, 2),
        None if grad_fine is None else _unpooled(lookup.levels_of(grad_fine, grad_coarse, options.num_levels)),
        grad_coords,
    )


def _unpooled(grads: Sequence[Tensor]) -> Tensor:
    """The gradient of `fmap2`, from those of its levels."""
    total, *finer = (grad.permute(0, 3, 1, 2) for grad in reversed(grads))
    for own in finer:
        total = torch.ops.aten.avg_pool2d_backward(total, own, (2, 2), (2, 2), (0, 0), False, True, None).add_(own)
    return total
