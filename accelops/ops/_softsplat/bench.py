from functools import partial

import torch
from torch import Tensor

from accelops.extend import Peer, sum_dtype

from .._counted import a_corner
from .._peers import compiled
from . import Options, op, softsplat
from .cases import ROWS, case


def _index_add(input: Tensor, flow: Tensor, metric: Tensor | None, options: Options) -> Tensor:
    """It splats the importance as one more channel, in float32 as the original does."""
    batch, _, height, width = input.shape
    precision, device = sum_dtype(input.dtype), input.device
    values, flow = input.to(precision), flow.to(precision)
    if options.mode != "sum":
        importance = options.importance(None if metric is None else metric.to(precision), flow)
        values = torch.cat([values * importance, importance], 1)
    planes = values.transpose(0, 1).flatten(1)
    x = flow[:, 0] + torch.arange(width, device=device)
    y = flow[:, 1] + torch.arange(height, device=device)[:, None]
    first = torch.arange(batch, device=device).view(batch, 1, 1) * (height * width)
    left, top = x.detach().floor(), y.detach().floor()
    sums = torch.zeros_like(planes)
    for row, along_y in (top, top + 1 - y), (top + 1, y - top):
        for column, along_x in (left, left + 1 - x), (left + 1, x - left):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            index = first + row.long().clamp(0, height - 1) * width + column.long().clamp(0, width - 1)
            sums.index_add_(1, index.flatten(), planes * (along_y * along_x * inside).flatten())
    sums = sums.view(-1, batch, height, width).transpose(0, 1)
    return (sums if options.mode == "sum" else sums[:, :-1] / options.divisor(sums[:, -1:])).to(input.dtype)


PEERS = [Peer("index_add", _index_add), Peer("compiled index_add", compiled(_index_add))]
TINY = case("tiny", (1, 4, 8, 8), mode="avg")
op.benchmark(ROWS, PEERS, tiny=(TINY, partial(softsplat, mode="avg")), gathers=True)
op.suite.count_only(a_corner)
