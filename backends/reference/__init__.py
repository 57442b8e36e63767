"""Each operator's definition, run as it stands on the tensors' own device. It is slow, and there for comparison."""

import torch

from accelops.extend import Backend, Plan, Tensors


class Reference(Backend):
    name = "reference"
    device = torch.device("cpu")
    any_device = True

    def supports(self, plan: Plan) -> bool:
        return True

    def run(self, plan: Plan, inputs: Tensors) -> tuple[Tensors, str]:
        return plan.by_definition(inputs, formula=False), plan.kernel
