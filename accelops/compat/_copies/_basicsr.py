"""BasicSR's EDVR and BasicVSR++ call torchvision, and leave BasicSR's extension out.

They are built from a file of settings, where there is no place for a call of `accelerate`.
"""

from types import ModuleType

from .._callees import for_deform_conv2d
from .._rebinding import View


def amend(module: ModuleType) -> None:
    vision = module.torchvision
    operators = View(vision.ops, {"deform_conv2d": for_deform_conv2d(vision.ops.deform_conv2d)})
    vars(module)["torchvision"] = View(vision, {"ops": operators})
