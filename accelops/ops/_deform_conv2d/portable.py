"""The portable kernel. It makes far fewer calls than tiles of `deform_columns` would, as it places each tap once."""

from collections.abc import Callable

import torch
from torch import Tensor

from accelops.extend import Backend, Plan, Tensors

from .. import _sampler
from .._deform_columns.kernels import layout, operands, views
from . import by_group, op
from ._products import OneDnnProducts, Products

op.load("kernels")  # The kernel there serves every backend, and the latest one comes first.


class _Call:
    def __init__(self, plan: Plan, inputs: Tensors) -> None:
        input, offset, weight, self.bias, mask = inputs
        assert input is not None
        assert offset is not None
        assert weight is not None
        self.plan, self.offset, self.weight = plan, offset, weight
        maps = by_group(input, offset, weight)
        self.options = plan.options.of_columns(weight.shape)
        self.operands = operands(maps, offset, mask, self.options)
        products = OneDnnProducts if input.is_cpu and OneDnnProducts.serves(plan) else Products
        self.products = products(weight.to(plan.precision), maps, plan.options.channels_last)

    def forward(self) -> Tensors:
        (output,) = self.plan.allocate()
        assert output is not None
        for (samples, rows, places, _), columns in _sampler.sampled(layout(self.options), *self.operands):
            self.products.write(columns, self.bias, target=output[samples, :, rows, places])
            del columns
        return [output]

    def backward(self, grad: Tensor | None) -> Tensors:
        assert grad is not None
        grad_input, grad_offset, grad_weight, grad_bias, grad_mask = outputs = self.plan.allocate()
        grad_filters = None

        def grad_columns(box: _sampler.Box, columns: Callable[[], Tensor]) -> Tensor:
            nonlocal grad_filters
            samples, rows, places, _ = box
            part = grad[samples, :, rows, places]
            order = torch.channels_last if isinstance(self.products, OneDnnProducts) else torch.preserve_format
            grads = self.products.arranged(part.to(self.plan.precision, memory_format=order))
            if grad_weight is not None:
                more = self.products.grad_filters(grads, columns())
                grad_filters = more if grad_filters is None else grad_filters.add_(more)
            return self.products.grad_columns(grads, len(part))

        grad_maps = None if grad_input is None else by_group(grad_input, self.offset, self.weight)
        out = views(grad_maps, grad_offset, grad_mask, self.options)
        _sampler.gradients(layout(self.options), grad_columns, *self.operands, [each is not None for each in out], out)
        if grad_weight is not None and grad_filters is not None:
            grad_weight.copy_(self.products.as_weight(grad_filters, self.weight))
        if grad_bias is not None:
            grad_bias.copy_(grad.sum((0, 2, 3), dtype=self.plan.precision))
        return outputs


@op.runner("portable")
def _run(plan: Plan, inputs: Tensors, backend: Backend | None) -> tuple[Tensors, str]:
    with torch.no_grad(), plan.without_autocast():
        call = _Call(plan, inputs[plan.backward :])
        return call.backward(inputs[0]) if plan.backward else call.forward(), plan.kernel
