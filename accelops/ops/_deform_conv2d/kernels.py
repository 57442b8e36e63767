"""`deform_columns` samples a tile of output pixels, and the device's GEMM multiplies it. A CPU fuses the two."""

import torch
from torch import Tensor

from accelops.extend import Backend, Plan, Tensors, converted

from .._deform_columns import op as sampler
from . import by_group, op
from ._products import Products, dense
from ._tiles import Tile, tiles


@op.runner()
def _widened(plan: Plan, inputs: Tensors, backend: Backend | None) -> tuple[Tensors, str]:
    """Half types are multiplied as float32, and round once."""
    return _run(plan, inputs, backend, dtype=plan.precision)


@op.runner("cuda", "rocm", "cuda-emulated", "rocm-emulated")
def _on_matrix_units(plan: Plan, inputs: Tensors, backend: Backend | None) -> tuple[Tensors, str]:
    """The columns have the features' dtype, so half types get the GPU's fastest products."""
    return _run(plan, inputs, backend, dtype=plan.dtype)


def _run(plan: Plan, inputs: Tensors, backend: Backend | None, dtype: torch.dtype) -> tuple[Tensors, str]:
    """`dtype` is that of the columns."""
    with torch.no_grad(), plan.without_autocast():
        call = _Call(plan, inputs[plan.backward :], dtype)
        outputs = call.backward(inputs[0]) if plan.backward else call.forward()
    lowered = dtype == torch.float32 and backend is not None and backend.rounds_products(plan.device)
    return outputs, f"vendor_{plan.kernel}" if lowered or dtype != plan.precision else plan.kernel


class _Call:
    def __init__(self, plan: Plan, operands: Tensors, dtype: torch.dtype) -> None:
        input, offset, weight, self.bias, self.mask = operands
        assert input is not None
        assert offset is not None
        assert weight is not None
        self.plan, self.dtype = plan, dtype
        self.offset, self.weight = offset, weight
        self.maps = dense(by_group(input, offset, weight), self.dtype)
        self.products = Products(weight.to(self.dtype), self.maps, plan.options.channels_last)
        options = plan.options.of_columns(weight.shape)
        scatters = plan.backward and plan.needs[0]
        self.tiles = [*tiles(self.maps, offset, weight, options, scatters=scatters)]

    def _operands(self, tile: Tile) -> Tensors:
        operands = (
            self.maps[tile.samples],
            self.offset[tile.outputs],
            None if self.mask is None else self.mask[tile.outputs],
        )
        return operands if self.dtype == self.plan.dtype else converted(operands, self.dtype)

    def forward(self) -> Tensors:
        (output,) = self.plan.allocate()
        assert output is not None
        for tile in self.tiles:
            self.products.write(_columns(self._operands(tile), tile), self.bias, target=output[tile.outputs])
        return [output]

    def backward(self, grad: Tensor | None) -> Tensors:
        assert grad is not None
        grad_input, grad_offset, grad_weight, grad_bias, grad_mask = outputs = self.plan.allocate()
        needs = [each is not None for each in (grad_input, grad_offset, grad_mask)]
        precision = self.plan.precision
        grad_filters: Tensor | None = None
        grad_maps: Tensor | None = None
        for tile in self.tiles:
            operands, part = self._operands(tile), grad[tile.outputs]
            grads = self.products.arranged(part.to(self.dtype))
            if grad_weight is not None:
                more = self.products.grad_filters(grads, _columns(operands, tile))
                grad_filters = more.to(precision) if grad_filters is None else grad_filters.add_(more)
            if not any(needs):
                continue
            of_maps, *of_taps = sampler.run(
                [self.products.grad_columns(grads, len(part)), *operands], tile.options, needs
            )
            for whole, some in zip((grad_offset, grad_mask), of_taps, strict=True):
                if whole is not None and some is not None:
                    whole[tile.outputs].copy_(some)
            if grad_input is not None and of_maps is not None:
                grad_maps = self._summed(grad_maps, of_maps, tile)
                if tile.is_last:
                    by_group(grad_input[tile.samples], self.offset, self.weight).copy_(grad_maps)
                    grad_maps = None
            del of_maps, of_taps
        if grad_weight is not None and grad_filters is not None:
            grad_weight.copy_(self.products.as_weight(grad_filters, self.weight))
        if grad_bias is not None:
            grad_bias.copy_(grad.sum((0, 2, 3), dtype=precision))
        return outputs

    def _summed(self, before: Tensor | None, more: Tensor, tile: Tile) -> Tensor:
        """The gradient of the maps of a tile's samples, with what this tile adds to that of the tiles before it."""
        if before is None:
            return more if tile.is_last else more.to(self.plan.precision)
        return before.add_(more)


def _columns(operands: Tensors, tile: Tile) -> Tensor:
    (columns,) = sampler.run(operands, tile.options)
    assert columns is not None
    return columns
