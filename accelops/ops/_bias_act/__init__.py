"""A bias, an activation, a gain and a clamp in one pass over memory.

For linear, relu and lrelu, backward keeps only the `signs` of `ops/_signs.py`: one row, in the order in which the
output lies in memory. Given such `fixed_signs`, a call multiplies `x + b` by the derivative that they stand for, which
is all that tangents and second gradients need. For a smooth activation those use the option `derivative`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple, cast

import torch
from torch import Tensor

from accelops.extend import ChannelsLast, Kind, Operand, Real, Result, Shape, check_tensor, count, operator

from .. import _signs
from .._convolution import is_channels_last
from .._signs import Clamp, Leaky, Signs
from .activations import DEFAULT_ALPHA, DEFAULT_GAINS, SMOOTH, Name

_MAX_RANK = 12

Input = Annotated[Tensor, Operand("N ...", permuted=(0, 2, 3, 1))]
Bias = Annotated[Tensor | None, Operand("C", precise=True)]
FixedSigns = Annotated[Tensor | None, Operand(dtype=torch.uint8)]
Results = tuple[Tensor, Annotated[Tensor | None, Result("signs", auxiliary=True, dtype=torch.uint8, optional=True)]]


def bias_act(
    x: Tensor,
    b: Tensor | None = None,
    dim: int = 1,
    act: Name = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
) -> Tensor:
    """`clip(gain * act(x + b), -clamp, clamp)`, with `b` along the axis `dim`.

    At 0 the gradient takes the slope from the left. There is no gradient at the clamp or beyond it.

    Args:
        x: Any shape, of up to 12 axes.
        b: `(x.shape[dim],)`. It may be float32 beside a half `x`.
        act: "linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus" or "swish".
        alpha: The slope of "lrelu" below 0. The default is 0.2.
        gain: The default is the root of 2 for "relu", "lrelu" and "swish", and else 1.
        clamp: With None, nothing is clipped.

    Returns:
        A tensor of `x`'s shape and dtype. It is channels last if `x` is.

    >>> accelops.bias_act(torch.tensor([[-3.0, 1.0, 9.0]]), torch.ones(3), act="lrelu", gain=1, clamp=5)
    tensor([[-0.4000,  2.0000,  5.0000]])
    """
    check_tensor("x", x)
    if x.dim() == 0 and b is None:
        return bias_act(x[None], None, dim, act, alpha, gain, clamp).squeeze(0)
    if alpha is None:
        alpha = DEFAULT_ALPHA
    if gain is None:
        gain = DEFAULT_GAINS.get(act, 1.0) if isinstance(act, str) else 1.0
    return _call(x, b, None, (dim, act, alpha, gain, clamp, False, is_channels_last(x)))


class Options(NamedTuple):
    dim: Annotated[int, Kind("int", lambda name, value: count(name, value, -_MAX_RANK, _MAX_RANK - 1))] = 1
    act: Name = "linear"
    alpha: Real = DEFAULT_ALPHA
    gain: Real = 1.0
    clamp: Clamp = None
    derivative: bool = False  # The result is the derivative of the usual one. This is for smooth activations.
    channels_last: ChannelsLast = False

    @property
    def leaky(self) -> Leaky:
        """This is for the activations that are not smooth."""
        slope = self.alpha if self.act == "lrelu" else 0.0 if self.act == "relu" else 1.0
        return Leaky(slope, self.gain, self.clamp)

    @property
    def has_signs(self) -> bool:
        return self.act not in SMOOTH and (self.act != "linear" or self.clamp is not None)


def output_shapes(x: Shape, b: Shape | None, fixed_signs: Shape | None, options: Options) -> Sequence[Shape | None]:
    if len(x) > _MAX_RANK:
        raise ValueError(f"x has {len(x)} axes, past the limit of {_MAX_RANK}; flatten some")
    if b is not None and not -len(x) <= options.dim < len(x):
        raise ValueError(f"dim is {options.dim}; pass one of x's {len(x)} axes, along which b runs")
    if b is not None and b[0] != x[options.dim]:
        raise ValueError(f"b has shape {tuple(b)}; pass ({x[options.dim]},), for axis {options.dim} of x's {tuple(x)}")
    if options.derivative and options.act not in SMOOTH:
        raise ValueError(f"derivative is True, but act is {options.act!r}; pass fixed_signs instead")
    signs = _signs.shape_for((), math.prod(x)) if options.has_signs else None
    _signs.check_fixed(fixed_signs, signs)
    return x, signs if fixed_signs is None else None


def biased(x: Tensor, b: Tensor | None, options: Options) -> Tensor:
    return x if b is None else x + b.reshape(b.shape[0], *[1] * (x.dim() - 1 - options.dim % x.dim()))


def summed_for_bias(grad: Tensor, options: Options) -> Tensor:
    others = [axis for axis in range(grad.dim()) if axis != options.dim % grad.dim()]
    return grad.sum(others) if others else grad


def _packed(signs: Signs, options: Options) -> Tensor:
    permutes = options.channels_last and signs.negative.dim() == 4
    return Signs(*[(mask.permute(0, 2, 3, 1) if permutes else mask).flatten() for mask in signs]).packed()


def _times_slopes(change: Tensor, signs: Tensor | None, options: Options) -> Tensor:
    """For the activations that are not smooth."""
    if signs is None:
        return change * options.gain
    masks = Signs.unpacked(signs, change.numel())
    if options.channels_last and change.dim() == 4:
        shape = change.permute(0, 2, 3, 1).shape
        masks = Signs(*[mask.reshape(shape).permute(0, 3, 1, 2) for mask in masks])
    return options.leaky.times_derivative(change, Signs(*[mask.reshape(change.shape) for mask in masks]))


def smooth(t: Tensor, order: int, options: Options) -> Tensor:
    """The result of a smooth activation, or its derivative of this order."""
    function = SMOOTH[options.act]
    y, clamped = _signs.clipped(function(t, 0) * options.gain, options.clamp)
    return y if order == 0 else (function(t, order) * options.gain).masked_fill(clamped, 0)


def _gradients(
    grad: Tensor, x: Tensor, b: Tensor | None, fixed_signs: Tensor | None, options: Options, signs: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if options.act in SMOOTH:
        grad_x = grad * smooth(biased(x, b, options), 1 + options.derivative, options)
    else:
        grad_x = _times_slopes(grad, signs if fixed_signs is None else fixed_signs, options)
    return grad_x, None if b is None else summed_for_bias(grad_x, options)


def _tangent(
    changes: tuple[Tensor, Tensor | None, None],
    x: Tensor,
    b: Tensor | None,
    fixed_signs: Tensor | None,
    options: Options,
    signs: Tensor | None,
) -> Tensor:
    x_change, b_change, _ = changes
    if options.act not in SMOOTH:
        return _call(x_change, b_change, signs if fixed_signs is None else fixed_signs, options)
    if options.derivative:  # This is already the third order.
        slopes = smooth(biased(x, b, options), 2, options)
    else:
        slopes = _call(x, b, None, options._replace(derivative=True))
    return (biased(x_change, b_change, options) * slopes).to(x.dtype)


def in_steps(x: Tensor, b: Tensor | None, fixed_signs: Tensor | None, options: Options) -> tuple[Tensor, None]:
    """The result alone, by the fewest calls of PyTorch. Its gradient at a tie is PyTorch's."""
    t = biased(x, None if b is None else b.to(x.dtype), options)
    if fixed_signs is not None:
        return _times_slopes(t, fixed_signs, options), None
    if options.derivative:
        return smooth(t, 1, options), None
    if options.act in SMOOTH:
        t = SMOOTH[options.act](t, 0)
    elif options.act != "linear":
        t = t.relu() if options.act == "relu" else torch.nn.functional.leaky_relu(t, options.alpha)
    y = t * options.gain
    if options.clamp is not None:
        y = y.clamp(-options.clamp, options.clamp)
    return y, None


@operator(
    "accelops::bias_act",
    gradient=_gradients,
    tangent=_tangent,
    unread=lambda options: () if options.act in SMOOTH else ("x", "b"),
    tolerance="pointwise",
    shape=output_shapes,
    operations=lambda x, b, fixed_signs, options: 2 * math.prod(x),
    flops=lambda plan: 0,  # PyTorch counts no pointwise call either.
    onnx=in_steps,
    package=__name__,
)
def op(x: Input, b: Bias, fixed_signs: FixedSigns, options: Options) -> Results:
    t = biased(x, b, options)
    if options.act in SMOOTH:
        return smooth(t, int(options.derivative), options), None
    if fixed_signs is not None or not options.has_signs:
        return _times_slopes(t, fixed_signs, options), None
    y, signs = options.leaky.of(t)
    return y, _packed(signs, options)


_call = cast(Callable[..., Tensor], op)  # Its caller never sees the signs.
