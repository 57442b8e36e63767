"""The operators' "triton" kernels, on whichever device this node's Triton compiles for."""

import os
from importlib.util import find_spec

from accelops.extend import Plan, Tensors

from ..portable import Portable


class Triton(Portable):
    name = "triton"
    any_device = False
    execution = "emulated"
    looks_up = ("triton", "portable")

    def probe(self) -> str | None:
        return None if find_spec("triton") and os.environ.get("TRITON_INTERPRET") == "1" else "Triton is not installed"

    def run(self, plan: Plan, inputs: Tensors) -> tuple[Tensors, str]:
        plan.operator.load("triton")
        if (kernel := plan.operator.kernel_for(plan, "triton")) is None:
            return super().run(plan, inputs)
        outputs, name = kernel.run(plan, inputs, self)
        return outputs, f"triton_{name}"


def choose() -> Portable:
    return Triton()
