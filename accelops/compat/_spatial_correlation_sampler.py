"""`spatial_correlation_sampler`."""

from typing import NamedTuple

from torch import Tensor, nn

from .._core.options import IntOrPair, Pair, margin, pair
from ..ops._correlation import Options, op

__all__ = ["SpatialCorrelationSampler", "SpatialCorrelationSamplerFunction", "spatial_correlation_sample"]


class Sampling(NamedTuple):
    """A call of the sampler, whose dilations may be 0: its taps, or its displacements, then lie on one another."""

    options: Options  # These have each distinct tap and displacement once.
    patch_size: Pair  # This counts all of the displacements.
    taps_alike: int

    def _is_distinct(self) -> bool:
        return self.taps_alike == 1 and self.patch_size == self.options.patch_size

    def repeated(self, output: Tensor) -> Tensor:
        if self._is_distinct():
            return output
        return (output.expand(-1, *self.patch_size, -1, -1) * self.taps_alike).contiguous()

    def summed(self, grad_output: Tensor) -> Tensor:
        """The gradient of `repeated`."""
        if self._is_distinct():
            return grad_output
        batch, _, _, rows, columns = grad_output.shape
        return grad_output.sum_to_size(batch, *self.options.patch_size, rows, columns) * self.taps_alike


def translate(
    kernel_size: IntOrPair,
    patch_size: IntOrPair,
    stride: IntOrPair,
    padding: IntOrPair,
    dilation: IntOrPair,
    dilation_patch: IntOrPair,
) -> Sampling:
    kernel, patch = pair("kernel_size", kernel_size), pair("patch_size", patch_size)
    taps, tap_step = _distinct(kernel, margin("dilation", dilation))
    shifts, shift_step = _distinct(patch, margin("dilation_patch", dilation_patch))
    options = Options(taps, shifts, pair("stride", stride), margin("padding", padding), tap_step, shift_step)
    return Sampling(options, patch, kernel[0] * kernel[1] // (taps[0] * taps[1]))


def _distinct(counts: Pair, steps: Pair) -> tuple[Pair, Pair]:
    """The number of different positions along each axis, and a step between them that is not 0."""
    return (counts[0] if steps[0] else 1, counts[1] if steps[1] else 1), (steps[0] or 1, steps[1] or 1)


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
    sampling = translate(kernel_size, patch_size, stride, padding, dilation, dilation_patch)
    return sampling.repeated(op(input1, input2, sampling.options))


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
        return spatial_correlation_sample(input1, input2, *[getattr(self, name) for name in Options._fields])
