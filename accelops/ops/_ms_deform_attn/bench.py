from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import Peer

from .._peers import compiled, extension, for_grid_sample
from . import Options, ms_deform_attn, op
from .cases import ROWS, case


def _grid_sample(value: Tensor, locations: Tensor, weights: Tensor, shapes: None, options: Options) -> Tensor:
    (batch, _, heads, depth), (_, queries, _, taps) = value.shape, weights.shape
    wide = for_grid_sample(value)
    maps = wide.permute(0, 2, 3, 1).split([height * width for height, width in options.levels()], 3)
    grids = (2 * locations.to(wide.dtype) - 1).transpose(1, 2).flatten(0, 1).split(list(options.points_per_level), 2)
    samples = [
        F.grid_sample(map.reshape(batch * heads, depth, *size), grid, align_corners=False)
        for map, size, grid in zip(maps, options.levels(), grids, strict=True)
    ]
    sums = (torch.cat(samples, 3) * weights.transpose(1, 2).reshape(batch * heads, 1, queries, taps)).sum(3)
    return sums.to(value.dtype).view(batch, heads * depth, queries).transpose(1, 2).contiguous()


def _original(value: Tensor, locations: Tensor, weights: Tensor, shapes: None, options: Options) -> Tensor:
    module, sizes = import_module("MultiScaleDeformableAttention"), torch.tensor(options.levels(), device=value.device)
    table = sizes, sizes.prod(1).cumsum(0) - sizes.prod(1)
    return extension(
        lambda value, *taps: module.ms_deform_attn_forward(value, *table, *taps, 64),
        lambda grad, value, *taps: module.ms_deform_attn_backward(value, *table, *taps, grad, 64),
        value,
        *(tensor.unflatten(3, (len(sizes), -1)) for tensor in (locations, weights)),
    )


PEERS = [
    Peer("grid_sample", _grid_sample),
    Peer("compiled grid_sample", compiled(_grid_sample)),
    Peer("Deformable DETR", _original, requires="MultiScaleDeformableAttention"),
]
_LEVELS = [(3, 3), (2, 2)]
_TINY = case("tiny", (1, 8, 2, 4), _LEVELS, 2)
op.benchmark(
    ROWS,
    PEERS,
    tiny=(_TINY, lambda value, locations, weights: ms_deform_attn(value, _LEVELS, locations, weights, (2, 2))),
    gathers=True,
    through=lambda value, at, weights, _, options: ms_deform_attn(value, options.levels(), at, weights, options[0]),
)
