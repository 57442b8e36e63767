"""Deformable bilinear sampling in plain PyTorch: the definition behind every operator of that kind.

`input` is `(N, H, W, G, D)`; taps are `(N, Ho, Wo, G, P)`. It avoids `grid_sample`, whose rescaling puts some
whole-pixel positions in the wrong cell.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import Terms

MAX_SIDE = 16_000_000  # In a padded height or width of this size, every whole position is exact in float32.
_FAR = 2.0**24  # A tap this far from its anchor is outside any map.


class Neighbour(NamedTuple):
    """One of the two pixels beside each tap along an axis."""

    pixel: Tensor
    inside: Tensor
    weight: Tensor
    slope: Tensor | float  # This is the weight's, by the offset.

    def unsigned(self) -> "Neighbour":
        return self._replace(slope=self.slope.abs() if isinstance(self.slope, Tensor) else abs(self.slope))


class Corner(NamedTuple):
    row: Tensor  # This is an index into `_rows(input)`.
    inside: Tensor
    y: Neighbour
    x: Neighbour


def locate(
    anchors: Tensor | int,
    rounded: Tensor,
    offset: Tensor,
    scale: Tensor | float,
    side: Tensor | int,
    open_border: bool = True,
) -> tuple[Neighbour, Neighbour]:
    """Place taps at `anchors + rounded`, a distance that grows with `offset` at the rate `scale`.

    A tap at exactly -1 reads nothing. Unless the border is open it still counts, and so has a derivative.
    """
    near = rounded.abs() < _FAR
    distance = torch.where(near, rounded, 0).to(offset.dtype)
    cell = distance.floor()
    index = anchors + cell.long()
    first = torch.where(distance == cell, 0, -1) if open_border else -1
    counts = near & (side > 0) & (index < side) & (index >= first)
    slide = torch.where(counts, offset - offset.detach(), 0) * scale  # It is zero, but it carries the derivative.
    return (
        Neighbour(index, counts & (index >= 0), ((cell + 1) - distance) - slide, -scale),
        Neighbour(index + 1, counts & (index + 1 < side), (distance - cell) + slide, scale),
    )


def displaced(
    anchors: Tensor,
    offset: Tensor,
    side: int,
    precision: torch.dtype,
    *,
    open_border: bool,
    unsigned: bool,
    scale: float = 1.0,
) -> tuple[Neighbour, Neighbour]:
    """`locate`, at `offset*scale`. If they are `unsigned`, both weights rise with the offset, for `magnitudes`."""
    before, after = locate(anchors, offset.detach().to(precision) * scale, offset, scale, side, open_border)
    if unsigned:
        before = before._replace(weight=2 * before.weight.detach() - before.weight)
    return before, after


def magnitudes(function: Callable[..., Tensor], grad_output: Tensor, *inputs: Tensor | None) -> list[Tensor]:
    """The output and the gradients of a function in which nothing cancels: the magnitudes of an operator's terms."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [None if tensor is None else tensor.clone().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        given = [leaf for leaf in leaves if leaf is not None]
        return [output.detach(), *torch.autograd.grad(output, given, grad_output.abs())]


def corners(
    ys: Sequence[Neighbour], xs: Sequence[Neighbour], shape: Sequence[int], pitch: Tensor | int, start: Tensor | int = 0
) -> list[Corner]:
    """Each tap's own map begins `start` pixels into the sample, and has rows of `pitch`."""
    batch, height, width, groups, _ = shape
    n = torch.arange(batch, device=ys[0].pixel.device).view(batch, 1, 1, 1, 1)
    g = torch.arange(groups, device=n.device).view(groups, 1)

    def corner(y: Neighbour, x: Neighbour) -> Corner:
        inside = y.inside & x.inside
        row = torch.where(inside, (n * (height * width) + start + y.pixel * pitch + x.pixel) * groups + g + 1, 0)
        return Corner(row, inside, y, x)

    return [corner(y, x) for y in ys for x in xs]


def _rows(input: Tensor) -> Tensor:
    """A row of zeros, which stands for everything outside the map, then one row per pixel and group."""
    return F.pad(input.flatten(0, 3), (0, 0, 1, 0))


def _read(rows: Tensor, corner: Corner) -> Tensor:
    return rows.index_select(0, corner.row.flatten()).reshape(*corner.row.shape, rows.shape[1])


def _weight(mask: Tensor, corner: Corner) -> Tensor:
    return torch.where(corner.inside, corner.y.weight * corner.x.weight * mask, 0)[..., None]


def spread(values: Tensor, mask: Tensor, corners: Sequence[Corner], shape: Sequence[int]) -> Tensor:
    """The transpose of sampling: a map of this shape, to which each tap adds its slot's `values (N, Ho, Wo, G, D)`."""
    rows = values.new_zeros(math.prod(shape[:4]) + 1, shape[4])
    for corner in corners:
        rows = rows.index_add(0, corner.row.flatten(), (values.unsqueeze(4) * _weight(mask, corner)).flatten(0, 4))
    return torch.unflatten(rows[1:], 0, shape[:4])


class Sampling(NamedTuple):
    input: Tensor
    mask: Tensor
    corners: Sequence[Corner]

    def sample(self) -> Tensor:
        rows = _rows(self.input)
        return torch.stack([(_read(rows, each) * _weight(self.mask, each)).sum(4) for each in self.corners]).sum(0)

    def gradients(self, grad_output: Tensor, *like: Tensor) -> list[Tensor]:
        """Of the input, the (x, y) offsets and the mask, in the shapes of `like` if that is given."""
        input, mask, corners = self
        rows, grad_output = _rows(input), grad_output.reshape(*mask.shape[:4], 1, input.shape[4])
        per_tap = []
        for corner in corners:
            y, x = corner.y, corner.x
            factors = torch.stack([mask * y.weight * x.slope, mask * x.weight * y.slope, y.weight * x.weight], -1)
            dot = (grad_output * _read(rows, corner)).sum(5, keepdim=True)
            per_tap.append(torch.where(corner.inside[..., None], dot * factors, 0))
        total = torch.stack(per_tap).sum(0)
        grads = [spread(grad_output.squeeze(4), mask, corners, input.shape), total[..., :2], total[..., 2]]
        return [grad.reshape(each.shape) for grad, each in zip(grads, like or grads, strict=True)]

    def terms(self, grad_output: Tensor, *like: Tensor) -> list[Terms]:
        """Of `sample` and of `gradients`. A corner inside the map is a term, and opposite slopes must not cancel."""
        corners = [each._replace(y=each.y.unsigned(), x=each.x.unsigned()) for each in self.corners]
        unsigned = Sampling(self.input.abs(), self.mask.abs(), corners)
        magnitudes = unsigned.sample(), *unsigned.gradients(grad_output.abs())
        *places, depth = self.input.shape
        reads = torch.stack([corner.inside for corner in corners]).sum(0)
        rows = torch.stack([corner.row for corner in corners]).flatten()
        hits = torch.bincount(rows, minlength=math.prod(places) + 1)[1:].view(*places, 1)
        numbers = reads.sum(4, keepdim=True), hits, reads[..., None] * depth, reads * depth
        return [
            Terms(magnitude.reshape(each.shape), number.expand_as(magnitude).reshape(each.shape))
            for magnitude, number, each in zip(magnitudes, numbers, (grad_output, *like), strict=True)
        ]


def grid_sampled(map: Tensor, y: Tensor, x: Tensor, weights: Tensor) -> Tensor:
    """For ONNX: the sums `(N, Q, G*D)` of a map `(N, H, W, G, D)` at taps `(N, Q, G, P)` that span it from 0 to 1.

    It and its callers have no constant tensor and no `unflatten`, each of which one of the exporters gets wrong.
    """
    _, height, width, groups, depth = map.shape
    _, queries, _, taps = weights.shape
    planes = map.permute(0, 3, 4, 1, 2).reshape(-1, depth, height, width)
    y, x, weights = (each.transpose(1, 2).reshape(-1, queries, taps) for each in (y, x, weights))
    samples = grid_samples(planes, y, x) * weights.unsqueeze(1)
    return samples.sum(3).reshape(-1, groups * depth, queries).transpose(1, 2)


def grid_samples(planes: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """For ONNX: the samples `(N, D, Q, P)` of planes `(N, D, H, W)` at taps `(N, Q, P)` that span them from 0 to 1."""
    grid = torch.stack([x, y], 3)
    grid = torch.where(grid.abs() < 4, 2 * grid - 1, 7)  # GridSample does not say what it reads at a NaN
    return F.grid_sample(planes, grid, align_corners=False)


def check_sides(name: str, shape: Sequence[int], padding: Sequence[int] = (0, 0)) -> None:
    """Of a map `(N, C, H, W)`."""
    for side, margin in zip(shape[2:], padding, strict=True):
        if isinstance(side, int) and side + 2 * margin > MAX_SIDE:
            raise ValueError(f"{name} has shape {tuple(shape)}; split it: a padded side is at most {MAX_SIDE}")


def edges(side: int) -> list[float]:
    """Positions for the cases: on and around the ends of an axis."""
    return [-1.25, -1, -0.75, 0, 0.25, side - 1.25, side - 1, side - 0.25, side]


def wild(side: int) -> list[float]:
    return [math.nan, math.inf, -math.inf, 3e38, -(2.0**31), 2.0**32, 0.5, 1, 1.25, 2, side - 1]
