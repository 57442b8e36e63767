"""Correlation in Triton.

A map's pixels are numbered row by row, so a displacement, or tap, adds a constant to them. A tile is some taps, some
channels and a run of pixels, which is long in memory whatever the map's width. A pixel that a tap takes past the side
of the map lands in another row, and its sum is dropped afterwards.

Forward, a task owns a run of pixels at several taps, which share each load of `input1`. Backward, it owns some
channels of a run in one gradient, and gathers from every tap, so nothing needs an atomic.
"""

import math

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from accelops.extend import Pair, Plan, Tensors, ceil_div

from .. import _triton, _triton_bands
from . import Options, op
from .kernels import spaced_out

MAX_WIDTH = 2**20  # Columns of maps and patches are found in float32, which Ascend's vector unit can divide.

# Taps, channels and pixels. On Ascend these take two thirds of the unified buffer; a GPU's thread has whole pixels.
_VOLUME = _triton_bands.Tiles(ascend=(8, 32, 128), gpu=(8, 1, 128))
_GRADIENT = _triton_bands.Tiles(ascend=(1, 16, 256), gpu=(1, 8, 256))

# No size is specialised. On a GPU that also keeps neighbouring pixels in neighbouring lanes, as unaligned loads need.
_SIZES = ["first_task", "task_count", "channels", "pixels", "width", "patch_h", "patch_w", "step_h", "step_w"]


@triton.jit
def _columns(first: tl.tensor, width: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The columns of a run of pixels or taps. The half keeps an inexact quotient between the right whole numbers."""
    along = (first % width).to(tl.float32) + tl.arange(0, COUNT).to(tl.float32)
    return along - tl.floor((along + 0.5) / width) * width


@triton.jit
def _shift(
    tap: tl.tensor, width: tl.tensor, patch_h: tl.tensor, patch_w: tl.tensor, step_h: tl.tensor, step_w: tl.tensor
) -> tl.tensor:
    """What a tap adds to the number of a pixel."""
    return (tap // patch_w - (patch_h - 1) // 2) * step_h * width + (tap % patch_w - (patch_w - 1) // 2) * step_w


@triton.jit
def _run(
    planes: tl.tensor,
    first: tl.tensor,
    wanted: tl.tensor,
    pixels: tl.tensor,
    margin: tl.tensor,
    PIXELS: tl.constexpr,
    ASCEND: tl.constexpr,
) -> tl.tensor:
    """A run of pixels from each of `planes`, with zeros before a plane's start and after its end."""
    lane = tl.arange(0, PIXELS)[None, None, :]
    if ASCEND:  # Its copies cannot skip the start of a row, so each plane follows a margin of zeros.
        pixel = tl.maximum(first + margin, 0) + lane
        inside = pixel < pixels + margin
    else:
        pixel = first + lane
        inside = (pixel >= 0) & (pixel < pixels)
    return tl.load(planes + pixel, mask=wanted & inside, other=0.0)


@triton.jit(do_not_specialize=_SIZES)
def _volume(
    first_task: tl.tensor,
    task_count: tl.tensor,
    input1: tl.tensor,
    input2: tl.tensor,
    out: tl.tensor,
    channels: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    patch_h: tl.tensor,
    patch_w: tl.tensor,
    step_h: tl.tensor,
    step_w: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    ASCEND: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    taps = patch_h * patch_w
    groups = (taps + (TAPS - 1)) // TAPS
    runs = (pixels + (PIXELS - 1)) // PIXELS
    margin = tl.minimum(pixels, PIXELS) if ASCEND else 0
    slot = tl.arange(0, TAPS)[:, None, None]
    start = first_task + tl.program_id(0)
    for task in range(start, task_count if ASCEND else start + 1, PROGRAMS):
        first_tap = task % groups * TAPS
        first_pixel = task // groups % runs * PIXELS
        sample = task // groups // runs
        pixel = first_pixel + tl.arange(0, PIXELS)[None, None, :]
        dx = (_columns(first_tap, patch_w, TAPS)[:, None, None] - (patch_w - 1) // 2) * step_w
        column = _columns(first_pixel, width, PIXELS)[None, None, :] + dx
        counts = (column >= 0) & (column < width)
        if not ASCEND:  # A sum that is dropped anyway reads the first pixel, which spares a GPU a mask for each tap.
            source = pixel + _shift(first_tap + slot, width, patch_h, patch_w, step_h, step_w)
            counts &= (source >= 0) & (source < pixels)
            source = tl.where(counts, source, 0)
        sums = tl.full((TAPS, 1, PIXELS), 0, SUM)
        for first_channel in range(0, channels, CHANNELS):
            channel = first_channel + tl.arange(0, CHANNELS)[None, :, None]
            present = channel < channels
            plane = sample * channels + channel
            own = tl.load(input1 + plane * pixels + pixel, mask=present & (pixel < pixels), other=0.0).to(SUM)
            planes = input2 + plane * (pixels + margin)
            if ASCEND:  # Each tap is loaded in turn, and added to its own slot of the sums.
                for turn in range(tl.minimum(TAPS, taps - first_tap)):
                    first = first_pixel + _shift(first_tap + turn, width, patch_h, patch_w, step_h, step_w)
                    products = own * _run(planes, first, present, pixels, margin, PIXELS, ASCEND)
                    sums = tl.where(slot.to(tl.float32) == turn, sums + tl.sum(products, 1, keep_dims=True), sums)
            else:
                sums += tl.sum(own * tl.load(planes + source, mask=present, other=0.0), 1, keep_dims=True)
        targets = out + (sample * taps + first_tap + slot) * pixels + pixel
        _triton.store(targets, tl.where(counts, sums, 0.0), (first_tap + slot < taps) & (pixel < pixels))


@triton.jit(do_not_specialize=[*_SIZES, "mirrored"])
def _gradient(
    first_task: tl.tensor,
    task_count: tl.tensor,
    grad: tl.tensor,
    other: tl.tensor,
    out: tl.tensor,
    channels: tl.tensor,
    pixels: tl.tensor,
    width: tl.tensor,
    patch_h: tl.tensor,
    patch_w: tl.tensor,
    step_h: tl.tensor,
    step_w: tl.tensor,
    mirrored: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PIXELS: tl.constexpr,
    PROGRAMS: tl.constexpr,
    ASCEND: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    """`input1`'s gradient, from `input2`. For `input2`'s the steps are negative, and `mirrored` shifts `grad` too."""
    groups = (channels + (CHANNELS - 1)) // CHANNELS
    runs = (pixels + (PIXELS - 1)) // PIXELS
    margin = tl.minimum(pixels, PIXELS) if ASCEND else 0
    centre_h = (patch_h - 1) // 2
    centre_w = (patch_w - 1) // 2
    pitch = pixels + margin
    start = first_task + tl.program_id(0)
    for task in range(start, task_count if ASCEND else start + 1, PROGRAMS):
        first_pixel = task // groups % runs * PIXELS
        sample = task // groups // runs
        channel = task % groups * CHANNELS + tl.arange(0, CHANNELS)[None, :, None]
        present = channel < channels
        plane = sample * channels + channel
        planes = other + (plane if ASCEND else tl.where(present, plane, 0)) * pitch  # A GPU then masks no channel.
        column = _columns(first_pixel, width, PIXELS)[None, None, :]
        total = tl.full((1, CHANNELS, PIXELS), 0, SUM)
        for first_q in range(0, patch_w, TAPS):
            q = first_q + (tl.arange(0, TAPS)[:, None, None] if TAPS > 1 else 0)
            wanted = present if ASCEND else q < patch_w
            dx = (q - centre_w) * step_w
            # A column of the patch drops the same pixels, so its taps are summed first.
            part = tl.full((TAPS, CHANNELS, PIXELS), 0, SUM)
            for p in range(patch_h):
                shift = (p - centre_h) * step_h * width + dx
                weights = grad + ((sample * patch_h + p) * patch_w + q) * pitch
                weight = _run(weights, first_pixel + shift * mirrored, q < patch_w, pixels, margin, PIXELS, ASCEND)
                value = _run(planes, first_pixel + shift, wanted, pixels, margin, PIXELS, ASCEND)
                part += weight.to(SUM) * value
            part = tl.where((column >= -dx) & (column < width - dx), part, 0.0)
            total += tl.sum(part, 0, keep_dims=True) if TAPS > 1 else part
        pixel = first_pixel + tl.arange(0, PIXELS)[None, None, :]
        _triton.store(out + plane * pixels + pixel, total, present & (pixel < pixels))


def _serves(plan: Plan) -> bool:
    """A window of one pixel, whose stride divides the step between taps. That is a plain call on a smaller map."""
    options = plan.options
    shapes = [spec.shape for spec in plan.inputs if spec is not None]
    pointwise = options.kernel_size == (1, 1) and options.padding == (0, 0)
    divides = all(step % stride == 0 for step, stride in zip(options.dilation_patch, options.stride, strict=True))
    # On Ascend, the margins of `_planes` can double a tensor.
    has_room = not _triton.on_ascend(plan) or 2 * max(map(math.prod, shapes)) <= _triton.MAX_ELEMENTS
    narrow = max(shapes[-1][3], options.patch_size[1]) <= MAX_WIDTH
    return pointwise and divides and has_room and narrow and _triton.serves(plan)


def _subsampled(maps: Tensor, stride: Pair) -> Tensor:
    return maps if stride == (1, 1) else maps[:, :, :: stride[0], :: stride[1]]


def _planes(maps: Tensor, run: int) -> Tensor:
    """Dense planes. On Ascend each follows as many zeros as a run of its pixels can reach."""
    if _triton.on_ascend(maps):
        planes = maps.flatten(-2)
        maps = F.pad(planes, (min(planes.shape[-1], run), 0))
    return maps.contiguous()


def _sizes(volume: Tensor, channels: int, options: Options, sign: int = 1) -> dict[str, int]:
    """A step of the map's size leaves it as surely as a longer one, and keeps the offsets within 32 bits."""
    _, patch_h, patch_w, height, width = volume.shape
    return {
        "channels": channels,
        "pixels": height * width,
        "width": width,
        "patch_h": patch_h,
        "patch_w": patch_w,
        "step_h": sign * min(options.dilation_patch[0] // options.stride[0], height),
        "step_w": sign * min(options.dilation_patch[1] // options.stride[1], width),
    }


@op.kernel("triton", when=_serves)
def forward(input1: Tensor, input2: Tensor, options: Options, out: Tensor) -> None:
    batch, channels, _, _ = input1.shape
    taps = math.prod(options.patch_size)
    sizes = _sizes(out, channels, options)
    tile = _VOLUME.choose(out, TAPS=taps, CHANNELS=channels, PIXELS=sizes["pixels"])
    _triton_bands.launch(
        _volume,
        batch * ceil_div(taps, tile["TAPS"]) * ceil_div(sizes["pixels"], tile["PIXELS"]),
        out,
        input1=_subsampled(input1, options.stride).contiguous(),
        input2=_planes(_subsampled(input2, options.stride), tile["PIXELS"]),
        out=out,
        **sizes,
        **tile,
    )


@op.kernel("triton", backward=True, when=_serves)
def backward(grad: Tensor, input1: Tensor, input2: Tensor, options: Options, out: Tensors) -> None:
    batch, channels, _, _ = input1.shape
    sizes = _sizes(grad, channels, options)
    tile = _GRADIENT.choose(grad, TAPS=sizes["patch_w"], CHANNELS=channels, PIXELS=sizes["pixels"])
    weights = _planes(grad, tile["PIXELS"])
    for result, other, mirrored in (out[0], input2, False), (out[1], input1, True):
        if result is None:
            continue
        other = _subsampled(other, options.stride)
        sums = result if result.shape == other.shape else other.new_empty(other.shape)
        _triton_bands.launch(
            _gradient,
            batch * ceil_div(channels, tile["CHANNELS"]) * ceil_div(sizes["pixels"], tile["PIXELS"]),
            grad,
            grad=weights,
            other=_planes(other, tile["PIXELS"]),
            out=sums,
            **_sizes(grad, channels, options, sign=-1 if mirrored else 1),
            mirrored=int(mirrored),
            **tile,
        )
        if sums is not result:
            result.copy_(spaced_out(sums, spacing=options.stride, shape=result.shape))
