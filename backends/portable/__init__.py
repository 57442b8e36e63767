"""The operators' "portable" kernels, which are a few large ATen calls on whatever device the tensors are."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import lru_cache

import torch

from accelops.extend import Backend, Plan, Tensors, converted


class Portable(Backend):
    name = "portable"
    device = torch.device("cpu")
    any_device = True
    looks_up: Collection[str] = ("portable",)
    has_channels_last = True

    def widens(self, plan: Plan) -> bool:
        """Whether the device's library gets half types as float32. PyTorch's depthwise gradients round at every tap."""
        return plan.operator.vendor is not None

    def convolve(self, library: Callable[[Plan, Tensors], Tensors], plan: Plan, inputs: Tensors) -> Tensors:
        widened = plan.dtype != plan.precision and self.widens(plan)
        reordered = not self.has_channels_last and getattr(plan.options, "channels_last", False)
        if not (widened or reordered):
            return library(plan, inputs)
        plain = replace(plan, options=plan.options._replace(channels_last=False)) if reordered else plan
        results = library(plain, converted(inputs, plan.precision) if widened else inputs)
        pairs = zip(plan.allocate(), results, strict=True)
        return [None if output is None or result is None else output.copy_(result) for output, result in pairs]

    def supports(self, plan: Plan) -> bool:
        return bool(plan.operator.vendor or portable_kernel(plan))

    def run(self, plan: Plan, inputs: Tensors) -> tuple[Tensors, str]:
        if (kernel := portable_kernel(plan)) is not None:
            outputs, name = kernel(plan, inputs, self)
            lowered = plan.precision == torch.float32 and self.rounds_products(plan.device)
            return outputs, f"vendor_{name.removeprefix('vendor_')}" if lowered else name
        assert plan.operator.vendor is not None
        with torch.no_grad(), plan.without_autocast():
            return self.convolve(plan.operator.vendor, plan, inputs), f"vendor_{plan.kernel}"


@lru_cache(maxsize=1024)
def portable_kernel(plan: Plan) -> Callable[[Plan, Tensors, Backend], tuple[Tensors, str]] | None:
    """Like calls share a plan, so a kernel's `when` is asked once for them."""
    plan.operator.load(Portable.name)
    kernel = plan.operator.kernel_for(plan, Portable.name)
    return None if kernel is None else kernel.run
