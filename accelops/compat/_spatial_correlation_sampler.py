"""`spatial_correlation_sampler`."""

from torch import Tensor, nn

from .._arguments import IntOrPair
from ..ops._correlation import Options, call

__all__ = ["SpatialCorrelationSampler", "SpatialCorrelationSamplerFunction", "spatial_correlation_sample"]


def spatial_correlation_sample(
    input1: Tensor,
    input2: Tensor,
    kernel_size: IntOrPair = 1,
    patch_size: IntOrPair = 1,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    dilation_patch: IntOrPair = 1,
) -> Tensor:
    return call((input1, input2), (kernel_size, patch_size, stride, padding, dilation, dilation_patch))


class SpatialCorrelationSamplerFunction:
    apply = staticmethod(spatial_correlation_sample)


class SpatialCorrelationSampler(nn.Module):
    """Pickled models refer to this class: keep its name and its module."""

    def __init__(
        self,
        kernel_size: IntOrPair = 1,
        patch_size: IntOrPair = 1,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        dilation_patch: IntOrPair = 1,
    ) -> None:
        super().__init__()
        self.kernel_size, self.patch_size, self.stride = kernel_size, patch_size, stride
        self.padding, self.dilation, self.dilation_patch = padding, dilation, dilation_patch

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return call((input1, input2), [getattr(self, name) for name in Options._fields])
