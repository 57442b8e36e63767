"""The vendor's fused attention, with its signatures and limits, and with all that it leaves to its caller.

The real kernels take every tensor as dense, and check no level against the value. They add 1 to a position before they
round it down, and promise nothing for a location that is not finite.
"""

import os
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from accelops._core.definition import autograd_on

calls: list[str] = []
_op_api: list[Path] = []


def _init_op_api_so_path(path: str, /) -> None:
    _op_api[:] = [Path(path)]


def multi_scale_deformable_attn(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, /
) -> Tensor:
    calls.append("forward")
    return type(value)(_attend(*_on_the_cpu(value, shapes, starts, locations, weights)))


def multi_scale_deformable_attn_backward(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, grad_output: Tensor, /
) -> tuple[Tensor, ...]:
    calls.append("backward")
    *operands, grad = _on_the_cpu(value, shapes, starts, locations, weights, grad_output)
    _require(grad.dtype == torch.float32, "grad_output in float32, since the half types' backward ignores it")
    with autograd_on():
        operands = [each.clone().requires_grad_(each.is_floating_point()) for each in operands]
        grads = torch.autograd.grad(_attend(*operands), [each for each in operands if each.requires_grad], grad)
    return tuple(map(type(value), grads))


def _require(holds: object, what: str) -> None:
    if not holds:
        raise RuntimeError(f"mx_driving needs {what}")


def _on_the_cpu(*tensors: Tensor) -> list[Tensor]:
    folder = Path(__file__).parent / "packages/vendors/customize"
    _require(_op_api == [folder / "op_api/lib/libcust_opapi.so"], "the path of its library")
    _require(str(folder) in os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(":"), "CANN to know of its kernels")
    _require(all(each.device.type == "npu" for each in tensors), "tensors on an NPU")
    _require(all(each.is_contiguous() and each.numel() for each in tensors), "dense tensors with elements")
    return [each.inner for each in tensors]


def _check(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> None:
    _require(value.dtype in (torch.float16, torch.float32), "a value in float16 or float32")
    _require(value.dtype == locations.dtype == weights.dtype, "locations and weights in the value's dtype")
    _require(shapes.dtype == starts.dtype == torch.int32, "shapes and starts in int32")
    _require(value.dim() == 4 and weights.dim() == 5, "a value (N, S, M, D) and weights (N, Q, M, L, P)")
    batch, pixels, heads, depth = value.shape
    _, queries, _, levels, points = weights.shape
    _require(weights.shape == (batch, queries, heads, levels, points), "the value's N and M in the weights")
    _require(locations.shape == (*weights.shape, 2), "locations (N, Q, M, L, P, 2)")
    _require(shapes.shape == (levels, 2) and starts.shape == (levels,), "shapes (L, 2) and starts (L,)")
    _require(depth % 8 == 0 and depth <= 256, "a D that is a multiple of 8, up to 256")
    _require(heads <= 8, "at most 8 heads")
    _require(levels * points <= 64, "at most 64 points in all levels")
    _require(((shapes > 0).all(1) & (starts >= 0) & (starts + shapes.prod(1) <= pixels)).all(), "levels in the value")
    _require((locations.abs() * shapes.max() < 2**31).all(), "positions that are finite and fit int32")


def _attend(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    _check(value, shapes, starts, locations, weights)
    sides = shapes.flip(1)[:, None]
    shifted = locations * sides + 0.5
    cells = shifted.detach().floor()
    samples = torch.arange(len(value)).view(-1, 1, 1, 1, 1)
    heads = torch.arange(value.shape[2]).view(-1, 1, 1)
    terms = []
    for corner in map(torch.tensor, product([0, 1], repeat=2)):
        pixels = cells.long() - 1 + corner
        inside = ((pixels >= 0) & (pixels < sides)).all(-1)
        shares = torch.where(corner == 1, shifted - cells, 1 - (shifted - cells))
        rows = (starts[:, None] + pixels[..., 1] * sides[..., 0] + pixels[..., 0]) * inside
        factors = shares[..., 0] * shares[..., 1] * weights
        terms.append(value[samples, rows, heads].where(inside[..., None], 0) * factors[..., None])
    return torch.stack(terms).sum((0, 4, 5)).flatten(2)
