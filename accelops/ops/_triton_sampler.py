"""The bilinear sampler in Triton: one kernel for the samples or for their gradients, for every deformable operator.

A slot is one group of channels at one output pixel or query. A program owns a tile of slots with all their channels,
and walks through their taps. Its tensors are (slots, taps) or (slots, taps, channels). It keeps the slots' sums, or
their gradient, from the first tap to the last. Only the map's gradient is shared with others, through atomics.

triton-ascend 3.2.0 copies a row at a time where rows are at computed addresses, and drops the mask as it does so.
A corner outside the map therefore points at a row inside it, and its values are replaced by zeros.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from accelops.extend import Plan, Tensors, ceil_div, sum_dtype

from . import _triton

MAX_DEPTH = 2048  # A tile holds all channels of a group.
ASCEND_BLOCK = 32  # Rows of any size but a multiple of these bytes are copied an element at a time.

# The elements of a tile.
_ASCEND_TILE = 2048  # The backward kernel's buffers then fit the 192 KB of the unified buffer.
_WARP_TILE = 256  # With 8 channels to a thread, one load has 16 bytes of a half type.
_INTERPRETER_TILE = 2**17  # Its time goes with the statements, whatever their size.


class Window(NamedTuple):
    """Taps on a grid about each output's anchor, in x-major order, from which offsets displace them."""

    kernel_height: int = 1
    left_out: int = -1  # This tap of the grid is skipped, if it is not negative.
    stride_y: int = 0
    stride_x: int = 0
    anchor_y: int = 0  # This is the first output's.
    anchor_x: int = 0
    dilation_y: int = 0
    dilation_x: int = 0
    centre_y: int = 0
    centre_x: int = 0
    scale: float = 1.0


class Levels(NamedTuple):
    """Taps that each span a map of their own from 0 to 1."""

    table: Tensor  # It is (3, P): the height, width and first pixel of each tap's map.
    blank: Tensor | None  # If there is this one number, every result starts from it and not from zero.


class Tile(NamedTuple):
    tile_slots: int
    tile_taps: int
    tile_channels: int
    num_warps: int = 4


def _tile(map: Tensor, slots: int, taps: int) -> Tile:
    depth = map.shape[-1]
    channels = triton.next_power_of_2(depth)
    if _triton.on_ascend(map):  # It takes any size, so that no row needs a mask.
        return Tile(min(_ASCEND_TILE // channels, 256), 1, depth)
    if _triton.INTERPRETED:
        tile_taps = min(triton.next_power_of_2(taps), 256, _INTERPRETER_TILE // channels)
        return Tile(
            min(triton.next_power_of_2(slots), _INTERPRETER_TILE // (tile_taps * channels)), tile_taps, channels
        )
    # With fewer slots than threads, each thread reads its own coordinates, and none go through shared memory.
    warps = max(4, channels // _WARP_TILE)
    return Tile(min(warps * _WARP_TILE // channels, 64), 1, channels, warps)


@triton.jit
def _axis(distance: tl.tensor, anchor: tl.tensor, side: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first of the two pixels beside each tap; whether each is inside the map; and their weights.

    Ascend's vector unit compares only floats. Whole numbers within a map are exact in them, larger ones round to
    others outside it, and NaN fails every comparison.
    """
    cell = tl.floor(distance)
    first = cell + anchor
    has_first = (first > -1) & (first < side)
    has_second = (distance > -1 - anchor) & (first < side - 1)
    pixel = tl.where(has_first | has_second, first, 0).to(tl.int32)
    return pixel, has_first, has_second, (cell + 1) - distance, distance - cell


@triton.jit
def _corner(
    map: tl.tensor,
    for_map: tl.tensor,
    held: tl.tensor,
    row: tl.tensor,
    inside: tl.tensor,
    weight: tl.tensor,
    depth: tl.constexpr,
    backward: tl.constexpr,
    ascend: tl.constexpr,
) -> tl.tensor:
    """Forward, add one corner of each tap to the sums `held`. Backward, spread the gradient `held` to that corner,
    and give their dot product. Without a `map` there is none, and the result means nothing."""
    channel = tl.arange(0, held.shape[2])[None, None, :]
    elements = tl.where(inside, row, 0)[:, :, None] * depth + channel
    exists = inside[:, :, None]
    if depth < held.shape[2]:
        exists = exists & (channel < depth)
    if for_map is not None:
        if ascend:  # A mask would make an atomic of each element, and not of each row.
            tl.atomic_add(for_map + elements, tl.where(exists, held * weight[:, :, None], 0))
        else:
            tl.atomic_add(for_map + elements, held * weight[:, :, None], mask=exists, sem="relaxed")
    if map is None:
        result = weight
    else:
        values = tl.load(map + elements, mask=exists, other=0).to(held.dtype)
        if backward:
            result = tl.where(inside, tl.sum(values * held, 2), 0)
        else:
            result = tl.fma(values, tl.where(inside, weight, 0)[:, :, None], held)
    return result


_SIZES = "pixels", "groups", "taps", "area", "map_height", "map_width", "rows", "columns"
_STRIDES = "pairs_by_pixel", "pairs_by_group", "weights_by_pixel", "weights_by_group"


# Neither sizes nor the alignment of coordinates matter to the code, so all stages of a model share it.
@triton.jit(do_not_specialize=[*_SIZES, *_STRIDES, "pairs", "weights", "for_pairs", "for_weights"])
def sampler(
    first_task: tl.tensor,
    map: tl.tensor,
    pairs: tl.tensor,
    weights: tl.tensor,
    features: tl.tensor,
    for_map: tl.tensor,
    for_pairs: tl.tensor,
    for_weights: tl.tensor,
    table: tl.tensor,
    blank: tl.tensor,
    pixels: tl.tensor,
    groups: tl.tensor,
    taps: tl.tensor,
    area: tl.tensor,
    map_height: tl.tensor,
    map_width: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    pairs_by_pixel: tl.tensor,
    pairs_by_group: tl.tensor,
    weights_by_pixel: tl.tensor,
    weights_by_group: tl.tensor,
    kernel_height: tl.constexpr,
    left_out: tl.constexpr,
    stride_y: tl.constexpr,
    stride_x: tl.constexpr,
    anchor_y: tl.constexpr,
    anchor_x: tl.constexpr,
    dilation_y: tl.constexpr,
    dilation_x: tl.constexpr,
    centre_y: tl.constexpr,
    centre_x: tl.constexpr,
    scale: tl.constexpr,
    depth: tl.constexpr,
    real: tl.constexpr,
    backward: tl.constexpr,
    ascend: tl.constexpr,
    tile_slots: tl.constexpr,
    tile_taps: tl.constexpr,
    tile_channels: tl.constexpr,
) -> None:
    """`features` is the output, or its gradient. A pointer is None if the call has no use for it."""
    task = first_task + tl.program_id(0)
    lane = tl.arange(0, tile_slots)[:, None]
    if ascend:  # The slots of one group are evenly spaced in every tensor, so one strided copy moves them.
        pixel = task // groups * tile_slots + lane
        group = task % groups
    else:  # Neighbouring slots make whole cache lines.
        pixel = (task * tile_slots + lane) // groups
        group = (task * tile_slots + lane) % groups
    first_row = pixel // (rows * columns) * area * groups + group
    at_y = (pixel // columns % rows * stride_y + anchor_y).to(real)
    at_x = (pixel % columns * stride_x + anchor_x).to(real)
    nothing = 0.0 if blank is None else tl.load(blank)

    channel = tl.arange(0, tile_channels)[None, :]
    features += (pixel * groups + group) * depth + channel
    has_features = (pixel < pixels) & (channel < depth)
    if backward:
        held = tl.load(features, mask=has_features, other=0).to(real)[:, None, :]
    else:
        held = tl.full((tile_slots, tile_taps, tile_channels), 0, real)

    for first_tap in range(0, taps, tile_taps):
        tap = first_tap
        live = pixel < pixels
        if tile_taps > 1:
            tap = first_tap + tl.arange(0, tile_taps)[None, :]
            live = live & (tap < taps)
        pair = pixel * pairs_by_pixel + (group * pairs_by_group + 2 * tap)
        single = pixel * weights_by_pixel + (group * weights_by_group + tap)
        x = tl.load(pairs + pair, mask=live, other=0).to(real)
        y = tl.load(pairs + pair + 1, mask=live, other=0).to(real)
        weight = tl.load(weights + single, mask=live, other=0).to(real)
        if table is None:
            height, width, start = map_height, map_width, 0
            place = tap if left_out < 0 else tap + (tap >= left_out).to(tl.int32)
            scale_y = tl.full((), scale, real)
            scale_x = scale_y
            y = ((place % kernel_height * dilation_y - centre_y).to(real) + y) * scale_y
            x = ((place // kernel_height * dilation_x - centre_x).to(real) + x) * scale_x
        else:
            level = table + tl.minimum(tap, taps - 1)
            height, width, start = tl.load(level), tl.load(level + taps), tl.load(level + 2 * taps)
            scale_y = height.to(real)
            scale_x = width.to(real)
            y = y * scale_y - 0.5
            x = x * scale_x - 0.5
        pixel_y, has_top, has_bottom, top, bottom = _axis(y, at_y, height.to(real))
        pixel_x, has_left, has_right, left, right = _axis(x, at_x, width.to(real))
        has_top &= live
        has_bottom &= live
        above = first_row + (start + pixel_y * width + pixel_x) * groups
        below = above + width * groups
        upper = top * weight
        lower = bottom * weight
        a = _corner(map, for_map, held, above, has_top & has_left, upper * left, depth, backward, ascend)
        held = held if backward else a
        b = _corner(map, for_map, held, above + groups, has_top & has_right, upper * right, depth, backward, ascend)
        held = held if backward else b
        c = _corner(map, for_map, held, below, has_bottom & has_left, lower * left, depth, backward, ascend)
        held = held if backward else c
        d = _corner(map, for_map, held, below + groups, has_bottom & has_right, lower * right, depth, backward, ascend)
        held = held if backward else d
        if backward:
            counts = (has_top | has_bottom) & (has_left | has_right)
            upper = a * left + b * right
            lower = c * left + d * right
            if for_pairs is not None:
                by_x = ((b - a) * top + (d - c) * bottom) * weight * scale_x
                by_y = (lower - upper) * weight * scale_y
                _triton.store(for_pairs + pair, tl.where(counts, by_x, nothing), live)
                _triton.store(for_pairs + pair + 1, tl.where(counts, by_y, nothing), live)
            if for_weights is not None:
                _triton.store(for_weights + single, tl.where(counts, upper * top + lower * bottom, nothing), live)
    if not backward:
        _triton.store(features, tl.sum(held, 1) + nothing, has_features)


def serves(plan: Plan, depth: int) -> bool:
    """For `when=`. Atomics add in any order, so deterministic mode leaves the map's gradient to `portable`."""
    unordered = plan.backward and plan.needs[0] and torch.are_deterministic_algorithms_enabled()
    by_element = plan.device.type == "npu" and depth * plan.dtype.itemsize % ASCEND_BLOCK != 0
    return _triton.serves(plan) and depth <= MAX_DEPTH and not (unordered or by_element)


def _launch(
    map: Tensor, pairs: Tensor, weights: Tensor, taps: Window | Levels, features: Tensor, results: Tensors
) -> None:
    """Forward, `results` is three Nones."""
    for_map, for_pairs, for_weights = results
    batch, rows, columns, groups, count = weights.shape
    pixels = batch * rows * columns
    pairs, weights = pairs.flatten(0, 2), weights.flatten(0, 2)
    ascend = _triton.on_ascend(map)
    tile = _tile(map, pixels * groups, count)
    only_spreads = for_map is not None and for_pairs is None and for_weights is None
    _triton.launch(
        sampler,
        ceil_div(pixels, tile.tile_slots) * groups if ascend else ceil_div(pixels * groups, tile.tile_slots),
        map,
        map=None if only_spreads else map.contiguous(),
        pairs=pairs,
        weights=weights,
        features=features,
        for_map=for_map,
        for_pairs=for_pairs,
        for_weights=for_weights,
        table=taps.table if isinstance(taps, Levels) else None,
        blank=taps.blank if isinstance(taps, Levels) else None,
        pixels=pixels,
        groups=groups,
        taps=count,
        area=map.shape[1] * map.shape[2],
        map_height=map.shape[1],
        map_width=map.shape[2],
        rows=rows,
        columns=columns,
        pairs_by_pixel=pairs.stride(0),
        pairs_by_group=pairs.stride(1),
        weights_by_pixel=weights.stride(0),
        weights_by_group=weights.stride(1),
        **(taps if isinstance(taps, Window) else Window())._asdict(),
        depth=map.shape[4],
        real=_triton.sum_type(map),
        backward=any(result is not None for result in results),
        ascend=ascend,
        **tile._asdict(),
        enable_fp_fusion=False,  # A position is rounded after each step, or a tap could fall in another cell.
    )


def sample(map: Tensor, pairs: Tensor, weights: Tensor, taps: Window | Levels, output: Tensor) -> None:
    """`map` is (N, H, W, G, D). `pairs` is (N, Ho, Wo, G, 2*P), and `weights` is (N, Ho, Wo, G, P)."""
    _launch(map, pairs, weights, taps, output, (None, None, None))


def gradients(
    grad: Tensor, map: Tensor, pairs: Tensor, weights: Tensor, taps: Window | Levels, results: Tensors
) -> None:
    """Of the map, the pairs and the weights."""
    for_map, *others = results
    sums = for_map
    if for_map is not None:
        if for_map.dtype != sum_dtype(for_map.dtype):
            sums = torch.empty_like(for_map, dtype=torch.float32)
        if isinstance(taps, Levels) and taps.blank is not None:
            sums.copy_(taps.blank)
        else:
            sums.zero_()
    _launch(map, pairs, weights, taps, grad.contiguous(), (sums, *others))
    if sums is not for_map:
        for_map.copy_(sums)
