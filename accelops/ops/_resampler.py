"""The portable kernels' FIR filters: the device's depthwise convolutions, in float32, on some planes at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from accelops.extend import Backend, Plan, Tensors, chunks

from . import _vendor
from ._boxes import precision
from ._convolution import is_channels_last
from ._fir import Resampling, padded

LANES = 8  # A library convolves this many channels at once, or a multiple of that.
_MANY_COLUMNS = 32  # With fewer, too many of the lanes that they fill would be left over.
_ONEDNN_PADDING = 4  # With more at the sides of an NCHW map, oneDNN takes a kernel that is several times slower.

Planes = tuple[slice, slice]  # These are some samples, and some of their channels.


def may_round(plan: Plan) -> bool:
    """Whether a convolution may round its factors. Those of cuDNN and Ascend do so by default."""
    if plan.device.type != "cpu":
        return True
    onednn = getattr(torch.backends.mkldnn, "conv", None)  # torch has had this since 2.9.
    return onednn is not None and onednn.fp32_precision not in ("none", "ieee")


def convolving(
    kernel: Callable[[Plan, Tensors, Backend | None], Tensors],
) -> Callable[[Plan, Tensors, Backend | None], tuple[Tensors, str]]:
    """Make the kernel a runner. Where convolutions may round, its name puts it under the vendor's rule."""

    def run(plan: Plan, inputs: Tensors, backend: Backend | None) -> tuple[Tensors, str]:
        with torch.no_grad(), plan.without_autocast():
            return kernel(plan, inputs, backend), f"vendor_{plan.kernel}" if may_round(plan) else plan.kernel

    return run


def some_planes(x: Tensor, cost: int, pieces: int) -> list[Planes]:
    """Chunks of whole planes, each of which needs memory for `cost` sums."""
    unit = LANES if x.shape[1] >= 2 * LANES else 1
    boxes = chunks(x, x.shape[:2], (1, unit), cost * unit, pieces=pieces)
    return [(slice(samples.start, samples.stop), slice(some.start, some.stop)) for samples, some in boxes]


def store(target: Tensor, result: Tensor, gain: float = 1) -> None:
    """It writes in the order of the target's memory, with no axis of size 1, to keep off Ascend's AI CPU."""
    if is_channels_last(target):
        target, result = target.movedim(1, 3).squeeze(), result.movedim(1, 3).squeeze()
    if gain == 1:
        target.copy_(result)
    else:
        torch.mul(result, gain, out=target)


class Resampler:
    """One resampling, for each chunk of a call. The chunks and a separable filter's passes share their weights."""

    def __init__(self, resampling: Resampling, f: Tensor | None, like: Tensor) -> None:
        dtype = precision(like)
        self._passes = resampling.passes(like.new_ones((1, 1), dtype=dtype) if f is None else f.to(dtype))
        if resampling.up == (1, 1):  # The pass down the columns is the faster one, so it gets the larger map.
            self._passes.reverse()
        self._weights: dict[tuple[bool, float], Tensor] = {}

    def __call__(self, x: Tensor) -> Tensor:
        """The result is in the precision of sums, and never shares the memory of `x`."""
        for each, taps in self._passes:
            is_vertical = taps.shape[1] == each.up[0] == each.down[0] == 1 and each.padding[:2] == (0, 0)
            if is_vertical and x.is_cpu and x.shape[3] >= _MANY_COLUMNS and not is_channels_last(x):
                x = self._columns_as_channels(each, taps, x)
            else:
                x = self._convolved(each, taps, x)
        return x

    def _columns_as_channels(self, each: Resampling, taps: Tensor, x: Tensor) -> Tensor:
        """Seen so, a plane is one row of a channels-last map, which oneDNN does not have to reorder."""
        batch, channels, height, width = x.shape
        rows = x.reshape(batch * channels, 1, height, width).movedim(3, 1)
        sideways = each._replace(up=each.up[::-1], down=each.down[::-1], padding=(*each.padding[2:], 0, 0))
        return self._convolved(sideways, taps.T, rows).movedim(1, 3).view(batch, channels, -1, width)

    def _convolved(self, each: Resampling, taps: Tensor, x: Tensor) -> Tensor:
        dtype = precision(x)
        sound = torch.float64 if _trips_onednn(each, x, taps) else dtype
        layout = torch.channels_last if x.is_cpu and is_channels_last(x) else torch.contiguous_format
        weight = self._weight(each, taps, channels=x.shape[1])
        x0, x1, y0, y1 = each.padding
        if x.is_cpu and layout == torch.contiguous_format and each.up == (1, 1) and min(x0, x1) > _ONEDNN_PADDING:
            x = padded(x, (x0, x1, 0, 0))
            each = each._replace(padding=(0, 0, y0, y1))
        return each.convolved(_vendor.canonical(x.to(sound), layout), weight.to(sound)).to(dtype)

    def _weight(self, each: Resampling, taps: Tensor, channels: int) -> Tensor:
        key = each.flips_weight, each.gain
        if key not in self._weights or len(self._weights[key]) < channels:
            rows = (taps if each.gain == 1 else taps * each.gain).flatten().expand(channels, -1)
            self._weights[key] = (rows.flip(1) if each.flips_weight else rows).contiguous()
        return self._weights[key][:channels].view(-1).view(channels, 1, *taps.shape)


def _trips_onednn(each: Resampling, x: Tensor, taps: Tensor) -> bool:
    """Its AVX-512 kernels get a map wrong that is strided along a width of 1. float64 does not go to them."""
    strided = each.up[0] > 1 or each.down[0] > 1
    return x.is_cpu and strided and 1 in (x.shape[3], each.output_shape(x.shape, taps.shape)[3])
