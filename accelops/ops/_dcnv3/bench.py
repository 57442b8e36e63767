from functools import cache
from importlib import import_module, metadata

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import Peer, sum_dtype

from .._peers import compiled, extension, for_grid_sample
from . import Options, dcnv3, op
from .cases import ACCELERATOR_ROWS, ROWS, case


def _positions(offset: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """The peers' (y, x), each `(N, Ho, Wo, G, P)`, in at least float32."""
    offset = offset.unflatten(3, (options.groups, -1, 2))
    steps = torch.tensor(options.steps(), dtype=torch.float32, device=offset.device)
    y, x = (
        options.anchors(axis, offset.shape[1 + axis], offset.device)
        + (steps[:, axis] + offset[..., 1 - axis]) * options.offset_scale
        for axis in (0, 1)
    )
    return y, x


def _grid_sample(input: Tensor, offset: Tensor, mask: Tensor, options: Options) -> Tensor:
    batch, height, width, channels = input.shape
    _, rows, columns, _ = offset.shape
    groups, taps, device = options.groups, options.tap_count(), input.device
    to_grid = torch.tensor([2 / width, 2 / height], device=device, dtype=sum_dtype(input.dtype))
    y, x = torch.broadcast_tensors(options.anchors(0, rows, device), options.anchors(1, columns, device))
    steps = torch.tensor(options.steps(), device=device).flip(1) * options.offset_scale
    rest = ((torch.stack((x, y), -1) + steps + 0.5) * to_grid - 1).flatten(3)
    stretch = (to_grid * options.offset_scale).repeat(taps)
    planes = input.permute(0, 3, 1, 2).reshape(batch * groups, channels // groups, height, width)
    planes = for_grid_sample(planes)
    grid = torch.addcmul(rest.to(planes.dtype), options.by_group(offset), stretch.to(planes.dtype))
    grid = grid.permute(0, 3, 1, 2, 4).reshape(batch * groups, rows * columns, taps, 2)
    weights = options.by_group(mask).permute(0, 3, 1, 2, 4).reshape(batch * groups, 1, rows * columns, taps)
    output = (F.grid_sample(planes, grid, align_corners=False) * weights).sum(3).to(input.dtype)
    return output.view(batch, channels, rows, columns).permute(0, 2, 3, 1).contiguous()


def _gather(input: Tensor, offset: Tensor, mask: Tensor, options: Options) -> Tensor:
    batch, height, width, _ = input.shape
    y, x = _positions(offset, options)
    n = torch.arange(batch, device=input.device).view(-1, 1, 1, 1, 1)
    g = torch.arange(options.groups, device=input.device).view(-1, 1)
    samples = []
    for row, column in ((y.floor() + j, x.floor() + i) for j in (0, 1) for i in (0, 1)):
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        weight = (1 - (y - row.detach()).abs()) * (1 - (x - column.detach()).abs()) * inside * options.by_group(mask)
        pixels = options.by_group(input).to(y.dtype)[
            n, row.long().clamp(0, height - 1), column.long().clamp(0, width - 1), g
        ]
        samples.append(pixels * weight[..., None])
    return sum(samples[1:], samples[0]).sum(4).flatten(3).to(input.dtype)


@cache
def _trailing_arguments() -> tuple[int, ...]:
    """The original's `im2col_step`, and from version 1.1 its `remove_center`."""
    return (256,) if metadata.version("DCNv3") == "1.0" else (256, 0)


def _original(input: Tensor, offset: Tensor, mask: Tensor, options: Options) -> Tensor:
    module, last = import_module("DCNv3"), _trailing_arguments()
    sizes = [*options.kernel_size, *options.stride, *options.padding, *options.dilation]
    rest = [*sizes, options.groups, input.shape[3] // options.groups, options.offset_scale]
    return extension(
        lambda *inputs: module.dcnv3_forward(*inputs, *rest, *last),
        lambda grad, *inputs: module.dcnv3_backward(*inputs, *rest, grad, *last),
        input,
        offset,
        mask,
    )


PEERS = [
    Peer("grid_sample", _grid_sample),
    Peer("compiled grid_sample", compiled(_grid_sample)),
    Peer("compiled gather", compiled(_gather)),
]
TINY = case("tiny", (1, 4, 8, 8))
op.benchmark(
    rows=[*ROWS, *ACCELERATOR_ROWS],
    peers=[*PEERS, Peer("DCNv3", _original, requires="DCNv3")],
    tiny=(TINY, dcnv3),
    gathers=True,
)
