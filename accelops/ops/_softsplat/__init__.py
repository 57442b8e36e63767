"""Softmax splatting: forward warping, in which each pixel is spread over the four around its target."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import torch
from torch import Tensor

from accelops.extend import ChannelsLast, Operand, Precision, Shape, Terms, check_tensor, operator

from .. import _sampling
from .._convolution import is_channels_last

EPS = 1e-7
Mode = Literal["sum", "avg", "linear", "soft"]
Eps = Literal["addeps", "zeroeps", "clipeps"]
Input = Annotated[Tensor, Operand("N C H W", fold=0, permuted=(0, 2, 3, 1))]
Flow = Annotated[Tensor, Operand("N 2 H W", precise=True, fold=0, permuted=(0, 2, 3, 1))]
Metric = Annotated[Tensor | None, Operand("N 1 H W", precise=True, fold=0)]


def softsplat(
    input: Tensor, flow: Tensor, metric: Tensor | None = None, mode: Mode = "soft", eps: Eps = "addeps"
) -> Tensor:
    """Move each pixel by its flow, and add it to the four pixels around its target with bilinear weights.

    That sum is `P(input)`. What falls outside the map is dropped, as is a pixel whose flow is not finite.

    Args:
        input: `(N, C, H, W)`.
        flow: `(N, 2, H, W)`, as (dx, dy). It may be float32 beside a half `input`.
        metric: `(N, 1, H, W)` in the modes "linear" and "soft", and otherwise None. It may be float32 too.
        mode: "sum" gives `P(input)`. The others give `P(m*input) / e(P(m))`, where `m` is 1 for "avg", the metric for
            "linear", and `exp(metric)` for "soft". That overflows float32 for a metric above 88.
        eps: `e(z)` is `z + 1e-7` for "addeps" and `max(z, 1e-7)` for "clipeps". For "zeroeps" it is `z`, but 1 for 0.

    Returns:
        `(N, C, H, W)`, in `input`'s dtype and memory format.

    >>> half_a_pixel_right = torch.tensor([0.5, 0.0]).view(1, 2, 1, 1).expand(1, 2, 1, 3)
    >>> accelops.softsplat(torch.tensor([[[[2.0, 4.0, 8.0]]]]), half_a_pixel_right, mode="sum")
    tensor([[[[1., 3., 6.]]]])
    """
    check_tensor("input", input)
    return op(input, flow, metric, (mode, eps, is_channels_last(input)))


class Options(NamedTuple):
    mode: Mode = "soft"
    eps: Eps = "addeps"
    channels_last: ChannelsLast = False

    @property
    def has_metric(self) -> bool:
        return self.mode in ("linear", "soft")

    def importance(self, metric: Tensor | None, like: Tensor) -> Tensor:
        """Each pixel's `m`, as `(N, 1, H, W)`."""
        if metric is None:
            return torch.ones_like(like[:, :1])
        return metric.exp() if self.mode == "soft" else metric

    def divisor(self, total: Tensor) -> Tensor:
        """`e(P(m))`."""
        if self.eps == "addeps":
            return total + EPS
        return total.clamp(min=EPS) if self.eps == "clipeps" else torch.where(total == 0, 1, total)


def output_shape(input: Shape, flow: Shape, metric: Shape | None, options: Options) -> Shape:
    batch, _, height, width = input
    _sampling.check_sides("input", input)
    if tuple(flow) != (batch, 2, height, width):
        raise ValueError(f"flow has shape {tuple(flow)}; pass {(batch, 2, height, width)}, a (dx, dy) for each pixel")
    if metric is None and options.has_metric:
        raise ValueError(f"metric is None, but mode is {options.mode!r}; pass a metric, or the mode 'avg' or 'sum'")
    if metric is not None and not options.has_metric:
        raise ValueError(f"metric is given, but mode is {options.mode!r}; pass None, or the mode 'linear' or 'soft'")
    if metric is not None and tuple(metric) != (batch, 1, height, width):
        raise ValueError(f"metric has shape {tuple(metric)}; pass {(batch, 1, height, width)}, one for each pixel")
    return input


def _targets(flow: Tensor, precision: torch.dtype, unsigned: bool = False) -> list[_sampling.Corner]:
    batch, _, height, width = flow.shape
    axes = []
    for axis, side in enumerate((height, width)):
        anchors = torch.arange(side, device=flow.device).view(side, *[1] * (3 - axis))
        along = flow[:, 1 - axis, :, :, None, None]
        axes.append(_sampling.displaced(anchors, along, side, precision, open_border=False, unsigned=unsigned))
    return _sampling.corners(axes[0], axes[1], (batch, height, width, 1, 1), width)


def _splatted(values: Tensor, importance: Tensor, targets: Sequence[_sampling.Corner]) -> Tensor:
    """`P(importance*values)`."""
    values, importance = (each.permute(0, 2, 3, 1).unsqueeze(3) for each in (values, importance))
    return _sampling.spread(values, importance, targets, values.shape).squeeze(3).permute(0, 3, 1, 2)


def _terms(
    grad: Tensor, input: Tensor, flow: Tensor, metric: Tensor | None, options: Options, precision: Precision
) -> list[Terms]:
    """A quotient also has the relative error of its divisor, which is a sum of its own."""
    ones, targets = torch.ones_like(flow[:, :1]), _targets(flow, precision)
    rows = torch.stack([corner.row for corner in targets]).flatten()
    hits = torch.bincount(rows, minlength=ones.numel() + 1)[1:].view_as(ones)
    divisor = options.divisor(_splatted(ones, options.importance(metric, flow), targets)).abs()

    def unsigned(input: Tensor, flow: Tensor, metric: Tensor | None) -> Tensor:
        importance, targets = options.importance(metric, flow), _targets(flow, precision, unsigned=True)
        sums = _splatted(input, importance, targets)
        if options.mode == "sum":
            return sums
        share = _splatted(ones, importance, targets) / divisor
        return sums / divisor * (1 + share - share.detach()) * (1 + share.detach() + hits.sqrt() / 4)

    positive = metric.abs() if metric is not None and options.mode == "linear" else metric
    magnitudes = _sampling.magnitudes(unsigned, grad, input.abs(), flow, positive)
    numbers: list[Tensor | int] = [hits, 4, 4 * input.shape[1], 4 * input.shape[1]]
    return [Terms(magnitude, number) for magnitude, number in zip(magnitudes, numbers, strict=False)]


def _onnx(input: Tensor, flow: Tensor, metric: Tensor | None, options: Options, precision: Precision) -> Tensor:
    """A ScatterElements adds each corner to the planes of all samples. Their first element takes what falls outside."""
    _, _, height, width = input.shape
    values, flow = input.to(precision), flow.to(precision)
    if options.mode != "sum":
        importance = options.importance(None if metric is None else metric.to(precision), flow)
        values = torch.cat([values * importance, importance], 1)
    planes = values.transpose(0, 1).flatten(1)
    sums = torch.zeros_like(torch.cat([planes[:, :1], planes], 1))
    for corner in _targets(flow, precision):
        terms = planes * (corner.y.weight * corner.x.weight).reshape(1, -1)
        sums = sums.scatter_add(1, corner.row.reshape(1, -1).expand_as(terms), terms)
    sums = sums[:, 1:].reshape(values.shape[1], -1, height, width).transpose(0, 1)
    return sums if options.mode == "sum" else sums[:, :-1] / options.divisor(sums[:, -1:])


@operator(
    "accelops::softsplat",
    tolerance=_terms,
    shape=output_shape,
    onnx=_onnx,
    operations=lambda input, flow, metric, options: 8 * math.prod(input),
    package=__name__,
)
def op(input: Input, flow: Flow, metric: Metric, options: Options, precision: Precision) -> Tensor:
    targets = _targets(flow, precision)
    if metric is not None:  # A pixel that lands nowhere has zero gradients, even if its importance is not finite.
        lands = targets[0].inside | targets[1].inside | targets[2].inside | targets[3].inside
        metric = torch.where(lands.reshape(metric.shape), metric, 0)
    importance = options.importance(metric, flow)
    sums = _splatted(input, importance, targets)
    if options.mode == "sum":
        return sums
    return sums / options.divisor(_splatted(torch.ones_like(importance), importance, targets))
