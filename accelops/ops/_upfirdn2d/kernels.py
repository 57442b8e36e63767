"""Each pass of the filter is one depthwise convolution. The gradient is the transposed resampling."""

import math

from torch import Tensor

from accelops.extend import Backend, Plan, Tensors

from .._fir import Resampling, shape_of, taps_of
from .._resampler import LANES, Resampler, convolving, some_planes, store
from . import op

_PIECES, _PIECES_SEPARABLE = 12, 6  # These are the most chunks that keep a half type within 40 launches.


@op.runner("portable")
@convolving
def _run(plan: Plan, inputs: Tensors, backend: Backend | None) -> Tensors:
    source, x, f = inputs[0], inputs[-2], inputs[-1]
    assert source is not None
    assert x is not None
    resampling = plan.options.resampling
    if plan.backward:
        resampling = resampling.transposed(x.shape, shape_of(f))
    resampled = Resampler(resampling, f, source)
    shape = resampling.output_shape(source.shape, shape_of(f))
    # A few channels would leave the library's lanes empty, so the planes of all samples become channels.
    folds = source.shape[1] < 2 * LANES and source.is_contiguous() and not plan.options.channels_last
    if folds:
        source = source.flatten(0, 1)[None]
    pieces = _PIECES_SEPARABLE if f is not None and f.dim() == 1 else _PIECES
    if plan.dtype == plan.precision:  # Chunks cost a copy of the result, which only a half type needs anyway.
        pieces = 1
    boxes = some_planes(source, _cost(resampling, source, f), pieces)
    if source[boxes[0]].shape == source.shape:
        return plan.settled([resampled(source).view(shape)], inputs)
    outputs = plan.allocate()
    assert outputs[0] is not None
    target = outputs[0].view(*source.shape[:2], *shape[2:])
    for box in boxes:
        store(target[box], resampled(source[box]))
    return outputs


def _cost(resampling: Resampling, x: Tensor, f: Tensor | None) -> int:
    """A plane before and after, and the library's own copies of both."""
    filtered = resampling.padded_size(x.shape) if resampling.up != (1, 1) else x.shape[2:]
    return 2 * (x.shape[2:].numel() + math.prod(filtered) + math.prod(taps_of(shape_of(f))))
