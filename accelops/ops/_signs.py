"""A leaky ReLU with a gain and a clamp, and the two bits for each element that are all that its derivatives need.

The bits of a row of elements are a uint8 tensor `(groups, 2)`, with a group for every 8 elements. Bit `k` of a group
belongs to its element `k`. In the first byte it says that the element was at most 0, and in the second that the result
reached the clamp. The bits past the end of a row are 0, and no reader relies on that.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from accelops.extend import Kind, Random, Shape, ceil_div, real

GROUP = 8


def _at_least_zero(name: str, value: object) -> float:
    number = real(name, value)
    if number < 0:
        raise ValueError(f"{name} is {value}; pass a number from 0 up")
    return number


def _clamp(name: str, value: object) -> float | None:
    return None if value is None or value == math.inf else _at_least_zero(name, value)


Slope = Annotated[float, Kind("float", _at_least_zero)]
Clamp = Annotated[float | None, Kind("float", _clamp)]


def shape_for(rows: Shape, length: int) -> tuple[int, ...]:
    return *rows, ceil_div(length, GROUP), 2


def check_fixed(fixed_signs: Shape | None, due: Shape | None) -> None:
    if fixed_signs is not None and (due is None or tuple(fixed_signs) != tuple(due)):
        raise ValueError(f"fixed_signs has shape {tuple(fixed_signs)}; pass {due}, as the call without them gives")


class Signs(NamedTuple):
    """Two masks of the elements' shape."""

    negative: Tensor
    clamped: Tensor

    def packed(self) -> Tensor:
        """Along the last axis."""
        length = self.negative.shape[-1]
        bits = F.pad(torch.stack(self, -1).to(torch.uint8), (0, 0, 0, -length % GROUP))
        groups = bits.reshape(*bits.shape[:-2], ceil_div(length, GROUP), GROUP, 2)
        return (groups * _place_values(bits.device)).sum(-2).to(torch.uint8)

    @staticmethod
    def unpacked(signs: Tensor, length: int) -> "Signs":
        bits = (signs.unsqueeze(-2) & _place_values(signs.device)) != 0
        rows = bits.reshape(*signs.shape[:-2], signs.shape[-2] * GROUP, 2)[..., :length, :]
        return Signs(rows[..., 0], rows[..., 1])


def _place_values(device: torch.device) -> Tensor:
    return torch.tensor([[2**k] for k in range(GROUP)], dtype=torch.uint8, device=device)


class Leaky(NamedTuple):
    slope: float
    gain: float
    clamp: float | None

    def of(self, t: Tensor) -> tuple[Tensor, Signs]:
        """It has the left slope at 0, and no gradient at the clamp or beyond. A NaN stays, and sets neither bit."""
        negative = t <= 0
        y, clamped = clipped(self._scaled(t, negative), self.clamp)
        return y, Signs(negative, clamped)

    def times_derivative(self, change: Tensor, signs: Signs) -> Tensor:
        return self._scaled(change, signs.negative).masked_fill(signs.clamped, 0)

    def _scaled(self, t: Tensor, negative: Tensor) -> Tensor:
        return torch.where(negative, t * self.slope if self.slope else 0, t) * self.gain


def clipped(y: Tensor, clamp: float | None) -> tuple[Tensor, Tensor]:
    """The result, and where it has reached the clamp. What `torch.clamp` gives as the gradient there varies."""
    if clamp is None:
        return y, torch.zeros_like(y, dtype=torch.bool)
    clamped = y.abs() >= clamp
    return torch.where(clamped, y.detach().clamp(-clamp, clamp), y), clamped


def drawn(shape: Shape, random: Random) -> NDArray[np.uint8]:
    """Signs for a case. Every pair of bits occurs, also past the end of a row."""
    return np.asarray(random.integers(shape, 0, 255), np.uint8)
