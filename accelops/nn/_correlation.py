from torch import Tensor, nn

from .._core.options import IntOrPair
from ..ops._correlation import correlation, op, patch_size

_OPTIONS = "kernel_size", "max_displacement", "stride", "padding", "dilation", "dilation_patch"


class Correlation(nn.Module):
    """`accelops.correlation` as a layer without parameters: `forward(input1, input2)`.

    >>> Correlation(max_displacement=4)(torch.ones(1, 8, 5, 6), torch.ones(1, 8, 5, 6)).shape
    torch.Size([1, 9, 9, 5, 6])
    """

    def __init__(
        self,
        kernel_size: IntOrPair = 1,
        max_displacement: IntOrPair = 1,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        dilation_patch: IntOrPair = 1,
    ) -> None:
        super().__init__()
        op.parse(kernel_size, patch_size(max_displacement), stride, padding, dilation, dilation_patch)
        self.kernel_size = kernel_size
        self.max_displacement = max_displacement
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.dilation_patch = dilation_patch

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return correlation(input1, input2, *(getattr(self, name) for name in _OPTIONS))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in _OPTIONS)
