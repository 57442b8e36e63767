"""Each side prepares a pair of maps once and then looks them up 12 times, as RAFT does. RAFT detaches `coords`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import Peer
from accelops.nn import CorrBlock

from .._counted import a_corner
from .._peers import compiled, extension, for_grid_sample
from . import Options, flow_lookup, op
from .cases import ROWS, case

LOOKUPS = 12
Block = Callable[[Tensor, Tensor, int, int], Callable[[Tensor], Tensor]]


def _iterated(block: Block, fmap1: Tensor, fmap2: Tensor, coords: Tensor, options: Options) -> Tensor:
    """The sum gives each lookup a gradient."""
    look_up = block(fmap1, fmap2, options.num_levels, options.radius)
    total = look_up(coords.detach())
    for step in range(1, LOOKUPS):
        total += look_up(coords.detach() + step / 16)
    return total


def _volumes(fmap1: Tensor, fmap2: Tensor, num_levels: int) -> list[Tensor]:
    _, channels, height, width = fmap2.shape
    volume = (fmap1.flatten(2).mT / math.sqrt(channels)) @ fmap2.flatten(2)
    volumes = [for_grid_sample(volume.view(-1, 1, height, width))]
    for _ in range(1, num_levels):
        volumes.append(F.avg_pool2d(volumes[-1], 2))
    return volumes


def _sampled(volumes: Sequence[Tensor], radius: int, dtype: torch.dtype, coords: Tensor) -> Tensor:
    batch, _, height, width = coords.shape
    shifts = torch.arange(-radius, radius + 1, device=coords.device)
    window = torch.stack(torch.meshgrid(shifts, shifts, indexing="ij"), 2)
    centres = coords.permute(0, 2, 3, 1).reshape(-1, 1, 1, 2)
    levels = []
    for level, volume in enumerate(volumes):
        sides = coords.new_tensor([volume.shape[3], volume.shape[2]])
        grid = centres * (2 / 2**level / sides) + ((2 * window + 1) / sides - 1)
        levels.append(F.grid_sample(volume, grid.to(volume.dtype), align_corners=False).view(batch, height, width, -1))
    return torch.cat(levels, 3).permute(0, 3, 1, 2).contiguous().to(dtype)


def _by_volume(volumes: Callable[..., list[Tensor]], sampled: Callable[..., Tensor]) -> Block:
    def block(fmap1: Tensor, fmap2: Tensor, num_levels: int, radius: int) -> Callable[[Tensor], Tensor]:
        return partial(sampled, volumes(fmap1, fmap2, num_levels), radius, fmap1.dtype)

    return block


def _original(fmap1: Tensor, fmap2: Tensor, num_levels: int, radius: int) -> Callable[[Tensor], Tensor]:
    module = import_module("alt_cuda_corr")
    levels = [fmap2]
    for _ in range(1, num_levels):
        levels.append(F.avg_pool2d(levels[-1], 2))
    queries, *levels = (each.permute(0, 2, 3, 1).contiguous() for each in (fmap1, *levels))

    def in_level(level: Tensor, coords: Tensor) -> Tensor:
        return extension(
            lambda *inputs: module.forward(*inputs, radius)[0],
            lambda grad, *inputs: module.backward(*inputs, grad, radius),
            queries,
            level,
            coords.permute(0, 2, 3, 1)[:, None],
        )

    def look_up(coords: Tensor) -> Tensor:
        windows = [in_level(level, coords / 2**number)[:, 0] for number, level in enumerate(levels)]
        return torch.cat(windows, 1) / math.sqrt(fmap1.shape[1])

    return look_up


PEERS = [
    Peer("volume", partial(_iterated, _by_volume(_volumes, _sampled))),
    Peer("compiled volume", partial(_iterated, _by_volume(compiled(_volumes), compiled(_sampled)))),
    Peer("alt_cuda_corr", partial(_iterated, _original), requires="alt_cuda_corr"),
]
TINY = case("tiny", (1, 4, 8, 8), num_levels=2, radius=1)
op.benchmark(
    ROWS,
    PEERS,
    tiny=(TINY, partial(flow_lookup, num_levels=2, radius=1)),
    through=partial(_iterated, CorrBlock),
    calls=LOOKUPS,
)
op.suite.count_only(a_corner)
