from abc import ABCMeta
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.capture import is_captured
from .._core.definition import DTYPES
from .._core.options import IntOrPair, count, margin, pair
from ..ops._depthwise_conv2d import depthwise_conv2d


class _AlsoRedirected(ABCMeta):
    """A program may ask with `isinstance` which convolutions `accelerate` has taken."""

    def __instancecheck__(cls, instance: object) -> bool:
        return super().__instancecheck__(instance) or (cls is DepthwiseConv2d and _is_redirected(instance))


class DepthwiseConv2d(nn.Conv2d, metaclass=_AlsoRedirected):
    """`nn.Conv2d(channels, channels * multiplier, ..., groups=channels)` on `accelops.depthwise_conv2d`.

    >>> DepthwiseConv2d(4, kernel_size=7, padding=3, multiplier=2)(torch.ones(1, 4, 5, 6)).shape
    torch.Size([1, 8, 5, 6])
    """

    def __init__(
        self,
        channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair = 1,
        padding: IntOrPair | str = 0,
        dilation: IntOrPair = 1,
        bias: bool = True,
        multiplier: int = 1,
    ) -> None:
        super().__init__(
            channels := count("channels", channels),
            channels * count("multiplier", multiplier),
            pair("kernel_size", kernel_size),
            pair("stride", stride),
            padding if isinstance(padding, str) else margin("padding", padding),
            pair("dilation", dilation),
            groups=channels,
            bias=bias,
        )

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return F.conv2d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        return self._in_python(input, weight, bias)

    @torch.jit.unused
    def _in_python(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if is_captured(input):
            output: Tensor = super()._conv_forward(input, weight, bias)
            return output
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode is {self.padding_mode!r}; leave it at 'zeros', and pad the input first")
        # The function would take half the channels for twice the multiplier.
        if isinstance(input, Tensor) and input.dim() in (3, 4) and input.shape[-3] != self.in_channels:
            raise ValueError(f"input has shape {tuple(input.shape)}; pass (N, {self.in_channels}, H, W)")
        return depthwise_conv2d(input, weight, bias, self.stride, self.padding, self.dilation)  # type: ignore[arg-type]


def redirect(conv: nn.Conv2d) -> None:
    """Send someone's convolution to our kernels. Its class stays, since many tools find layers by their exact class.

    A copy must not keep calling with the original's settings, so it gets a redirection of its own.
    """
    vars(conv).update(_conv_forward=partial(_redirected, conv), __reduce_ex__=partial(_reduce, conv))


def _is_redirected(module: object) -> bool:
    return isinstance(module, nn.Conv2d) and getattr(vars(module).get("_conv_forward"), "func", None) is _redirected


def _redirected(conv: nn.Conv2d, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The layer may have been edited since, as by pruning. What is not ours any more goes its old way."""
    own = type(conv)._conv_forward
    if own is nn.Conv2d._conv_forward and conv.padding_mode == "zeros" and _is_depthwise(input, weight, conv.groups):
        return depthwise_conv2d(input, weight, bias, conv.stride, conv.padding, conv.dilation)  # type: ignore[arg-type]
    output: Tensor = own(conv, input, weight, bias)
    return output


def _is_depthwise(input: Tensor, weight: Tensor, groups: int) -> bool:
    """Of ordinary tensors: a subclass, such as a quantized or a sharded weight, knows only PyTorch's operators."""
    if is_captured(input):
        return False
    if not (type(input) is Tensor and type(weight) in (Tensor, nn.Parameter)) and not torch.compiler.is_compiling():
        return False
    if input.dtype not in DTYPES or input.layout is not torch.strided or input.is_nested:
        return False
    return input.dim() in (3, 4) and weight.shape[1] == 1 and input.shape[-3] == groups


def _reduce(conv: nn.Conv2d, protocol: int) -> tuple[object, ...]:
    state = dict(conv.__getstate__())
    del state["_conv_forward"], state["__reduce_ex__"]
    return _blank, (type(conv),), state


def _blank(kind: type[nn.Conv2d]) -> nn.Conv2d:
    """Pickled models refer to this function: keep its name and its module."""
    conv = object.__new__(kind)
    redirect(conv)
    return conv
