from torch import Tensor, nn

from .._arguments import IntOrPair, count, margin, pair
from ..ops._depthwise_conv2d import depthwise_conv2d


class DepthwiseConv2d(nn.Conv2d):
    """`nn.Conv2d(channels, channels * multiplier, ..., groups=channels)` on `accelops.depthwise_conv2d`."""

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
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode is {self.padding_mode!r}; leave it at 'zeros', and pad the input first")
        # The function would take half the channels for twice the multiplier.
        if isinstance(input, Tensor) and input.dim() in (3, 4) and input.shape[-3] != self.in_channels:
            raise ValueError(f"input has shape {tuple(input.shape)}; pass (N, {self.in_channels}, H, W)")
        return depthwise_conv2d(input, weight, bias, self.stride, self.padding, self.dilation)  # type: ignore[arg-type]
