"""StyleGAN's nine activations. The smooth ones come with their first two derivatives."""

import math
from collections.abc import Callable
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

Name = Literal["linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus", "swish"]

DEFAULT_ALPHA = 0.2
DEFAULT_GAINS = {"relu": math.sqrt(2), "lrelu": math.sqrt(2), "swish": math.sqrt(2)}  # The others have 1.
_SELU_SCALE = 1.0507009873554804934193349852946
_SELU_ALPHA = 1.6732632423543772848170429916717
_SOFTPLUS_IS_LINEAR = 40  # From here on, it is so even in float64.


def _tanh(t: Tensor, order: int) -> Tensor:
    y = t.tanh()
    return y if order == 0 else (1 - y * y) * (1 if order == 1 else -2 * y)


def _sigmoid(t: Tensor, order: int) -> Tensor:
    y = t.sigmoid()
    return y if order == 0 else y * (1 - y) * (1 if order == 1 else 1 - 2 * y)


def _elu(t: Tensor, order: int, alpha: float = 1) -> Tensor:
    """At 0 it has the derivatives from the left."""
    if order == 0:
        return F.elu(t, alpha)
    positive = t > 0
    return (t.masked_fill(positive, 0).exp() * alpha).masked_fill(positive, 1 if order == 1 else 0)


def _selu(t: Tensor, order: int) -> Tensor:
    return _elu(t, order, _SELU_ALPHA) * _SELU_SCALE


def _softplus(t: Tensor, order: int) -> Tensor:
    return F.softplus(t, threshold=_SOFTPLUS_IS_LINEAR) if order == 0 else _sigmoid(t, order - 1)


def _swish(t: Tensor, order: int) -> Tensor:
    own = t * _sigmoid(t, order)
    return own if order == 0 else own + order * _sigmoid(t, order - 1)


#: Each takes a tensor and the order of the derivative, from 0 to 2.
SMOOTH: dict[str, Callable[[Tensor, int], Tensor]] = {
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "elu": _elu,
    "selu": _selu,
    "softplus": _softplus,
    "swish": _swish,
}
