"""NVIDIA's `bias_act_plugin`. An absent tensor is an empty one. The parameters have the names that mmcv gives them."""

from collections.abc import Callable
from typing import get_args

import torch
from torch import Tensor

from ..ops import _bias_act
from ..ops._bias_act import Options
from ..ops._bias_act.activations import _SELU_ALPHA, _SELU_SCALE, SMOOTH, Name
from ..ops._convolution import is_channels_last
from . import _native

__all__ = ["bias_act"]

_NAMES: dict[int, Name] = dict(enumerate(get_args(Name), start=1))
#: An activation's first and second derivatives, from its result.
_DERIVATIVES: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    "tanh": lambda y: (1 - y * y, -2 * y * (1 - y * y)),
    "sigmoid": lambda y: (y * (1 - y), y * (1 - y) * (1 - 2 * y)),
    "elu": lambda y: _exponential(y, slope=1, depth=1),
    "selu": lambda y: _exponential(y, slope=_SELU_SCALE, depth=_SELU_SCALE * _SELU_ALPHA),
    "softplus": lambda y: (-(-y).expm1(), -(-y).expm1() * (-y).exp()),
}


def _exponential(y: Tensor, slope: float, depth: float) -> tuple[Tensor, Tensor]:
    return torch.where(y > 0, slope, y + depth), torch.where(y > 0, 0, y + depth)


def bias_act(
    input: Tensor,
    bias: Tensor,
    xref: Tensor,
    yref: Tensor,
    dy: Tensor,
    grad: int,
    dim: int,
    act: int,
    alpha: float,
    gain: float,
    clamp: float,
) -> Tensor:
    """With `grad` 0 it is the activation. Otherwise it is `input * dy` times the derivative of that order, at the point
    where `xref + bias` went in and `yref` came out. A negative `clamp` is none.
    """
    if act not in _NAMES or grad not in (0, 1, 2):
        raise ValueError(f"act is {act} and grad is {grad}; pass a code from 1 to {len(_NAMES)}, and 0, 1 or 2")
    if grad == 0 and dy.numel():
        raise ValueError(f"dy has shape {tuple(dy.shape)}, but grad is 0; pass an empty tensor")
    name = _NAMES[act]
    limit = clamp if clamp >= 0 else None
    if grad == 0:
        return activated(input, bias, dim, name, alpha, gain, limit)
    change = input * dy if dy.numel() else input
    if input.numel() == 0 or (grad == 2 and name not in SMOOTH):
        return torch.zeros_like(input)
    if name not in SMOOTH:
        return times_slopes(change, bias[:0], yref if gain >= 0 else -yref, dim, name, alpha, gain, limit)
    if xref.numel():
        options = Options(dim, name, alpha, gain, limit, derivative=grad == 2, channels_last=is_channels_last(input))
        tensors = xref, _native.present(bias), None
        return _native.backward("bias_act", change, tensors, options, needs=(True, False, False), saved=[None])[0]
    if name not in _DERIVATIVES or yref.shape != input.shape:
        raise ValueError(f"xref is empty; for {name} pass the activation's input, of shape {tuple(input.shape)}")
    y = yref.to(torch.promote_types(yref.dtype, torch.float32))
    result = change * _DERIVATIVES[name](y / (gain or 1))[grad - 1] * gain
    return (result if limit is None else torch.where(y.abs() >= limit, 0, result)).to(input.dtype)


def activated(x: Tensor, b: Tensor, dim: int, act: Name, alpha: float, gain: float, clamp: float | None) -> Tensor:
    with _native.without_autocast(x):
        return _bias_act.bias_act(x, _native.present(b), dim, act, alpha, gain, clamp)


def times_slopes(
    change: Tensor, b: Tensor, y: Tensor, dim: int, act: Name, alpha: float, gain: float, clamp: float | None
) -> Tensor:
    """`change + b` times the derivative of linear, relu or lrelu, at the point where `y` came out.

    The caller has kept `y` in place of the sign bits, so a first call takes those from it. An absent `y` is 0.
    """
    if change.numel() == 0 or (act == "linear" and (clamp is None or (clamp > 0 and y.numel() == 0))):
        return activated(change, b, dim, "linear", alpha, gain, None)
    y = y.detach() if y.numel() else torch.zeros_like(change)
    if y.shape != change.shape:
        raise ValueError(f"the saved output has shape {tuple(y.shape)}; pass the input's, {tuple(change.shape)}")
    options = Options(dim, act, alpha, gain, clamp, channels_last=is_channels_last(change))
    _, signs = _native.results("bias_act", (y, None, None), options._replace(act="lrelu", alpha=1.0, gain=1.0))
    return _native.forward("bias_act", (change, _native.present(b), signs), options)
