"""Splatting is the transpose of sampling, so the portable sampler's gradient is the forward pass here.

The slots are the input's pixels, and the table's rows are the output's. A chunk has whole samples.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from accelops.extend import chunks

from .. import _sampler, _taps
from .._boxes import precision
from .._displaced import Displaced
from . import Options, op

_LAYOUT = Displaced()
_PIECES = 4  # An accelerator's weighted copies of the values then take as much memory as the values do.
_TAP_COST = 44  # The CPU sorts all four of a tap's rows.


def _samples(input: Tensor) -> Iterator[slice]:
    batch, channels, height, width = input.shape
    for (span,) in chunks(input, [batch], [1], cost=(height + 4) * (width + 4) * (3 * channels + _TAP_COST), pieces=1):
        yield slice(span.start, span.stop)


def _maps(tensor: Tensor) -> Tensor:
    """The sampler's `(N, H, W, 1, C)`."""
    return tensor.permute(0, 2, 3, 1).unsqueeze(3)


def _slots(tensor: Tensor) -> Tensor:
    """The sampler's `(N, H, W, 1, 1, C)`."""
    return tensor.permute(0, 2, 3, 1)[:, :, :, None, None]


def _placed(input: Tensor, flow: Tensor, metric: Tensor | None, options: Options) -> tuple[_taps.Taps, Tensor]:
    """The pixels' taps, and their importance as the taps' mask."""
    batch, _, height, width = input.shape
    box = slice(0, batch), slice(0, height), slice(0, width), slice(0, 1)
    importance = options.importance(None if metric is None else metric.to(precision(input)), like=flow)
    return _LAYOUT.taps(_maps(input), _slots(flow), box), _slots(importance)[..., 0]


def _values(input: Tensor, ones: int) -> Tensor:
    """A row for each pixel, which ends with that many ones."""
    batch, channels, height, width = input.shape
    values = input.new_empty(batch, height, width, channels + ones, dtype=precision(input))
    values[..., :channels].copy_(input.permute(0, 2, 3, 1))
    if ones:
        values[..., channels:].fill_(1)
    return values.flatten(0, 2)


def _planes(pixels: Tensor, options: Options) -> Tensor:
    """`(N, H, W, C)` as `(N, C, H, W)`. A CPU turns that twice as fast if it first turns each row, within its cache."""
    rows = pixels.mT.contiguous() if pixels.is_cpu and not options.channels_last else pixels.mT
    return rows.transpose(1, 2)


def _splatted(input: Tensor, flow: Tensor, metric: Tensor | None, options: Options) -> Tensor:
    """`P(m*input)`, and then `P(m)` as one more channel if the mode divides by it."""
    taps, importance = _placed(input, flow, metric, options)
    length = torch.Size(_LAYOUT.shape(_maps(input))).numel()
    rows, weights = taps.rows, _taps.by_slot(taps.weighted(importance))
    del taps
    table = _taps.spread(rows, weights, _values(input, ones=options.mode != "sum"), length, _PIECES)
    return _planes(_LAYOUT.without_border(table, _maps(input)).squeeze(3), options)


@op.kernel("portable")
def forward(input: Tensor, flow: Tensor, metric: Tensor | None, options: Options) -> Tensor:
    out = None  # It is allocated late, when the values are gone.
    for samples in _samples(input):
        sums = _splatted(input[samples], flow[samples], None if metric is None else metric[samples], options)
        if out is None:
            shape = input.permute(0, 2, 3, 1).shape
            out = input.new_empty(shape).permute(0, 3, 1, 2) if options.channels_last else input.new_empty(input.shape)
        if options.mode == "sum":
            out[samples].copy_(sums)
        else:
            torch.div(sums[:, :-1], options.divisor(sums[:, -1:]), out=out[samples])
    assert out is not None
    return out


@op.kernel("portable", backward=True)
def backward(
    grad: Tensor, input: Tensor, flow: Tensor, metric: Tensor | None, options: Options, out: Sequence[Tensor | None]
) -> None:
    for samples in _samples(input):
        some_metric, *grads = (None if each is None else each[samples] for each in (metric, *out))
        _fill_gradients(grad[samples], input[samples], flow[samples], some_metric, options, grads)


def _fill_gradients(
    grad: Tensor, input: Tensor, flow: Tensor, metric: Tensor | None, options: Options, out: Sequence[Tensor | None]
) -> None:
    """The gradient of the divisor is a sum of the corners' dot products, so the output is not computed again."""
    for_input, for_flow, for_metric = out
    taps, importance = _placed(input, flow, metric, options)
    table, weights = _LAYOUT.table(_maps(grad)), _taps.by_slot(taps.weighted(importance))

    def summed(terms: Tensor) -> Tensor:
        """Each corner gets the sum of the terms in its row."""
        rows = taps.rows.flatten()
        return table.new_zeros(len(table)).index_add_(0, rows, terms.flatten()).index_select(0, rows).view_as(terms)

    if options.mode != "sum":
        totals = summed(weights)
        divisors = options.divisor(totals)
        weights /= divisors
    if for_flow is not None or for_metric is not None:
        dots = _taps.dots(taps.rows, table, _values(input, ones=0))
        if options.mode != "sum":
            means = summed(weights * dots)
            if options.eps != "addeps":  # Where the divisor is a constant, it has no gradient.
                means.masked_fill_(divisors != totals, 0)
            dots.sub_(means).div_(divisors)
        for_importance = None if for_metric is None else table.new_empty(importance.shape)
        _sampler.from_dots(dots, taps, importance, None if for_flow is None else _slots(for_flow), for_importance)
        if for_metric is not None and for_importance is not None:
            slope = importance if options.mode == "soft" else 1
            torch.mul(for_importance, slope, out=for_metric.view_as(for_importance))
    if for_input is not None:
        sums = _taps.sums(taps.rows, weights, table)
        for_input.copy_(_planes(sums.view(*_maps(input).shape[:3], -1), options))
