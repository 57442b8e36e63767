"""`grid_sample_gradfix`: bilinear sampling with zeros outside, and with gradients of every order.

Sampling is linear in the input, so every derivative between the input and the output is one of PyTorch's two
first-order kernels. Only higher derivatives that involve the grid come from the definition.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core import torch_private
from ..._core.capture import is_captured
from ..._core.definition import converted, sum_dtype, vjp
from .. import _pkg_resources
from ._trial import example, matches

_BILINEAR = _ZEROS = 0  # These are ATen's codes for the mode and for the padding.


def amend(module: ModuleType) -> None:
    _pkg_resources.withdraw()
    theirs = module.grid_sample
    enabled = module.enabled
    vars(module).update(enabled=False)  # Some copies warn while it is set.
    examples = [{"input": example(1, 1, 3, 4), "grid": example(1, 4, 5, 2) / 2}]
    if not matches(module, theirs, _plain, examples):
        vars(module).update(enabled=enabled)
        return

    @wraps(theirs)
    def served(input: Tensor, grid: Tensor) -> Tensor:
        return grid_sample(input, grid) if module.enabled else _plain(input, grid)

    vars(module).update(grid_sample=served, enabled=True)


def grid_sample(input: Tensor, grid: Tensor) -> Tensor:
    if is_captured(input) or torch.compiler.is_compiling() or input.dim() != 4:
        return _plain(input, grid)
    if torch_private.may_be_transformed():
        checked = _plain(input.detach(), grid.detach())  # This refuses bad input, and has the dtype under autocast.
        return _definition(input.to(checked.dtype), grid)
    return _sample(input, grid)


def _plain(input: Tensor, grid: Tensor) -> Tensor:
    return F.grid_sample(input, grid, mode="bilinear", padding_mode="zeros", align_corners=False)


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, grid: Tensor) -> Tensor:
        ctx.save_for_backward(input, grid)
        return _plain(input, grid)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
        input, grid = converted(ctx.saved_tensors, grad.dtype)  # Autocast may have done so in forward.
        return _gradients(grad, input, grid, ctx.needs_input_grad)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, grad: Tensor, input: Tensor, grid: Tensor, needs: Sequence[bool]
    ) -> tuple[Tensor | None, ...]:
        ctx.save_for_backward(grad, input, grid)
        ctx.set_materialize_grads(False)
        grads = torch.ops.aten.grid_sampler_2d_backward(grad, input, grid, _BILINEAR, _ZEROS, False, needs)
        return tuple([each if need else None for each, need in zip(grads, needs, strict=True)])

    @staticmethod
    def backward(ctx: Any, input_change: Tensor | None, grid_change: Tensor | None) -> Sequence[Tensor | None]:
        grad, input, grid = ctx.saved_tensors
        for_grad, for_input, for_grid, _ = ctx.needs_input_grad
        if grid_change is None:
            if input_change is None:
                return None, None, None, None
            by_grad = _sample(input_change, grid) if for_grad else None
            by_grid = _gradients(grad, input_change, grid, (False, True))[1] if for_grid else None
            return by_grad, None, by_grid, None

        def first_order(tensors: Sequence[Any]) -> Sequence[Tensor | None]:
            return vjp(lambda operands: [_definition(*operands)], tensors[1:], (True, True), tensors[:1])

        grads = vjp(first_order, (grad, input, grid), (for_grad, for_input, for_grid), (input_change, grid_change))
        return *grads, None


_sample: Callable[..., Tensor] = _Sample.apply
_gradients: Callable[..., Sequence[Tensor | None]] = _Gradients.apply


def _definition(input: Any, grid: Any) -> Tensor:
    """At a whole position it has the derivative from the right, as PyTorch's kernel does, even at -1."""
    _, channels, height, width = input.shape
    precision = sum_dtype(input.dtype)
    pixels = input.flatten(2).to(precision)
    terms = []
    for row, row_inside, row_weight in _neighbours(grid[:, None, :, :, 1].to(precision), height):
        for column, column_inside, column_weight in _neighbours(grid[:, None, :, :, 0].to(precision), width):
            places = (row * width + column).flatten(2).expand(-1, channels, -1)
            values = pixels.gather(2, places).unflatten(2, grid.shape[1:3])
            terms.append(torch.where(row_inside & column_inside, values, 0) * row_weight * column_weight)
    return torch.stack(terms).sum(0).to(input.dtype)


def _neighbours(coordinate: Tensor, side: int) -> list[tuple[Tensor, Tensor, Tensor]]:
    """For the two pixels beside each position along an axis: an index, whether it is inside, and a weight."""
    position = (((coordinate + 1) * side - 1) / 2).clamp(-2, side + 1)
    cell = position.detach().floor()
    both = (cell, cell + 1 - position), (cell + 1, position - cell)
    return [(pixel.long().clamp(0, side - 1), (pixel >= 0) & (pixel < side), weight) for pixel, weight in both]
