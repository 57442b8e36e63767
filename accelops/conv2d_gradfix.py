"""Convolutions whose gradients of every order are first-order convolutions. They replace StyleGAN's module."""

import contextlib as _contextlib
import threading as _threading
from collections.abc import Iterator as _Iterator

import torch as _torch

from ._aten_node import directly as _directly
from ._core.capture import is_captured as _is_captured
from .extend import IntOrPair as _IntOrPair
from .ops._conv2d_gradfix import op as _op
from .ops._convolution import convolve as _convolve

__all__ = ["conv2d", "conv_transpose2d", "enabled", "no_weight_gradients", "weight_gradients_disabled"]

enabled = True  # False gives plain PyTorch
weight_gradients_disabled = False  # for the whole process, and read when backward runs: autograd has its own threads

_lock = _threading.Lock()
_open_blocks = 0  # of `no_weight_gradients`, in all threads
_outside_blocks = False  # the flag as it was before the first of them


def conv2d(
    input: _torch.Tensor,
    weight: _torch.Tensor,
    bias: _torch.Tensor | None = None,
    stride: _IntOrPair = 1,
    padding: _IntOrPair | str = 0,
    dilation: _IntOrPair = 1,
    groups: int = 1,
) -> _torch.Tensor:
    """`F.conv2d`, with the same arguments and results."""
    arguments = stride, padding, dilation, groups, False, 0
    if enabled and (output := _directly(input, weight, bias, arguments)) is not None:
        return output
    if not enabled or _is_captured(input):
        return _torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
    return _convolve(_op, input, weight, bias, stride, padding, dilation, arguments[3:])


def conv_transpose2d(
    input: _torch.Tensor,
    weight: _torch.Tensor,
    bias: _torch.Tensor | None = None,
    stride: _IntOrPair = 1,
    padding: _IntOrPair = 0,
    output_padding: _IntOrPair = 0,
    groups: int = 1,
    dilation: _IntOrPair = 1,
) -> _torch.Tensor:
    """`F.conv_transpose2d`, with the same arguments and results."""
    arguments = stride, padding, dilation, groups, True, output_padding
    if enabled and (output := _directly(input, weight, bias, arguments)) is not None:
        return output
    if not enabled or _is_captured(input):
        return _torch.conv_transpose2d(input, weight, bias, stride, padding, output_padding, groups, dilation)
    if isinstance(padding, str):
        raise TypeError(f"padding is {padding!r}; pass an int or an (h, w) pair to a transposed convolution")
    return _convolve(_op, input, weight, bias, stride, padding, dilation, arguments[3:])


@_contextlib.contextmanager
def no_weight_gradients(disable: bool = True) -> _Iterator[None]:
    """A backward pass inside this block skips the weights' gradients. The graph that it creates still reaches them.

    It holds for the whole process, until the last such block of any thread has ended.

    >>> images, weight = torch.randn(1, 3, 8, 8, requires_grad=True), torch.randn(4, 3, 3, 3, requires_grad=True)
    >>> with no_weight_gradients():
    ...     (grad,) = torch.autograd.grad(conv2d(images, weight).sum(), images, create_graph=True)
    >>> grad.square().sum().backward()
    >>> weight.grad.shape
    torch.Size([4, 3, 3, 3])
    """
    global weight_gradients_disabled, _open_blocks, _outside_blocks
    if not disable:
        yield
        return
    with _lock:
        if not _open_blocks:
            _outside_blocks = weight_gradients_disabled
        _open_blocks += 1
        weight_gradients_disabled = True
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                weight_gradients_disabled = _outside_blocks
