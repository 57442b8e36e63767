"""Upsampling, the activation and downsampling, on some planes at a time, so that the fine map is never whole.

The gains are positive, so they pass through the activation. They are usually applied as the result is stored, which
saves a pass over the fine map, and the clamp is scaled to match.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from accelops.extend import Backend, Plan, Tensors, ceil_div

from .._boxes import boxed, precision
from .._convolution import is_channels_last
from .._fir import Resampling, shape_of
from .._resampler import Planes, Resampler, convolving, may_round, some_planes, store
from .._sign_bits import SignReader, SignWriter, activate
from .._signs import Leaky
from . import Options, op

# These are the most chunks that keep a call within 40 launches forward and 60 backward.
_PIECES_INFERENCE, _PIECES_WITH_SIGNS, _PIECES_BACKWARD = 4, 2, 3
_FINE_MAPS = 4  # A chunk's temporaries take as much memory as this many copies of its part of the fine map.


class _Stages:
    """The three stages of a call, and the `gain` that they leave to the end."""

    def __init__(self, x: Tensor, fu: Tensor | None, fd: Tensor | None, options: Options) -> None:
        self.x, self.fu, self.fd = x, fu, fd
        gain = options.gain * options.up**2
        self.gain = gain if _can_wait(gain) else 1.0
        self.upsampling = options.upsampling(x.shape, shape_of(fu), shape_of(fd))._replace(gain=1)
        clamp = None if options.clamp is None else options.clamp / self.gain
        self.leaky = Leaky(options.slope, gain=gain / self.gain, clamp=clamp)
        self.downsampling = options.downsampling
        self.fine_shape = self.upsampling.output_shape(x.shape, shape_of(fu))

    def chunks(self, pieces: int) -> list[Planes]:
        pixels = max(self.fine_shape[2] * self.fine_shape[3], self.x.shape[2:].numel())
        return some_planes(self.x, _FINE_MAPS * pixels, pieces)


def _can_wait(gain: float) -> bool:
    """The clamp is then divided by it. It could overflow below 1, and a gain such as 9 would make it inexact."""
    mantissa, _ = math.frexp(gain)
    return gain >= 1 and (mantissa == 0.5 or not (mantissa * 2**24).is_integer())


@op.runner("portable")
@convolving
def _run(plan: Plan, inputs: Tensors, backend: Backend | None) -> Tensors:
    outputs = plan.allocate()
    x, fu, fd, b, fixed_signs = inputs[plan.backward : plan.backward + 5]
    assert x is not None
    stages = _Stages(x, fu, fd, plan.options)
    if plan.backward:
        grad = inputs[0]
        signs = inputs[-1] if fixed_signs is None else fixed_signs
        assert grad is not None
        assert signs is not None
        _backward(stages, grad, signs, grad_x=outputs[0], grad_b=outputs[3])
        return outputs
    y, signs = outputs
    assert y is not None
    b = None if b is None else b.to(plan.precision)[:, None, None]
    if fixed_signs is not None:
        _with_fixed_signs(stages, b, fixed_signs, y)
    elif signs is not None:
        _writing_signs(stages, _unrounded_upsampler(stages, plan, backend), b, y, signs)
    else:
        _inference(stages, b, y)
    return outputs


def _inference(stages: _Stages, b: Tensor | None, y: Tensor) -> None:
    x = stages.x
    up, down = Resampler(stages.upsampling, stages.fu, x), Resampler(stages.downsampling, stages.fd, x)
    for box in stages.chunks(_PIECES_INFERENCE):
        fine = up(x[box] if b is None else x[box] + b[box[1]])
        fine = activate(fine, stages.leaky, inplace=fine.is_contiguous() or is_channels_last(fine))
        store(y[box], down(fine), stages.gain)
        del fine


def _writing_signs(stages: _Stages, up: Callable[[Tensor], Tensor], b: Tensor | None, y: Tensor, signs: Tensor) -> None:
    down = Resampler(stages.downsampling, stages.fd, stages.x)
    writer = SignWriter(stages.leaky, stages.x)
    for box in stages.chunks(_PIECES_WITH_SIGNS):
        fine = up(_planes(stages.x, b, box))
        fine = writer.activate(fine, signs[box], inplace=fine.is_contiguous())
        store(y[box], down(fine), stages.gain)
        del fine


def _with_fixed_signs(stages: _Stages, b: Tensor | None, signs: Tensor, y: Tensor) -> None:
    x = stages.x
    up, down = Resampler(stages.upsampling, stages.fu, x), Resampler(stages.downsampling, stages.fd, x)
    reader = SignReader(stages.leaky, x)
    for box in stages.chunks(_PIECES_WITH_SIGNS):
        store(y[box], down(_times_derivative(reader, up(_planes(x, b, box)), signs[box])), stages.gain)


def _backward(stages: _Stages, grad: Tensor, signs: Tensor, grad_x: Tensor | None, grad_b: Tensor | None) -> None:
    to_fine = Resampler(stages.downsampling.transposed(stages.fine_shape, shape_of(stages.fd)), stages.fd, grad)
    to_input = Resampler(stages.upsampling.transposed(stages.x.shape, shape_of(stages.fu)), stages.fu, grad)
    reader = SignReader(stages.leaky, grad)
    sums = grad.new_empty(grad.shape[:2], dtype=precision(grad))
    for box in stages.chunks(_PIECES_BACKWARD):
        result = to_input(_times_derivative(reader, to_fine(_planes(grad, None, box)), signs[box]))
        if grad_x is not None:
            store(grad_x[box], result, stages.gain)
        if grad_b is not None:
            torch.sum(result, (2, 3), out=sums[box])
        del result
    if grad_b is not None:
        torch.mul(sums.sum(0), stages.gain, out=grad_b)


def _planes(x: Tensor, b: Tensor | None, box: Planes) -> Tensor:
    """A chunk with its bias. It is NCHW, as the signs are."""
    x = x[box]
    if b is None:
        return x.to(precision(x), memory_format=torch.contiguous_format).contiguous()
    return torch.add(x, b[box[1]], out=b.new_empty(x.shape))


def _times_derivative(reader: SignReader, fine: Tensor, signs: Tensor) -> Tensor:
    return reader.times_derivative(fine, signs, out=fine if fine.is_contiguous() else fine.new_empty(fine.shape))


def _unrounded_upsampler(stages: _Stages, plan: Plan, backend: Backend | None) -> Callable[[Tensor], Tensor]:
    """A rounded factor would change the sign of some fine pixels, and with it their whole gradient.

    So this takes the fastest way that keeps all of float32: convolutions, or else matmuls, or else the definition.
    """
    upsampling, f = stages.upsampling, stages.fu
    if not may_round(plan):
        return Resampler(upsampling, f, stages.x)
    f = None if f is None else f.to(plan.precision)
    has_exact_matmul = backend is not None and not backend.rounds_products(plan.device)
    if f is None or f.dim() == 2 or len(f) % upsampling.up[0] or not has_exact_matmul:
        return partial(upsampling.by_taps, f=f)
    phases = f.reshape(-1, upsampling.up[0]).flip(1 if upsampling.flip_filter else 0).T
    return partial(_by_phases, upsampling, phases)


def _by_phases(upsampling: Resampling, phases: Tensor, x: Tensor) -> Tensor:
    """Along each axis, a window of pixels gives `up` fine ones, each by its own row of `phases`.

    A banded matrix would save the copy of the windows. But its zeros would spread a NaN, which sets no bit, so that
    gradients would be finite and wrong.
    """
    up, taps = phases.shape
    x0, _, y0, _ = upsampling.padding
    _, _, height, width = upsampling.output_shape(x.shape, (phases.numel(),))
    reads, kept = [], []
    for before, size in (y0, height), (x0, width):
        first, skipped = divmod(up - 1 - before, up)
        reads.append(range(first, first + ceil_div(skipped + size, up) + taps - 1))
        kept.append(slice(skipped, skipped + size))
    x = boxed(x, (None, None, *reads))
    for some in reversed(kept):  # Each turn upsamples the last axis, and makes it the one before.
        batch, channels, length, _ = x.shape
        windows = x.mT.unfold(2, taps, 1).mT.reshape(-1, taps, length)
        x = torch.bmm(phases.expand(len(windows), up, taps), windows).view(batch, channels, -1, length)[:, :, some]
    return x
