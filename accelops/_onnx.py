"""While a model is exported to ONNX, each operator is the ordinary PyTorch calls that it declares for that."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._operator import Operator, converted, sum_dtype


def exporting() -> bool:
    onnx: Any = sys.modules.get("torch.onnx")  # slow to import
    return onnx is not None and onnx.is_in_onnx_export()


def lowered(operator: Operator, tensors: Sequence[Any], options: Sequence[Any]) -> Tensor:
    """Half types sum in float32, but for the convolutions, which are one operator there too."""
    dtype, parsed = tensors[0].dtype, operator.options(*operator.parse(options))
    if not (operator.vendor or operator.composite):
        tensors = converted(tensors, sum_dtype(dtype))
    return operator.onnx(*tensors, parsed).to(dtype)


def grid_sampled(map: Tensor, y: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """The weighted sums `(N, Q, G*D)` of a map `(N, H, W, G, D)` at taps `(N, Q, G, P)` that span it from 0 to 1.

    It and its callers have no constant tensor and no `unflatten`, each of which one of the exporters gets wrong.
    """
    _, height, width, groups, depth = map.shape
    _, queries, _, taps = weights.shape
    planes = map.permute(0, 3, 4, 1, 2).reshape(-1, depth, height, width)
    grid = torch.stack([x, y], 4).transpose(1, 2).reshape(-1, queries, taps, 2)
    grid = torch.where(grid.abs() < 4, 2 * grid - 1, 7)  # GridSample does not say what it reads at a NaN
    samples = F.grid_sample(planes, grid, align_corners=False) * weights.transpose(1, 2).reshape(-1, 1, queries, taps)
    return samples.sum(3).reshape(-1, groups * depth, queries).transpose(1, 2)
