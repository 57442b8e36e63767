"""Dynamic convolution in Triton.

The heads of all samples are numbered together. A tile is some taps, steps, heads and channels of a head, and a tap adds
a constant to its steps. No product is formed that the sum does not have, so a NaN stays where it belongs.

A task owns a tile of the output or of the input's gradient, and gathers from every tap. For the weight's gradient it
owns all taps of its steps and heads. Nothing needs an atomic.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from accelops.extend import Plan, Tensors, ceil_div, sum_dtype

from .. import _triton, _triton_bands
from . import Options, op

# Taps, steps, heads and depth. Ascend copies many heads at once; a GPU's cache keeps one head's steps for the next tap.
_SUMS = _triton_bands.Tiles(ascend=(1, 8, 16, 64), gpu=(1, 32, 1, 64))
_DOTS = _triton_bands.Tiles(ascend=(1, 4, 16, 64), gpu=(4, 8, 1, 64))

# These may change from call to call. The depth is specialised, so that a GPU can load whole vectors.
_SIZES = ["first_task", "task_count", "steps", "sources", "heads", "taps", "shift", "step_stride", "tap_stride"]


@triton.jit
def _features(
    features: tl.tensor,
    step: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    wanted: tl.tensor,
    steps: tl.tensor,
    heads: tl.tensor,
    depth: tl.tensor,
) -> tl.tensor:
    """A tile of (steps, heads, depth), with zeros outside. `step`, `head` and `wanted` lack the axis of channels."""
    row = (step * heads + head)[:, :, :, None]
    inside = (wanted & (step >= 0) & (step < steps))[:, :, :, None]
    return tl.load(features + (row * depth + channel), mask=inside & (channel < depth), other=0.0)


@triton.jit(do_not_specialize=[*_SIZES, "mirrored"])
def _weighted_sums(
    first_task: tl.tensor,
    task_count: tl.tensor,
    values: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor,
    sources: tl.tensor,
    heads: tl.tensor,
    depth: tl.tensor,
    taps: tl.tensor,
    shift: tl.tensor,
    step_stride: tl.tensor,
    head_stride: tl.tensor,
    tap_stride: tl.tensor,
    mirrored: tl.tensor,
    TAPS: tl.constexpr,
    STEPS: tl.constexpr,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    PROGRAMS: tl.constexpr,
    ASCEND: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    """The output, or if `mirrored` the input's gradient: each tap then leads back to the step that owns the weight."""
    runs = (steps + (STEPS - 1)) // STEPS
    slices = (depth + (DEPTH - 1)) // DEPTH
    owners = steps + (sources - steps) * mirrored
    sign = 1 - 2 * mirrored
    start = first_task + tl.program_id(0)
    for task in range(start, task_count if ASCEND else start + 1, PROGRAMS):
        step = task % runs * STEPS + tl.arange(0, STEPS)[None, :, None]
        head = task // runs // slices * HEADS + tl.arange(0, HEADS)[None, None, :]
        channel = task // runs % slices * DEPTH + tl.arange(0, DEPTH)[None, None, None, :]
        total = tl.full((1, STEPS, HEADS, DEPTH), 0, SUM)
        for first_tap in range(0, taps, TAPS):
            tap = first_tap + tl.arange(0, TAPS)[:, None, None]
            wanted = (head < heads) & (tap < taps)
            offset = (shift + tap) * sign
            owner = step + offset * mirrored
            weights = weight + (tap * tap_stride + owner * step_stride + head * head_stride)
            factor = tl.load(weights, mask=wanted & (owner >= 0) & (owner < owners), other=0.0).to(SUM)
            value = _features(values, step + offset, head, channel, wanted, sources, heads, depth)
            products = factor[:, :, :, None] * value
            total += tl.sum(products, 0, keep_dims=True) if TAPS > 1 else products
        row = (step * heads + head)[:, :, :, None]
        owned = ((step < steps) & (head < heads))[:, :, :, None]
        _triton.store(out + (row * depth + channel), total, owned & (channel < depth))


@triton.jit(do_not_specialize=_SIZES)
def _dots(
    first_task: tl.tensor,
    task_count: tl.tensor,
    grad: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    steps: tl.tensor,
    sources: tl.tensor,
    heads: tl.tensor,
    depth: tl.tensor,
    taps: tl.tensor,
    shift: tl.tensor,
    step_stride: tl.tensor,
    head_stride: tl.tensor,
    tap_stride: tl.tensor,
    TAPS: tl.constexpr,
    STEPS: tl.constexpr,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    PROGRAMS: tl.constexpr,
    ASCEND: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    """The weight's gradient. All taps share one tile of `grad`, and read what a deeper head has beyond it anew."""
    runs = (steps + (STEPS - 1)) // STEPS
    channel = tl.arange(0, DEPTH)[None, None, None, :]
    start = first_task + tl.program_id(0)
    for task in range(start, task_count if ASCEND else start + 1, PROGRAMS):
        step = task % runs * STEPS + tl.arange(0, STEPS)[None, :, None]
        head = task // runs * HEADS + tl.arange(0, HEADS)[None, None, :]
        present = head < heads
        own = _features(grad, step, head, channel, present, steps, heads, depth).to(SUM)
        for first_tap in range(0, taps, TAPS):
            tap = first_tap + tl.arange(0, TAPS)[:, None, None]
            source = step + (shift + tap)
            products = own * _features(values, source, head, channel, present, sources, heads, depth)
            for first in range(DEPTH, depth, DEPTH):
                more = _features(grad, step, head, first + channel, present, steps, heads, depth).to(SUM)
                products += more * _features(values, source, head, first + channel, present, sources, heads, depth)
            targets = out + (tap * tap_stride + step * step_stride + head * head_stride)
            _triton.store(targets, tl.sum(products, 3), present & (step < steps) & (tap < taps))


def _serves(plan: Plan) -> bool:
    """Shared weights take a workspace for each position, which must be no larger than `input` and `grad` together."""
    *_, (steps, batch, channels), (_, _, heads, taps) = (spec.shape for spec in plan.inputs if spec is not None)
    has_room = heads * taps <= 2 * channels and steps * batch * heads * taps <= _triton.MAX_ELEMENTS
    return (has_room or not plan.options.shared) and _triton.serves(plan)


def _by_head(weight: Tensor, steps: int, batch: int) -> Tensor:
    """As (steps, heads, taps). Ascend loads one tap of many heads, so there the heads are adjacent in memory."""
    if _triton.on_ascend(weight):
        return weight.expand(steps, batch, -1, -1).movedim(3, 0).contiguous().flatten(2).movedim(0, 2)
    return weight.expand(-1, batch, -1, -1).flatten(1, 2).expand(steps, -1, -1)


def _sizes(
    features: Tensor, values: Tensor, weight: Tensor, options: Options, tiles: _triton_bands.Tiles
) -> dict[str, int]:
    """For a kernel that has a tile of `features` and reads `values` at each tap."""
    steps, batch, channels = features.shape
    _, heads, taps = weight.shape
    depth = batch * channels // heads
    return {
        "steps": steps,
        "sources": len(values),
        "heads": heads,
        "depth": depth,
        "taps": taps,
        "shift": options.history - options.padding_l,
        "step_stride": weight.stride(0),
        "head_stride": weight.stride(1) if heads > 1 else 1,
        "tap_stride": weight.stride(2),
        **tiles.choose(features, TAPS=taps, STEPS=steps, HEADS=heads, DEPTH=depth),
    }


def _count_tiles(sizes: dict[str, int], *axes: str) -> int:
    return math.prod(ceil_div(sizes[axis], sizes[axis.upper()]) for axis in axes)


def _convolve(values: Tensor, weight: Tensor, options: Options, out: Tensor, mirrored: bool) -> None:
    sizes = _sizes(out, values, weight, options, _SUMS)
    _triton_bands.launch(
        _weighted_sums,
        _count_tiles(sizes, "steps", "heads", "depth"),
        out,
        values=values.contiguous(),
        weight=weight,
        out=out,
        mirrored=int(mirrored),
        **sizes,
    )


def _weight_gradient(grad: Tensor, input: Tensor, options: Options, out: Tensor) -> None:
    """Shared weights get the sum of what each position's would."""
    steps, batch, _ = grad.shape
    _, _, heads, taps = out.shape
    dtype = sum_dtype(grad.dtype) if options.shared else out.dtype
    if _triton.on_ascend(grad):
        dots = grad.new_empty((taps, steps, batch, heads), dtype=dtype).movedim(0, 3)
    else:
        dots = grad.new_empty((steps, batch, heads, taps), dtype=dtype) if options.shared else out
    by_head = dots.flatten(1, 2)
    sizes = _sizes(grad, input, by_head, options, _DOTS)
    _triton_bands.launch(
        _dots,
        _count_tiles(sizes, "steps", "heads"),
        grad,
        grad=grad,
        values=input.contiguous(),
        out=by_head,
        **sizes,
    )
    if dots is not out:
        out.copy_(dots.sum((0, 1), keepdim=True) if options.shared else dots)


@op.kernel("triton", when=_serves)
def forward(input: Tensor, weight: Tensor, options: Options, out: Tensor) -> None:
    _convolve(input, _by_head(weight, *out.shape[:2]), options, out, mirrored=False)


@op.kernel("triton", backward=True, when=_serves)
def backward(grad: Tensor, input: Tensor, weight: Tensor, options: Options, out: Tensors) -> None:
    for_input, for_weight = out
    grad = grad.contiguous()
    if for_input is not None:
        _convolve(grad, _by_head(weight, *grad.shape[:2]), options, for_input, mirrored=True)
    if for_weight is not None:
        _weight_gradient(grad, input, options, for_weight)
