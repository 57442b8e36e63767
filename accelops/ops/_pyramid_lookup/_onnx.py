"""The lookup in ONNX, which has no sampled product: a MatMul gives each level's volume, and a GridSample reads it.

Every lookup in the same maps has the same MatMuls, which a runtime can merge.
"""

import torch
from torch import Tensor

from accelops.extend import Precision

from .. import _sampling


def by_volumes(
    queries: Tensor,
    fine: Tensor,
    coarse: Tensor | None,
    coords: Tensor,
    options: tuple[int, int, float],
    precision: Precision,
) -> Tensor:
    num_levels, radius, scale = options
    _, rows, columns, _ = queries.shape
    _, height, width, _ = fine.shape
    side = 2 * radius + 1
    queries = queries.flatten(1, 2).to(precision) * scale
    xs, ys = (coords[:, axis].to(precision).reshape(-1, 1, 1) for axis in (0, 1))
    shifts = torch.arange(side, device=coords.device).to(precision) - radius + 0.5
    pixels, start = fine.flatten(1, 2), 0
    windows = []
    for level in range(num_levels):
        if coarse is not None and level:
            height, width = height // 2, width // 2
            pixels = coarse[:, start : start + height * width]
            start = start + height * width
        volume = (queries @ pixels.to(precision).transpose(1, 2)).reshape(-1, 1, height, width)
        y = ((ys / 2**level + shifts) / height).expand(-1, side, -1)
        x = ((xs / 2**level + shifts[:, None]) / width).expand(-1, -1, side)
        windows.append(_sampling.grid_samples(volume, y, x).reshape(-1, rows, columns, side * side))
    return torch.cat(windows, 3).permute(0, 3, 1, 2)
