"""The depthwise convolutions that oneDNN runs faster than our kernels, by measurement on x86-64."""

import math
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from accelops._plan import Plan


def is_faster(plan: "Plan") -> bool:
    if not _leaves_our_lanes_empty(plan):
        return False
    onednn: Any = torch.backends.mkldnn
    lowered = hasattr(onednn, "conv") and onednn.conv.fp32_precision not in ("none", "ieee")  # from torch 2.9
    return bool(onednn.is_available() and onednn.enabled and not lowered)


@lru_cache(maxsize=1024)
def _leaves_our_lanes_empty(plan: "Plan") -> bool:
    """Our lanes hold input channels, and NCHW reaches them eight pixels at a time. In half types we are still ahead."""
    specs: Any = plan.inputs[plan.backward :]
    (batch, channels, height, width), (outputs, _, *kernel) = specs[0].shape, specs[1].shape
    if plan.dtype != torch.float32 or batch * outputs * height * width < 50_000 or math.prod(kernel) > 25:
        return False
    if plan.options.channels_last:
        return bool(channels < 8)
    return bool((channels < 8 and outputs > channels) or (height * width < 8 and not plan.backward))
