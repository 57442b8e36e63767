"""RepLKNet's `depthwise_conv2d_implicit_gemm`."""

from ..nn import DepthwiseConv2d

__all__ = ["DepthWiseConv2dImplicitGEMM"]


class DepthWiseConv2dImplicitGEMM(DepthwiseConv2d):
    """It keeps the size of the map. Pickled models refer to this class: keep its name and its module."""

    def __init__(self, channels: int, kernel_size: int | tuple[int, int], bias: bool = False) -> None:
        super().__init__(channels, kernel_size, bias=bias)
        kh, kw = self.kernel_size
        if not (kh % 2 and kw % 2):
            raise ValueError(f"kernel_size is {kernel_size}; pass odd sizes, which have a centre")
        self.padding = kh // 2, kw // 2
