"""The calls that the device's own library runs faster than our kernels."""

import math
from typing import Any

import torch

from accelops.extend import Backend, Plan, Tensors

from .. import _vendor
from . import op


def _leaves_our_lanes_empty(plan: Plan) -> bool:
    """Our lanes hold input channels, and NCHW reaches them eight pixels at a time. In half types we are still ahead."""
    specs: Any = plan.inputs[plan.backward :]
    (batch, channels, height, width), (outputs, _, *kernel) = specs[0].shape, specs[1].shape
    if plan.dtype != torch.float32 or batch * outputs * height * width < 50_000 or math.prod(kernel) > 25:
        return False
    if plan.options.channels_last:
        return bool(channels < 8)
    return bool((channels < 8 and outputs > channels) or (height * width < 8 and not plan.backward))


@op.runner("cpu", when=_leaves_our_lanes_empty)
def _onednn(plan: Plan, inputs: Tensors, backend: Backend) -> tuple[Tensors, str]:
    """This was measured on x86-64. oneDNN has had a precision of its own since torch 2.9."""
    onednn: Any = torch.backends.mkldnn
    lowered = hasattr(onednn, "conv") and onednn.conv.fp32_precision not in ("none", "ieee")
    if getattr(backend, "isa", None) in ("avx2", "avx512") and onednn.is_available() and onednn.enabled and not lowered:
        return _vendor.depthwise(plan, inputs), f"{plan.kernel}_onednn"
    return backend.run(plan, inputs)


def _suits_cudnn(plan: Plan) -> bool:
    """cuDNN has channels-last depthwise kernels up to 7x7, but indexes them with 32 bits. MIOpen's is naive."""
    specs: Any = plan.inputs[plan.backward :]
    if not plan.options.channels_last or max(specs[1].shape[2:]) > 7:
        return False
    return all(spec is None or math.prod(spec.shape) < 2**31 for spec in (*plan.inputs, *plan.outputs))


@op.runner("cuda", "cuda-emulated", when=_suits_cudnn)
def _cudnn(plan: Plan, inputs: Tensors, backend: Backend) -> tuple[Tensors, str]:
    return _vendor.depthwise(plan, inputs), f"vendor_{plan.kernel}"
