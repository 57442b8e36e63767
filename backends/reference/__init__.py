"""Each operator's definition, run as it stands on the tensors' own device. It is slow, and there for comparison."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from accelops._plan import Plan


class Reference:
    name = "reference"
    device = torch.device("cpu")
    dtypes = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
    automatic = False
    any_device = True
    execution = "hardware"

    def probe(self) -> str | None:
        return None

    def describe(self, device: torch.device) -> dict[str, str | None]:
        return {}

    def run(self, plan: "Plan", inputs: Sequence[Tensor | None]) -> tuple[Sequence[Tensor | None], str]:
        operator, options, precision = plan.operator, plan.options, plan.precision
        wide = [t.detach().to(precision if t.is_floating_point() else t.dtype) for t in inputs if t is not None]
        with torch.autocast(plan.device.type, enabled=False):
            if plan.backward:
                results = operator.reference_results(*wide, options=options, precision=precision)[1:]
            else:
                results = [operator.reference(*operator.filled(wide), options, precision)]
        outputs = zip(plan.allocate(), results, strict=False)
        given = [None if output is None else output.copy_(result) for output, result in outputs]
        return operator.filled(given) if plan.backward else given, plan.kernel
