from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import Peer

from .._peers import compiled
from . import Options, correlation, op
from .cases import ROWS, case


def _shifted_products(input1: Tensor, input2: Tensor, options: Options) -> Tensor:
    _, _, height, width = input1.shape
    ys, xs = options.shifts(0), options.shifts(1)
    padded = F.pad(input2, (-xs[0], xs[-1], -ys[0], ys[-1]))
    corners = [(dy - ys[0], dx - xs[0]) for dy in ys for dx in xs]
    planes = [(input1 * padded[:, :, y : y + height, x : x + width]).sum(1) for y, x in corners]
    return torch.unflatten(torch.stack(planes, 1), 1, options.patch_size)


@compiled
def _row_of_products(input1: Tensor, band: Tensor, lefts: list[int]) -> Tensor:
    return torch.stack([(input1 * band[..., x : x + input1.shape[3]]).sum(1) for x in lefts], 1)


def _compiled_products(input1: Tensor, input2: Tensor, options: Options) -> Tensor:
    """A graph for one row of displacements runs faster than one for all, and compiles in seconds, not minutes."""
    ys, xs = options.shifts(0), options.shifts(1)
    padded, lefts = F.pad(input2, (-xs[0], xs[-1], -ys[0], ys[-1])), [dx - xs[0] for dx in xs]
    return torch.stack([_row_of_products(input1, padded.narrow(2, dy - ys[0], input1.shape[2]), lefts) for dy in ys], 1)


def _sampler(input1: Tensor, input2: Tensor, options: Options) -> Tensor:
    sample = import_module("spatial_correlation_sampler").spatial_correlation_sample
    output: Tensor = sample(input1.contiguous(), input2.contiguous(), **options._asdict())
    return output


PEERS = [
    Peer("shifted products", _shifted_products),
    Peer("compiled shifted products", _compiled_products),
    Peer("spatial-correlation-sampler", _sampler, requires="spatial_correlation_sampler"),
]
op.benchmark(ROWS, PEERS, tiny=(case("tiny", (1, 4, 8, 8)), partial(correlation, max_displacement=1)))
