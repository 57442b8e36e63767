"""The calls that go to the device's own library: those that it runs faster than our kernels, and `portable`'s."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from accelops.extend import Backend, Plan, Tensors, chunks, converted

from .. import _vendor
from . import op

# The most chunks that keep a call within 40 launches forward and 60 backward.
_PIECES_FORWARD, _PIECES_BACKWARD, _PIECES_FOR_BIAS = 12, 9, 6


def _leaves_our_lanes_empty(plan: Plan) -> bool:
    """Our lanes hold input channels, and NCHW reaches them eight pixels at a time. In half types we are still ahead."""
    specs: Any = plan.inputs[plan.backward :]
    (batch, channels, height, width), (outputs, _, *kernel) = specs[0].shape, specs[1].shape
    if plan.dtype != torch.float32 or batch * outputs * height * width < 50_000 or math.prod(kernel) > 25:
        return False
    if plan.options.channels_last:
        return bool(channels < 8)
    return bool((channels < 8 and outputs > channels) or (height * width < 8 and not plan.backward))


def _fits_a_masked_vector(plan: Plan) -> bool:
    """AVX-512 reads a few adjacent channels where they lie."""
    specs: Any = plan.inputs[plan.backward :]
    return bool(plan.options.channels_last and specs[0].shape[1] == specs[1].shape[0])


@op.runner("cpu", when=_leaves_our_lanes_empty)
def _onednn(plan: Plan, inputs: Tensors, backend: Backend) -> tuple[Tensors, str]:
    """This was measured on x86-64. oneDNN has had a precision of its own since torch 2.9."""
    onednn: Any = torch.backends.mkldnn
    lowered = hasattr(onednn, "conv") and onednn.conv.fp32_precision not in ("none", "ieee")
    isa = getattr(backend, "isa", None)
    ahead = isa == "avx2" or (isa == "avx512" and not _fits_a_masked_vector(plan))
    if ahead and onednn.is_available() and onednn.enabled and not lowered:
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


def _is_half_on_the_cpu(plan: Plan) -> bool:
    return plan.device.type == "cpu" and plan.dtype != plan.precision


@op.runner("portable", when=_is_half_on_the_cpu)
def _widened(plan: Plan, inputs: Tensors, backend: Backend) -> tuple[Tensors, str]:
    with torch.no_grad(), plan.without_autocast():
        return _in_float32(plan, inputs), f"vendor_{plan.kernel}"


def _in_float32(plan: Plan, inputs: Sequence[Any]) -> Tensors:
    """Some samples at a time, so that the float32 copies stay small."""
    *maps, weight, bias = inputs
    wide = replace(plan, dtype=plan.precision)
    parameters = converted([weight, bias], plan.precision)
    outputs: Sequence[Any] = plan.allocate()
    totals = [None if each is None else torch.zeros_like(each, dtype=plan.precision) for each in outputs[1:]]
    cost = 2 * sum(each.shape[1:].numel() for each in (*maps, outputs[0]) if each is not None)
    pieces = _PIECES_FORWARD
    if plan.backward:
        pieces = _PIECES_FOR_BIAS if plan.needs[2] else _PIECES_BACKWARD
    for (samples,) in chunks(weight, (len(maps[0]),), (1,), cost, pieces=pieces):
        some = slice(samples.start, samples.stop)
        operands = [*converted([each[some] for each in maps], plan.precision), *parameters]
        results: Sequence[Any] = _vendor.depthwise(wide, operands)
        if outputs[0] is not None:
            outputs[0][some].copy_(results[0])
        for total, part in zip(totals, results[1:], strict=True):
            if total is not None:
                total.add_(part)
        del operands, results
    for output, total in zip(outputs[1:], totals, strict=True):
        if output is not None:
            output.copy_(total)
    return outputs
