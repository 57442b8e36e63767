"""Upsampling, filtering and downsampling in one step: the blur and the resampling of StyleGAN and its successors."""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from torch import Tensor

from accelops.extend import ChannelsLast, IntOrPair, Operand, Real, Shape, Terms, check_tensor, operator

from .. import _fir
from .._convolution import is_channels_last
from .._fir import Factors, Filter, Padding, Resampling

Input = Annotated[Tensor, Operand("N C H W", fold=0, permuted=(0, 2, 3, 1))]


def upfirdn2d(
    x: Tensor,
    f: Tensor | None = None,
    up: IntOrPair = 1,
    down: IntOrPair = 1,
    padding: int | Sequence[int] = 0,
    flip_filter: bool = False,
    gain: float = 1,
) -> Tensor:
    """Put `up - 1` zeros after each pixel, pad, convolve each channel with `f`, and keep every `down`th pixel.

    Pairs are **(x, y)**, as in StyleGAN.

    Args:
        x: `(N, C, H, W)`.
        f: `(fh, fw)`; or `(taps,)`, which stands for its outer product; or None, for no filter. It is float32 or has
            `x`'s dtype, and must not require a gradient.
        padding: One number, `(x, y)` or `(x0, x1, y0, y1)`, in upsampled pixels. A negative one crops.
        flip_filter: With True it correlates with `f`, as `F.conv2d` would.
        gain: The result is multiplied by it.

    Returns:
        `(N, C, Ho, Wo)` in `x`'s dtype and memory format, with `Wo = (W*up + x0 + x1 - fw) // down + 1`.

    >>> accelops.upfirdn2d(torch.tensor([[[[2.0, 4.0]]]]), torch.tensor([[0.5, 1, 0.5]]), up=(2, 1), padding=(1, 0))
    tensor([[[[2., 3., 4., 2.]]]])
    """
    check_tensor("x", x)
    return op(x, _fir.beside(x, f), (up, down, padding, flip_filter, gain, is_channels_last(x)))


class Options(NamedTuple):
    up: Factors = (1, 1)
    down: Factors = (1, 1)
    padding: Padding = (0, 0, 0, 0)
    flip_filter: bool = False
    gain: Real = 1.0
    channels_last: ChannelsLast = False

    @property
    def resampling(self) -> Resampling:
        return Resampling(self.up, self.down, self.padding, self.flip_filter, self.gain)


def output_shape(x: Shape, f: Shape | None, options: Options) -> Shape:
    _fir.check_filter("f", f)
    sizes = options.resampling.padded_size(x)
    for side, size, taps in zip(("width", "height"), sizes, _fir.taps_of(f), strict=True):
        if size < taps:
            raise ValueError(
                f"the output has no {side}: f spans {taps} pixels, but x of shape {tuple(x)} has {size} with up "
                f"{options.up} and padding {options.padding}; use more padding or a smaller filter"
            )
    return options.resampling.output_shape(x, f)


def _terms(grad: Tensor, x: Tensor, f: Tensor | None, options: Options) -> list[Terms]:
    forward = options.resampling._replace(gain=abs(options.gain))
    backward = forward.transposed(x.shape, _fir.shape_of(f))
    taps = None if f is None else f.abs()
    number = math.prod(_fir.taps_of(_fir.shape_of(f)))
    return [Terms(forward.by_taps(x.abs(), taps), number), Terms(backward.by_taps(grad.abs(), taps), number)]


def by_convolution(x: Tensor, f: Tensor | None, options: Options) -> Tensor:
    return options.resampling.by_convolution(x, f)


@operator(
    "accelops::upfirdn2d",
    gradient="linear",
    tolerance=_terms,
    shape=output_shape,
    operations=lambda x, f, options: options.resampling.operations(x, f),
    onnx=by_convolution,
    package=__name__,
)
def op(x: Input, f: Filter, options: Options) -> Tensor:
    return options.resampling.by_taps(x, f)
