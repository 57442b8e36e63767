"""The portable kernel. It makes far fewer calls than tiles of `deform_columns` would, as it places each tap once."""

import torch
from torch import Tensor

from accelops.extend import Backend, Plan, Tensors

from .. import _sampler, _taps
from .._deform_columns.kernels import as_channels, layout, operands
from . import by_group, op
from ._products import OneDnnProducts, Products

op.load("kernels")  # The kernel there serves every backend, and the latest one comes first.


class _Call:
    def __init__(self, plan: Plan, inputs: Tensors) -> None:
        input, offset, weight, self.bias, mask = inputs
        assert input is not None
        assert offset is not None
        assert weight is not None
        self.plan, self.weight = plan, weight
        maps = by_group(input, offset, weight)
        self.layout = layout(plan.options.of_columns(weight.shape))
        self.maps, self.pairs, self.mask = operands(maps, offset, mask)
        products = OneDnnProducts if input.is_cpu and OneDnnProducts.serves(plan) else Products
        self.products = products(weight.to(plan.precision), maps, plan.options.channels_last)

    def forward(self) -> Tensors:
        (output,) = self.plan.allocate()
        assert output is not None
        for (samples, rows, places, _), columns in _sampler.sampled(self.layout, self.maps, self.pairs, self.mask):
            target = output[samples, :, rows, places]
            sums = self.products.output(columns).unflatten(1, (len(target), *target.shape[2:])).transpose(0, 1)
            del columns
            if self.bias is None:
                target.copy_(sums)
            else:
                torch.add(sums, self.bias[:, None, None], out=target)
        return [output]

    def backward(self, grad: Tensor | None) -> Tensors:
        assert grad is not None
        for_input, for_offset, for_weight, for_bias, for_mask = self.plan.needs
        grad_filters = None

        def grad_columns(box: _sampler.Box, taps: _taps.Taps, table: Tensor) -> Tensor:
            nonlocal grad_filters
            samples, rows, places, _ = box
            part = grad[samples, :, rows, places]
            grads = self.products.arranged(part.to(self.plan.precision))
            if for_weight:
                more = self.products.grad_filters(grads, _taps.sums(taps.rows, taps.by_slot(self.mask[box]), table))
                grad_filters = more if grad_filters is None else grad_filters.add_(more)
            return self.products.grad_columns(grads, len(part))

        needs = for_input, for_offset, for_mask
        found = _sampler.gradients(self.layout, grad_columns, self.maps, self.pairs, self.mask, needs)
        grad_input, grad_offset, grad_mask = map(as_channels, found)
        grad_weight = None if grad_filters is None else self.products.as_weight(grad_filters, self.weight)
        grad_bias = grad.sum((0, 2, 3), dtype=self.plan.precision) if for_bias else None
        return grad_input, grad_offset, grad_weight, grad_bias, grad_mask


@op.runner("portable")
def _run(plan: Plan, inputs: Tensors, backend: Backend | None) -> tuple[Tensors, str]:
    with torch.no_grad(), plan.without_autocast():
        call = _Call(plan, inputs[plan.backward :])
        return plan.settled(call.backward(inputs[0]), inputs) if plan.backward else call.forward(), plan.kernel
