"""Dynamic convolution: a convolution over time whose weights differ at every position."""

import math
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from accelops.extend import Operand, Shape, Steps, operator

Input = Annotated[Tensor, Operand("T B C", fold=2, permuted=(1, 2, 0))]
Weight = Annotated[Tensor, Operand("T B H K", precise=True, fold=2, permuted=(1, 2, 3, 0))]


def dynamic_conv1d(input: Tensor, weight: Tensor, padding_l: int) -> Tensor:
    """Convolve each head's channels over time, with that head's weights for each position.

    With zeros outside the sequence:

        out[t, b, c] = sum over k of weight[t, b, c // (C/H), k] * input[t + k - padding_l, b, c]

    Args:
        input: `(T, B, C)`.
        weight: `(T, B, H, K)`, used as it is. It may be float32 beside a half `input`.
        padding_l: from 0 to `K - 1`, which is causal.

    Returns:
        `(T, B, C)`, in `input`'s dtype.

    >>> accelops.dynamic_conv1d(torch.ones(4, 1, 1), torch.ones(4, 1, 1, 3), padding_l=2).flatten()
    tensor([1., 2., 3., 3.])
    """
    return op(input, weight, (padding_l, 0, False))


class Options(NamedTuple):
    padding_l: Steps = 0
    history: Steps = 0  # The input's first steps are a decoder's past: they are read, but get no output.
    shared: bool = False  # The weight is then (1, 1, H, K), and serves all positions.


def output_shape(input: Shape, weight: Shape, options: Options) -> Shape:
    steps, batch, channels = input[0] - options.history, input[1], input[2]
    _, _, heads, taps = weight
    if steps < 0:
        raise ValueError(f"history is {options.history}; pass at most input's {input[0]} steps")
    if tuple(weight[:2]) != (positions := (1, 1) if options.shared else (steps, batch)):
        raise ValueError(f"weight has shape {tuple(weight)}; pass ({positions[0]}, {positions[1]}, H, K)")
    if heads == 0 or channels % heads:
        raise ValueError(f"weight has {heads} heads; pass a divisor of input's {channels} channels, its last axis")
    if options.padding_l >= taps:
        raise ValueError(f"padding_l is {options.padding_l}; pass less than the weight's {taps} taps")
    return steps, batch, channels


def _operations(input: Shape, weight: Shape, options: Options) -> int:
    """Products with padding are not counted, and the steps of the history have none of their own."""
    shifts = range(-options.padding_l, weight[3] - options.padding_l)
    products = sum(max(input[0] - max(shift, 0) - max(-shift, options.history), 0) for shift in shifts)
    return 2 * math.prod(input[1:]) * products


@operator(
    "accelops::dynamic_conv1d",
    gradient="bilinear",
    tolerance="sum_of_products",
    shape=output_shape,
    operations=_operations,
    package=__name__,
)
def op(input: Input, weight: Weight, options: Options) -> Tensor:
    steps, (_, _, heads, taps) = input.shape[0] - options.history, weight.shape
    zeros = input.new_zeros(taps - 1, *input.shape[1:])
    padded = torch.cat([zeros[: options.padding_l], input, zeros[options.padding_l :]])
    padded = padded.reshape(*padded.shape[:2], heads, input.shape[2] // heads)
    terms = (tap[..., None] * padded.narrow(0, options.history + k, steps) for k, tap in enumerate(weight.unbind(3)))
    return sum(terms, next(terms)).flatten(2)
