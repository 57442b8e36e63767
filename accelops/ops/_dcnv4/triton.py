"""DCNv4 has DCNv3's taps, and the Triton sampler reads their coordinates from one tensor as it does from two."""

from torch import Tensor

from accelops.extend import Tensors

from .. import _triton_sampler
from .._dcnv3 import Options
from .._dcnv3.triton import sampling, serves
from . import op


@op.kernel("triton", when=serves)
def forward(input: Tensor, offset_mask: Tensor, options: Options, out: Tensor) -> None:
    _triton_sampler.sample(sampling(options, input, offset_mask), out)


@op.kernel("triton", backward=True, when=serves)
def backward(grad: Tensor, input: Tensor, offset_mask: Tensor, options: Options, out: Tensors) -> None:
    _triton_sampler.gradients(sampling(options, input, offset_mask), grad, out)
