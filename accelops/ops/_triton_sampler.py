"""The bilinear sampler in Triton: one kernel for the samples or for their gradients, for every deformable operator.

A slot is one group of channels at one output pixel or query. A program owns a tile of slots with all their channels,
and walks through their taps. It holds the slots' sums, or their gradient, from the first tap to the last. Only the
map's gradient is shared with other programs, through atomics.

A device takes one tap at a time, so its tensors are (slots) or (slots, channels). The interpreter takes many, as an
axis before those.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from accelops.extend import Plan, Tensors, ceil_div, sum_dtype

from . import _triton

MAX_DEPTH = 1024  # A tile has all channels of its slots, and triton-ascend crashes on a tile of one slot.
ASCEND_BLOCK = 32  # triton-ascend moves a row one element at a time, unless its bytes are a multiple of this.

_ASCEND_TILE = 2048  # Twice the elements barely fit the unified buffer, which leaves another compiler no room.
_INTERPRETER_TILE = 2**18  # Each of its statements takes long, however small.
_INTERPRETER_SLOTS = 2048  # The larger cases then still have several tiles.
_WARP = 32  # AMD's have 64 threads, each of which then gets half as much.
_WARPS = 4


class Window(NamedTuple):
    """Taps on a grid about each output's anchor, in x-major order, from which their pairs displace them."""

    kernel_height: int = 1
    left_out: int = -1  # This point of the grid has no tap, unless it is negative.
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
    """Taps whose pairs span a map of their own from 0 to 1. The maps are one after another."""

    table: Tensor | None = None  # It is (3, P): the height, width and first pixel of each tap's map.
    blank: Tensor | None = None  # If there is this one number, every result starts from it and not from zero.


class Sampling(NamedTuple):
    """A call, whose taps are placed by either its `window` or its `levels`."""

    map: Tensor  # It is (N, H, W, G, D).
    #: Either the (x, y) pairs (N, Ho, Wo, G*P*2) and the weights (N, Ho, Wo, G*P), or one tensor that has each group's
    #: pairs and then its weights, and perhaps padding after them all.
    coordinates: Sequence[Tensor]
    taps: int
    window: Window = Window()
    levels: Levels = Levels()


@triton.jit
def _axis(distance: tl.tensor, anchor: tl.tensor, side: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first of the two pixels beside each tap; whether each of them is inside the map; and their weights.

    Ascend's vector unit orders only floats. Whole numbers within a map are exact in them, larger ones round to others
    outside it, and NaN fails every comparison.
    """
    cell = tl.floor(distance)
    first = cell + anchor
    has_first = (first > -1) & (first < side)
    has_second = (distance > -1 - anchor) & (first < side - 1)
    pixel = tl.where(has_first | has_second, first, 0).to(tl.int32)
    return pixel, has_first, has_second, (cell + 1) - distance, distance - cell


@triton.jit
def _visit_corners(
    map: tl.tensor,
    for_map: tl.tensor,
    held: tl.tensor,
    live: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    at_y: tl.tensor,
    at_x: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    origin: tl.tensor,
    groups: tl.tensor,
    depth: tl.constexpr,
    backward: tl.constexpr,
    ascend: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Forward, add the taps to the sums `held`. Backward, spread the gradient `held` over their corners.

    It gives `held`, whether each tap counts, and the gradients of an unweighted tap by y, by x and by its weight.
    A row is a group's channels at one pixel, and `origin` is the first row of each tap's map.
    """
    pixel_y, has_top, has_bottom, top, bottom = _axis(y, at_y, height.to(y.dtype))
    pixel_x, has_left, has_right, left, right = _axis(x, at_x, width.to(x.dtype))
    top_left = origin + (pixel_y * width + pixel_x) * groups
    channel = tl.arange(0, held.shape[-1])
    by_y = tl.full(y.shape, 0, y.dtype)
    by_x = by_y
    by_weight = by_y
    for j in tl.static_range(2):
        has_row = live & (has_bottom if j else has_top)
        along_y = bottom if j else top
        leftmost = top_left + width * groups if j else top_left
        for i in tl.static_range(2):
            inside = has_row & (has_right if i else has_left)
            along_x = right if i else left
            share = tl.expand_dims(tl.where(inside, along_y * weight * along_x, 0), -1)
            # triton-ascend 3.2.0 drops the mask of a row at a computed address, so every row has to exist.
            row = tl.where(inside, leftmost + groups if i else leftmost, origin)
            elements = tl.expand_dims(row * depth, -1) + channel
            exists = tl.expand_dims(inside, -1)
            if depth < held.shape[-1]:
                exists &= channel < depth
            if for_map is not None:
                if ascend:  # A mask would make an atomic of each element, and not of each row.
                    tl.atomic_add(for_map + elements, tl.where(exists, held * share, 0))
                else:
                    tl.atomic_add(for_map + elements, held * share, mask=exists, sem="relaxed")
            if map is not None:
                values = tl.load(map + elements, mask=exists, other=0).to(held.dtype)
                if backward:
                    dot = tl.where(inside, tl.sum(values * held, -1), 0)
                    by_y += dot * along_x if j else -dot * along_x
                    by_x += dot * along_y if i else -dot * along_y
                    by_weight += dot * along_y * along_x
                else:
                    held = tl.fma(values, share, held)
    return held, (has_top | has_bottom) & (has_left | has_right), by_y, by_x, by_weight


_SIZES = "pixels", "groups", "taps", "map_height", "map_width", "rows", "columns"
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
    if ascend:  # A tile is of one group, and its coordinates are in planes. See `_laid_out`.
        pixel = task // groups * tile_slots + tl.arange(0, tile_slots)
        group = task % groups
        first_pair = pixel + group * pairs_by_group * pixels
        first_weight = pixel + group * weights_by_group * pixels
        step = pixels
        line = pixel.to(tl.int64) // columns  # Its compiler divides a vector of int32 as float32.
    else:  # Neighbouring slots make whole cache lines.
        slot = task * tile_slots + tl.arange(0, tile_slots)
        pixel = slot // groups
        group = slot - pixel * groups
        first_pair = pixel * pairs_by_pixel + group * pairs_by_group
        first_weight = pixel * weights_by_pixel + group * weights_by_group
        step = 1
        line = pixel // columns
    sample = (line // rows).to(tl.int32)
    at_y = ((line.to(tl.int32) - sample * rows) * stride_y + anchor_y).to(real)
    at_x = ((pixel - line.to(tl.int32) * columns) * stride_x + anchor_x).to(real)
    origin = tl.where(pixel < pixels, sample * (map_height * map_width * groups) + group, 0)
    nothing = 0.0 if blank is None else tl.load(blank)

    channel = tl.arange(0, tile_channels)[None, :]
    features += (pixel * groups + group)[:, None] * depth + channel
    has_features = (pixel[:, None] < pixels) & (channel < depth)
    if backward:
        held = tl.load(features, mask=has_features, other=0).to(real)
    elif tile_taps > 1:
        held = tl.full((tile_taps, tile_slots, tile_channels), 0, real)
    else:
        held = tl.full((tile_slots, tile_channels), 0, real)

    for first_tap in range(0, taps, tile_taps):
        tap = tl.cast(first_tap, tl.int32)
        live = pixel < pixels
        if tile_taps > 1:
            tap += tl.arange(0, tile_taps)[:, None]
            live &= tap < taps
        pair = first_pair + tap * (2 * step)
        single = first_weight + tap * step
        x = tl.load(pairs + pair, mask=live, other=0).to(real)
        y = tl.load(pairs + step + pair, mask=live, other=0).to(real)
        weight = tl.load(weights + single, mask=live, other=0).to(real)
        if table is None:
            height, width, level_origin = map_height, map_width, origin
            point = tap if left_out < 0 else tap + (tap >= left_out).to(tl.int32)
            scale_y = tl.full((), scale, real)
            scale_x = scale_y
            y = ((point % kernel_height * dilation_y - centre_y).to(real) + y) * scale_y
            x = ((point // kernel_height * dilation_x - centre_x).to(real) + x) * scale_x
        else:
            level = table + tl.minimum(tap, taps - 1)
            height, width = tl.load(level), tl.load(level + taps)
            level_origin = origin + tl.load(level + 2 * taps) * groups
            scale_y = height.to(real)
            scale_x = width.to(real)
            y = y * scale_y - 0.5
            x = x * scale_x - 0.5
        held, counts, by_y, by_x, by_weight = _visit_corners(
            map,
            for_map,
            held,
            live,
            weight,
            y,
            x,
            at_y,
            at_x,
            height,
            width,
            level_origin,
            groups,
            depth,
            backward,
            ascend,
        )
        if for_pairs is not None:
            _triton.store(for_pairs + pair, tl.where(counts, by_x * weight * scale_x, nothing), live)
            _triton.store(for_pairs + step + pair, tl.where(counts, by_y * weight * scale_y, nothing), live)
        if for_weights is not None:
            _triton.store(for_weights + single, tl.where(counts, by_weight, nothing), live)
    if not backward:
        _triton.store(features, (tl.sum(held, 0) if tile_taps > 1 else held) + nothing, has_features)


class Tile(NamedTuple):
    tile_slots: int
    tile_taps: int
    tile_channels: int
    num_warps: int = _WARPS


def _tile(call: Sampling, slots: int, backward: bool) -> Tile:
    depth = call.map.shape[4]
    channels = triton.next_power_of_2(depth)
    if _triton.on_ascend(call.map):  # Its tiles can have any size, so a row needs no mask. Slots take room too.
        return Tile(_ASCEND_TILE // max(channels, 8), 1, depth)
    if _triton.INTERPRETED:
        tile_slots = min(triton.next_power_of_2(slots), _INTERPRETER_SLOTS, _INTERPRETER_TILE // channels)
        tile_taps = min(triton.next_power_of_2(call.taps), _INTERPRETER_TILE // (tile_slots * channels))
        return Tile(tile_slots, tile_taps, channels)
    # A thread's channels are 16 bytes of a half type, or of the float32 that atomics add. With fewer slots than
    # threads, each thread reads its own coordinates, and does not get them through shared memory.
    per_warp = _WARP * (4 if backward else 8)
    warps = max(_WARPS, channels // per_warp)
    return Tile(min(warps * per_warp // channels, _WARPS * _WARP // 2), 1, channels, warps)


def _laid_out(coordinates: Tensor) -> Tensor:
    """They become (pixels, numbers). For Ascend each number is a plane of all pixels.

    Its compiler gives each element of a strided load 32 bytes, and then works on such elements one at a time.
    """
    flat = coordinates.flatten(0, 2)
    return flat.T.contiguous().T if _triton.on_ascend(flat) else flat.contiguous()


def _pairs_and_weights(coordinates: Tensors, taps: int) -> Tensors:
    """Tensors that start at the first pair and at the first weight."""
    if len(coordinates) == 2:
        return coordinates
    (packed,) = coordinates
    return packed, None if packed is None else packed[:, 2 * taps :]


def _launch(call: Sampling, features: Tensor, for_map: Tensor | None, for_coordinates: Tensors) -> None:
    _, map_height, map_width, groups, depth = call.map.shape
    batch, rows, columns, _ = call.coordinates[0].shape
    pixels = batch * rows * columns
    is_packed = len(call.coordinates) == 1
    pairs, weights = _pairs_and_weights([_laid_out(each) for each in call.coordinates], call.taps)
    for_pairs, for_weights = _pairs_and_weights(for_coordinates, call.taps)
    has_dots = for_pairs is not None or for_weights is not None
    backward = has_dots or for_map is not None
    ascend = _triton.on_ascend(call.map)
    tile = _tile(call, pixels * groups, backward)
    _triton.launch(
        sampler,
        ceil_div(pixels, tile.tile_slots) * groups if ascend else ceil_div(pixels * groups, tile.tile_slots),
        call.map,
        map=call.map.contiguous() if has_dots or not backward else None,
        pairs=pairs,
        weights=weights,
        features=features,
        for_map=for_map,
        for_pairs=for_pairs,
        for_weights=for_weights,
        **call.levels._asdict(),
        pixels=pixels,
        groups=groups,
        taps=call.taps,
        map_height=map_height,
        map_width=map_width,
        rows=rows,
        columns=columns,
        pairs_by_pixel=call.coordinates[0].shape[3],
        pairs_by_group=call.taps * (3 if is_packed else 2),
        weights_by_pixel=call.coordinates[-1].shape[3],
        weights_by_group=call.taps * (3 if is_packed else 1),
        **call.window._asdict(),
        depth=depth,
        real=_triton.sum_type(call.map),
        backward=backward,
        ascend=ascend,
        **tile._asdict(),
        enable_fp_fusion=False,  # A position is rounded after each step, or a tap could fall in another cell.
    )


def serves(plan: Plan, depth: int) -> bool:
    """For `when=`. Atomics add in any order, so deterministic mode leaves the map's gradient to `portable`."""
    unordered = plan.backward and plan.needs[0] and torch.are_deterministic_algorithms_enabled()
    by_element = _triton.on_ascend(plan) and depth * plan.dtype.itemsize % ASCEND_BLOCK != 0
    return _triton.serves(plan) and depth <= MAX_DEPTH and not (unordered or by_element)


def sample(call: Sampling, output: Tensor) -> None:
    _launch(call, output, for_map=None, for_coordinates=(None, None))


def _sums_for(for_map: Tensor, blank: Tensor | None) -> Tensor:
    """What the atomics add to: the gradient itself, unless it is of a half type and must be rounded once."""
    precision = sum_dtype(for_map.dtype)
    sums = for_map if for_map.dtype == precision else torch.empty_like(for_map, dtype=precision)
    return sums.zero_() if blank is None else sums.copy_(blank)


def _written_for(result: Tensor, call: Sampling) -> Tensor:
    """Where the kernel writes a gradient of coordinates. It is laid out as they are, with zeros for any padding."""
    is_padded = result.shape[1] > 3 * call.map.shape[3] * call.taps
    if _triton.on_ascend(result):
        return (result.new_zeros if is_padded else result.new_empty)(result.T.shape).T
    return result.zero_() if is_padded else result


def gradients(call: Sampling, grad: Tensor, results: Tensors) -> None:
    """Of the map, and then of each tensor of coordinates."""
    for_map, *others = results
    pixels = call.coordinates[0].shape[:3].numel()
    for_coordinates = [None if each is None else each.view(pixels, -1) for each in others]
    sums = None if for_map is None else _sums_for(for_map, call.levels.blank)
    written = [None if each is None else _written_for(each, call) for each in for_coordinates]
    _launch(call, grad.contiguous(), sums, written)
    for result, values in zip((for_map, *for_coordinates), (sums, *written), strict=True):
        if result is not None and values is not None and values is not result:
            result.copy_(values)
