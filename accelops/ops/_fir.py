"""Resampling by a FIR filter, which is all of `upfirdn2d` and both ends of `filtered_lrelu`.

Pairs are (x, y) here, as in StyleGAN. A filter is `(fh, fw)`, or `(taps,)` for its outer product, or None for `[[1]]`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import Array, Case, Kind, Operand, Pair, Random, Shape, ceil_div, count

MAX_FACTOR = 1024
MAX_TAPS = 1024  # along each side of a filter
_MAX_PADDING = 2**24

Sides = tuple[int, int, int, int]


def _factors(name: str, value: object) -> Pair:
    both = value if isinstance(value, (tuple, list)) else (value, value)
    if len(both) != 2:
        raise ValueError(f"{name} is {value!r}; pass an int or an (x, y) pair")
    return count(name, both[0], most=MAX_FACTOR), count(name, both[1], most=MAX_FACTOR)


def _sides(name: str, value: object) -> tuple[int, ...]:
    sides = value if isinstance(value, (tuple, list)) else (value, value)
    if len(sides) == 2:
        sides = sides[0], sides[0], sides[1], sides[1]
    if len(sides) != 4:
        raise ValueError(f"{name} is {value!r}; pass an int, (x, y) or (x0, x1, y0, y1)")
    return tuple([count(name, side, -_MAX_PADDING, _MAX_PADDING) for side in sides])


Factor = Annotated[int, Kind("int", partial(count, most=MAX_FACTOR))]
Factors = Annotated[Pair, Kind("int[2]", _factors)]
Padding = Annotated[Sides, Kind("int[4]", _sides)]
Filter = Annotated[Tensor | None, Operand(precise=True, gradient="refused")]


def beside(x: Tensor, f: Tensor | None) -> Tensor | None:
    """Models keep their filters in float32, whatever the dtype of their features."""
    if isinstance(f, Tensor) and f.dtype == torch.float32 and x.dtype == torch.float64:
        return f.double()
    return f


def shape_of(f: Tensor | None) -> Shape | None:
    return None if f is None else f.shape


def check_filter(name: str, f: Shape | None) -> None:
    if f is not None and (len(f) not in (1, 2) or not all(1 <= side <= MAX_TAPS for side in f)):
        raise ValueError(f"{name} has shape {tuple(f)}; pass (taps,) or (fh, fw), with sides from 1 to {MAX_TAPS}")


def taps_of(f: Shape | None) -> Pair:
    """The filter's width and height."""
    return (1, 1) if f is None else (f[-1], f[0])


class Resampling(NamedTuple):
    """Insert zeros, pad or crop, filter, and keep every `down`th pixel."""

    up: Pair = (1, 1)
    down: Pair = (1, 1)
    padding: Sides = (0, 0, 0, 0)
    flip_filter: bool = False
    gain: float = 1.0

    def padded_size(self, x: Shape) -> Pair:
        """The width and the height of what the filter slides over."""
        x0, x1, y0, y1 = self.padding
        return x[3] * self.up[0] + x0 + x1, x[2] * self.up[1] + y0 + y1

    def output_shape(self, x: Shape, f: Shape | None) -> Shape:
        (width, height), (fw, fh) = self.padded_size(x), taps_of(f)
        return x[0], x[1], (height - fh) // self.down[1] + 1, (width - fw) // self.down[0] + 1

    def operations(self, x: Shape, f: Shape | None) -> int:
        """Products with the inserted zeros are not counted. A separable filter goes along the rows first."""
        planes = x[0] * x[1]
        _, _, height, width = self.output_shape(x, f)
        across, along = (ceil_div(taps, up) for taps, up in zip(taps_of(f), self.up, strict=True))
        if f is not None and len(f) == 1:
            return 2 * planes * width * (x[2] * across + height * along)
        return 2 * planes * width * height * across * along

    def transposed(self, x: Shape, f: Shape | None) -> "Resampling":
        """The one that takes the output's gradient to that of `x`."""
        _, _, height, width = self.output_shape(x, f)
        (ux, uy), (dx, dy), (x0, _, y0, _) = self.up, self.down, self.padding
        fw, fh = taps_of(f)
        across = fw - 1 - x0, (x[3] - 1) * ux - width * dx + x0 + 1
        along = fh - 1 - y0, (x[2] - 1) * uy - height * dy + y0 + 1
        return Resampling(self.down, self.up, (*across, *along), not self.flip_filter, self.gain)

    def passes(self, f: Tensor) -> list[tuple["Resampling", Tensor]]:
        """With a filter of two axes for each: a separable one goes along the rows, and then down the columns."""
        if f.dim() == 2:
            return [(self, f)]
        (ux, uy), (dx, dy), (x0, x1, y0, y1) = self.up, self.down, self.padding
        rows = Resampling((ux, 1), (dx, 1), (x0, x1, 0, 0), self.flip_filter)
        columns = Resampling((1, uy), (1, dy), (0, 0, y0, y1), self.flip_filter, self.gain)
        return [(rows, f[None, :]), (columns, f[:, None])]

    def by_taps(self, x: Tensor, f: Tensor | None) -> Tensor:
        """The definition."""
        for each, taps in self.passes(x.new_ones(1, 1) if f is None else f):
            x = each._sum_of_taps(x, taps)
        return x

    def by_convolution(self, x: Tensor, f: Tensor | None) -> Tensor:
        """The same by depthwise and transposed convolutions, in the dtype of `x`."""
        for each, taps in self.passes(x.new_ones(1, 1) if f is None else f):
            weight = (taps.flip(0, 1) if each.flips_weight else taps) * each.gain
            x = each.convolved(x, weight.to(x.dtype).repeat(int(x.shape[1]), 1, 1, 1))
        return x

    @property
    def flips_weight(self) -> bool:
        """Whether `convolved` takes the filter flipped. A transposed convolution flips its own."""
        return self.flip_filter == (self.up != (1, 1))

    def convolved(self, x: Tensor, weight: Tensor) -> Tensor:
        """One pass. The weight is `(C, 1, fh, fw)`, and has the gain and the flip in it."""
        (ux, uy), (dx, dy), (x0, x1, y0, y1) = self.up, self.down, self.padding
        channels, _, fh, fw = map(int, weight.shape)
        if self.up == (1, 1):
            px, py = max(min(x0, x1), 0), max(min(y0, y1), 0)
            x = padded(x, (x0 - px, x1 - px, y0 - py, y1 - py))
            return F.conv2d(x, weight, stride=(dy, dx), padding=(py, px), groups=channels)
        x0, x1, y0, y1 = x0 - fw + 1, x1 - fw + ux, y0 - fh + 1, y1 - fh + uy
        px, py = max(-max(x0, x1), 0), max(-max(y0, y1), 0)
        x = F.conv_transpose2d(x, weight, stride=(uy, ux), padding=(py, px), groups=channels)
        x = padded(x, (x0 + px, x1 + px, y0 + py, y1 + py))
        return x if self.down == (1, 1) else x[:, :, ::dy, ::dx]

    def _sum_of_taps(self, x: Tensor, f: Tensor) -> Tensor:
        (ux, uy), (dx, dy) = self.up, self.down
        batch, channels, height, width = x.shape
        _, _, rows, columns = self.output_shape(x.shape, f.shape)
        spread = F.pad(x[:, :, :, None, :, None], (0, ux - 1, 0, 0, 0, uy - 1))
        pixels = padded(spread.reshape(batch, channels, height * uy, width * ux), self.padding)
        total = x.new_zeros(())
        for a, taps in enumerate(f if self.flip_filter else f.flip(0, 1)):
            band = pixels[:, :, a : a + (rows - 1) * dy + 1 : dy]
            total = total + sum(band[..., b : b + (columns - 1) * dx + 1 : dx] * tap for b, tap in enumerate(taps))
        return total * self.gain


def padded(x: Tensor, sides: Sequence[int]) -> Tensor:
    """A negative side crops. Unlike in `F.pad`, it may crop the other side's padding too."""
    if any(side > 0 for side in sides):
        x = F.pad(x, [max(side, 0) for side in sides])
    if any(side < 0 for side in sides):
        left, right, top, bottom = (min(side, 0) for side in sides)
        x = x[:, :, -top : bottom or None, -left : right or None]
    return x


def drawn_filter(shape: Shape | None, case: Case, random: Random) -> Array | None:
    """An exact case gets quarters, and never 0, so that each tap counts and a half type holds the results."""
    if shape is None:
        return None
    if case.exact:
        return random.integers(shape, 1, 3) * (random.integers(shape, 0, 1) * 2 - 1) / 4
    return random.uniform(shape)
