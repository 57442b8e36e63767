"""StyleGAN3's alias-free activation: a leaky ReLU between an upsampling and a downsampling.

The *fine map* lies between the two. It is cut to the pixels that the downsampling reaches. Backward keeps only its
`signs`, as in `ops/_signs.py`, with a row for each of its rows. Given such `fixed_signs`, a call multiplies the fine
map by the derivative that they stand for, which is all that tangents and second gradients need.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import ChannelsLast, Kind, Operand, Result, Shape, Terms, check_tensor, operator, real

from .. import _fir, _signs
from .._convolution import is_channels_last
from .._fir import Factor, Filter, Padding, Resampling, shape_of
from .._signs import Clamp, Leaky, Signs, Slope

Input = Annotated[Tensor, Operand("N C H W", fold=1, permuted=(0, 2, 3, 1))]
Bias = Annotated[Tensor | None, Operand("C", precise=True, fold=0)]
FixedSigns = Annotated[Tensor | None, Operand(dtype=torch.uint8, fold=1)]
Results = tuple[Tensor, Annotated[Tensor | None, Result("signs", auxiliary=True, dtype=torch.uint8, optional=True)]]
_DEFAULT_GAIN = math.sqrt(2)


def filtered_lrelu(
    x: Tensor,
    fu: Tensor | None = None,
    fd: Tensor | None = None,
    b: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: int | Sequence[int] = 0,
    gain: float = _DEFAULT_GAIN,
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
) -> Tensor:
    """These three calls in one, which never stores the upsampled map `t`, and keeps two bits of each of its pixels:

        t = upfirdn2d(x + b, fu, up=up, padding=padding, gain=up**2, flip_filter=flip_filter)
        t = bias_act(t, act="lrelu", alpha=slope, gain=gain, clamp=clamp)
        y = upfirdn2d(t, fd, down=down, flip_filter=flip_filter)

    Args:
        x: `(N, C, H, W)`.
        fu: A filter, as for `upfirdn2d`.
        fd: Another.
        b: `(C,)`. It may be float32 beside a half `x`.
        gain: Above 0. The default is the root of 2.
        slope: From 0 up.

    Returns:
        `(N, C, Ho, Wo)` in `x`'s dtype and memory format, with `Wo = (W*up + x0 + x1 - fuw - fdw + 1) // down + 1`.

    >>> box = torch.full((2,), 0.5)
    >>> x = torch.tensor([[[[-4.0, 4.0]]]])
    >>> accelops.filtered_lrelu(x, box, box, up=2, down=2, padding=(1, 0, 1, 0), gain=1, slope=0.25)
    tensor([[[[-1.,  4.]]]])
    """
    check_tensor("x", x)
    options = up, down, padding, gain, slope, clamp, flip_filter, is_channels_last(x)
    return _call(x, _fir.beside(x, fu), _fir.beside(x, fd), b, None, options)


def _positive(name: str, value: object) -> float:
    number = real(name, value)
    if number <= 0:
        raise ValueError(f"{name} is {value}; pass a number above 0")
    return number


class Options(NamedTuple):
    up: Factor = 1
    down: Factor = 1
    padding: Padding = (0, 0, 0, 0)
    gain: Annotated[float, Kind("float", _positive)] = _DEFAULT_GAIN
    slope: Slope = 0.2
    clamp: Clamp = None
    flip_filter: bool = False
    channels_last: ChannelsLast = False

    @property
    def leaky(self) -> Leaky:
        return Leaky(self.slope, self.gain, self.clamp)

    @property
    def uncut(self) -> Resampling:
        """The upsampling, with the pixels at its far edges that the downsampling leaves over."""
        return Resampling(up=(self.up, self.up), padding=self.padding, flip_filter=self.flip_filter, gain=self.up**2)

    @property
    def downsampling(self) -> Resampling:
        return Resampling(down=(self.down, self.down), flip_filter=self.flip_filter)

    def upsampling(self, x: Shape, fu: Shape | None, fd: Shape | None) -> Resampling:
        """It gives the fine map."""
        _, _, height, width = self.uncut.output_shape(x, fu)
        fw, fh = _fir.taps_of(fd)
        x0, x1, y0, y1 = self.padding
        return self.uncut._replace(padding=(x0, x1 - (width - fw) % self.down, y0, y1 - (height - fh) % self.down))

    def fine_shape(self, x: Shape, fu: Shape | None, fd: Shape | None) -> Shape:
        return self.upsampling(x, fu, fd).output_shape(x, fu)


def output_shapes(
    x: Shape, fu: Shape | None, fd: Shape | None, b: Shape | None, fixed_signs: Shape | None, options: Options
) -> Sequence[Shape | None]:
    _fir.check_filter("fu", fu)
    _fir.check_filter("fd", fd)
    if b is not None and b[0] != x[1]:
        raise ValueError(f"b has shape {tuple(b)}; pass ({x[1]},), one for each channel of x")
    for axis, side in enumerate(("width", "height")):
        size = options.uncut.padded_size(x)[axis]
        span = _fir.taps_of(fu)[axis] + _fir.taps_of(fd)[axis] - 1
        if size < span:
            raise ValueError(
                f"the output has no {side}: fu and fd span {span} pixels, but x of shape {tuple(x)} has {size} with up "
                f"{options.up} and padding {options.padding}; use more padding or smaller filters"
            )
    output = options.downsampling.output_shape(options.uncut.output_shape(x, fu), fd)
    fine = options.fine_shape(x, fu, fd)
    signs = _signs.shape_for(fine[:3], fine[3])
    _signs.check_fixed(fixed_signs, signs)
    return output, signs if fixed_signs is None else None


def _operations(
    x: Shape, fu: Shape | None, fd: Shape | None, b: Shape | None, fixed_signs: Shape | None, options: Options
) -> int:
    fine = options.fine_shape(x, fu, fd)
    return options.upsampling(x, fu, fd).operations(x, fu) + options.downsampling.operations(fine, fd)


def _biased(x: Tensor, b: Tensor | None) -> Tensor:
    return x if b is None else x + b[:, None, None]


class _Stages(NamedTuple):
    """The two resamplings and their transposes, by the definition."""

    x: Shape
    fu: Tensor | None
    fd: Tensor | None
    options: Options

    def up(self, x: Tensor) -> Tensor:
        return self._upsampling().by_taps(x, self.fu)

    def down(self, fine: Tensor) -> Tensor:
        return self.options.downsampling.by_taps(fine, self.fd)

    def up_transposed(self, fine: Tensor) -> Tensor:
        return self._upsampling().transposed(self.x, shape_of(self.fu)).by_taps(fine, self.fu)

    def down_transposed(self, grad: Tensor) -> Tensor:
        fine = self._upsampling().output_shape(self.x, shape_of(self.fu))
        return self.options.downsampling.transposed(fine, shape_of(self.fd)).by_taps(grad, self.fd)

    def _upsampling(self) -> Resampling:
        return self.options.upsampling(self.x, shape_of(self.fu), shape_of(self.fd))


def _gradients(
    grad: Tensor,
    x: Tensor,
    fu: Tensor | None,
    fd: Tensor | None,
    b: Tensor | None,
    fixed_signs: Tensor | None,
    options: Options,
    signs: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    stages = _Stages(x.shape, fu, fd, options)
    fine = stages.down_transposed(grad)
    signs = signs if fixed_signs is None else fixed_signs
    if signs is not None:  # An empty batch has none.
        fine = options.leaky.times_derivative(fine, Signs.unpacked(signs, fine.shape[3]))
    grad_x = stages.up_transposed(fine)
    return grad_x, None if b is None else grad_x.sum((0, 2, 3))


def _tangent(
    changes: tuple[Tensor, None, None, Tensor | None, None],
    x: Tensor,
    fu: Tensor | None,
    fd: Tensor | None,
    b: Tensor | None,
    fixed_signs: Tensor | None,
    options: Options,
    signs: Tensor | None,
) -> Tensor:
    x_change, _, _, b_change, _ = changes
    return _call(x_change, fu, fd, b_change, signs if fixed_signs is None else fixed_signs, options)


def _terms(
    grad: Tensor,
    x: Tensor,
    fu: Tensor | None,
    fd: Tensor | None,
    b: Tensor | None,
    fixed_signs: Tensor | None,
    options: Options,
    precision: torch.dtype,
) -> list[Terms]:
    """A fine pixel that is within its own rounding error of 0 or of the clamp may take the slope of either side."""
    sizes = _Stages(x.shape, None if fu is None else fu.abs(), None if fd is None else fd.abs(), options)
    steepest = options.gain * max(options.slope, 1)
    fine = sizes.up(_biased(x.abs(), None if b is None else b.abs()))
    fine_grad = sizes.down_transposed(grad.abs()) * steepest
    if fixed_signs is None:
        error = 4 * torch.finfo(precision).eps  # A bound is this share of its terms' magnitude.
        t = _Stages(x.shape, fu, fd, options).up(_biased(x, b))
        unsure = t.abs() < 2 * error * fine
        if options.clamp is not None:
            unclamped, _ = options.leaky._replace(clamp=None).of(t)
            unsure |= (unclamped.abs() - options.clamp).abs() < 2 * error * fine * steepest
        fine_grad = torch.where(unsure, fine_grad / error, fine_grad)
    taps = math.prod(_fir.taps_of(shape_of(fu))) + math.prod(_fir.taps_of(shape_of(fd)))
    grad_x = sizes.up_transposed(fine_grad)
    terms = [Terms(sizes.down(fine * steepest), taps), Terms(grad_x, taps)]
    return terms if b is None else [*terms, Terms(grad_x.sum((0, 2, 3)), taps + math.prod(x.shape) // max(len(b), 1))]


def in_steps(
    x: Tensor, fu: Tensor | None, fd: Tensor | None, b: Tensor | None, fixed_signs: Tensor | None, options: Options
) -> tuple[Tensor, None]:
    """The result alone, by PyTorch's convolutions. Its gradient at a tie is PyTorch's."""
    x = _biased(x, None if b is None else b.to(x.dtype))
    if fixed_signs is None:
        t = F.leaky_relu(options.uncut.by_convolution(x, fu), options.slope) * options.gain
        t = t if options.clamp is None else t.clamp(-options.clamp, options.clamp)
    else:
        t = options.upsampling(x.shape, shape_of(fu), shape_of(fd)).by_convolution(x, fu)
        t = options.leaky.times_derivative(t, Signs.unpacked(fixed_signs, t.shape[3]))
    return options.downsampling.by_convolution(t, fd), None


@operator(
    "accelops::filtered_lrelu",
    gradient=_gradients,
    tangent=_tangent,
    unread=lambda options: ("x", "b"),
    tolerance=_terms,
    shape=output_shapes,
    operations=_operations,
    onnx=in_steps,
    package=__name__,
)
def op(x: Input, fu: Filter, fd: Filter, b: Bias, fixed_signs: FixedSigns, options: Options) -> Results:
    stages = _Stages(x.shape, fu, fd, options)
    t = stages.up(_biased(x, b))
    if fixed_signs is not None:
        return stages.down(options.leaky.times_derivative(t, Signs.unpacked(fixed_signs, t.shape[3]))), None
    t, signs = options.leaky.of(t)
    return stages.down(t), signs.packed()


_call = cast(Callable[..., Tensor], op)  # Its caller never sees the signs.
