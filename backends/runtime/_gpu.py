"""The way from a plan to the kernels of `csrc_cuda`, which the GPU backends and their emulators share."""

import torch
from torch import Tensor

from accelops.extend import Backend, Plan, Tensors

from ._library import Library


class Gpu(Backend):
    def library(self, device: torch.device) -> Library:
        raise NotImplementedError

    def stream(self, device: torch.device) -> int:
        raise NotImplementedError

    def supports(self, plan: Plan) -> bool:
        """Another package's operator has a namespace in its name. Asking for it must not build an emulator."""
        return "::" not in plan.kernel and self.library(plan.device).has(plan.kernel)

    def run(self, plan: Plan, inputs: Tensors) -> tuple[Tensors, str]:
        if all(spec is None or spec.memory_format == torch.contiguous_format for spec in plan.outputs):
            outputs = plan.allocate()
            return outputs, self._launch(plan, inputs, outputs)
        results = [
            None if spec is None else torch.empty(spec.shape, dtype=spec.dtype, device=plan.device)
            for spec in plan.outputs
        ]
        kernel = self._launch(plan, inputs, results)
        pairs = zip(plan.allocate(), results, strict=True)
        return [None if output is None or result is None else output.copy_(result) for output, result in pairs], kernel

    def _launch(self, plan: Plan, inputs: Tensors, outputs: Tensors) -> str:
        dense = [_dense(t) if read and t is not None else None for t, read in zip(inputs, plan.reads, strict=True)]
        with self.current(plan.device):
            call = self.library(plan.device).launch(plan, [*dense, *outputs], stream=self.stream(plan.device))
        return str(call.message.decode())


def _dense(tensor: Tensor) -> Tensor:
    """One copy at the speed of memory lets every layout have the tuned kernels."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
