"""On every backend, `deform_columns` samples a tile of output pixels, and the platform's GEMM multiplies the tile."""

from typing import NamedTuple

import torch
from torch import Tensor

from accelops.extend import Backend, Plan, Tensors, converted

from .._deform_columns import op as sampler
from . import by_group, op
from ._products import OneDnnProducts, Products
from ._tiles import Tile, tiles


@op.runner()
def _widened(plan: Plan, inputs: Tensors, backend: Backend | None) -> tuple[Tensors, str]:
    """Half types are multiplied as float32, and round once."""
    on_host = plan.device.type == "cpu"
    products = OneDnnProducts if on_host and OneDnnProducts.serves(plan) else Products
    return _run(plan, inputs, backend, _Platform(plan.precision, products, on_host))


@op.runner("cuda", "rocm", "cuda-emulated", "rocm-emulated")
def _on_matrix_units(plan: Plan, inputs: Tensors, backend: Backend | None) -> tuple[Tensors, str]:
    """The columns have the features' dtype, so half types get the GPU's fastest products."""
    return _run(plan, inputs, backend, _Platform(plan.dtype, Products, on_host=False))


class _Platform(NamedTuple):
    dtype: torch.dtype  # This is that of the columns.
    products: type[Products]
    on_host: bool


def _run(plan: Plan, inputs: Tensors, backend: Backend | None, platform: _Platform) -> tuple[Tensors, str]:
    with torch.no_grad(), plan.without_autocast():
        call = _Call(plan, inputs[plan.backward :], platform)
        outputs = call.backward(inputs[0]) if plan.backward else call.forward()
    rounds = platform.dtype != plan.precision or (platform.dtype == torch.float32 and _rounds_products(plan, backend))
    return outputs, f"vendor_{plan.kernel}" if rounds else plan.kernel


def _rounds_products(plan: Plan, backend: Backend | None) -> bool:
    """Whether the user has let float32 matmul round its factors."""
    return bool(backend and getattr(backend, "rounds_products", lambda device: False)(plan.device))


class _Call:
    def __init__(self, plan: Plan, operands: Tensors, platform: _Platform) -> None:
        input, offset, weight, self.bias, self.mask = operands
        assert input is not None and offset is not None and weight is not None
        self.plan, self.platform = plan, platform
        self.offset, self.weight = offset, weight
        self.maps = _dense(by_group(input, offset, weight), platform.dtype)
        self.products = platform.products(weight.to(platform.dtype), self.maps, plan.options.channels_last)

    def _tiles(self, scatters: bool) -> list[Tile]:
        options = self.plan.options.of_columns(self.weight.shape)
        return [*tiles(self.maps, self.offset, self.weight, options, on_host=self.platform.on_host, scatters=scatters)]

    def _operands(self, tile: Tile) -> Tensors:
        operands = tile.operands(self.maps, self.offset, self.mask)
        return operands if self.platform.dtype == self.plan.dtype else converted(operands, self.platform.dtype)

    def forward(self) -> Tensors:
        (output,) = self.plan.allocate()
        assert output is not None
        for tile in self._tiles(scatters=False):
            target = output[tile.outputs]
            sums = self.products.output(_columns(self._operands(tile), tile))
            sums = sums.unflatten(1, (len(target), *target.shape[2:])).transpose(0, 1)
            if self.bias is None:
                target.copy_(sums)
            else:
                torch.add(sums, self.bias[:, None, None], out=target)
        return [output]

    def backward(self, grad: Tensor | None) -> Tensors:
        assert grad is not None
        grad_input, grad_offset, grad_weight, grad_bias, grad_mask = outputs = self.plan.allocate()
        needs = [each is not None for each in (grad_input, grad_offset, grad_mask)]
        precision = self.plan.precision
        grad_maps = torch.zeros_like(self.maps, dtype=precision) if needs[0] else None
        grad_filters = None
        for tile in self._tiles(scatters=needs[0]):
            operands, part = self._operands(tile), grad[tile.outputs]
            grads = self.products.arranged(part.to(self.platform.dtype))
            if grad_weight is not None:
                more = self.products.grad_filters(grads, _columns(operands, tile))
                grad_filters = more.to(precision) if grad_filters is None else grad_filters.add_(more)
            if any(needs):
                found = sampler.run([self.products.grad_columns(grads, len(part)), *operands], tile.options, needs)
                if grad_maps is not None:
                    grad_maps[tile.inputs] += found[0]
                for whole, some in zip((grad_offset, grad_mask), found[1:], strict=True):
                    if whole is not None:
                        whole[tile.outputs] = some
        if grad_input is not None:
            by_group(grad_input, self.offset, self.weight).copy_(grad_maps)
        if grad_weight is not None:
            grad_weight.copy_(self.products.as_weight(grad_filters, self.weight))
        if grad_bias is not None:
            grad_bias.copy_(grad.sum((0, 2, 3), dtype=precision))
        return outputs


def _columns(operands: Tensors, tile: Tile) -> Tensor:
    (columns,) = sampler.run(operands, tile.options)
    assert columns is not None
    return columns


def _dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype and tensor.is_contiguous():
        return tensor
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)
