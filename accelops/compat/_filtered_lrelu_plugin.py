"""NVIDIA's `filtered_lrelu_plugin`. An absent tensor is an empty one. The parameters have mmcv's names for them.

Its caller never reads the signs, so they are ours. It gets a gradient of any order from another forward call, with the
filters swapped and with signs `si`. Pixel `[i, j]` of that call's fine map takes the slope of `si[i + sy, j + sx]`.
"""

from torch import Tensor

from ..ops import _filtered_lrelu, _signs
from ..ops._convolution import is_channels_last
from ..ops._filtered_lrelu import Options
from ..ops._fir import beside, padded, shape_of, taps_of
from ..ops._signs import Signs
from . import _native

__all__ = ["filtered_lrelu", "filtered_lrelu_act_"]


def filtered_lrelu(
    x: Tensor,
    fu: Tensor | None,
    fd: Tensor | None,
    b: Tensor,
    si: Tensor,
    up: int,
    down: int,
    px0: int,
    px1: int,
    py0: int,
    py1: int,
    sx: int,
    sy: int,
    gain: float,
    slope: float,
    clamp: float,
    flip_filters: bool,
    writeSigns: bool,
) -> tuple[Tensor, Tensor | None, int]:
    """The last result is 0, which says that there is a kernel for these arguments."""
    fu, fd, bias = beside(x, fu), beside(x, fd), _native.present(b)
    given = up, down, (px0, px1, py0, py1), gain, slope, clamp, bool(flip_filters)
    if si.numel() == 0 and not writeSigns:
        with _native.without_autocast(x):
            return _filtered_lrelu.filtered_lrelu(x, fu, fd, bias, *given), None, 0
    options = Options(*_filtered_lrelu.op.parse(*given, is_channels_last(x)))
    if si.numel() == 0:
        y, signs = _native.results("filtered_lrelu", (x, fu, fd, bias, None), options)
        return y, signs, 0
    if si.dim() != 5 or si.shape[:2] != x.shape[:2]:
        raise ValueError(f"si has shape {tuple(si.shape)}; pass the signs that an earlier call returned")
    gradient = _by_backward_kernel(x, fu, fd, bias, si, (sx, sy), options)
    if gradient is not None:
        return gradient, None, 0
    signs = _window(si, sx, sy, *options.fine_shape(x.shape, shape_of(fu), shape_of(fd))[2:])
    return _native.forward("filtered_lrelu", (x, fu, fd, bias, signs), options), None, 0


def filtered_lrelu_act_(
    x: Tensor, si: Tensor, sx: int, sy: int, gain: float, slope: float, clamp: float, writeSigns: bool
) -> Tensor | None:
    """The activation alone, in place."""
    absent = x.new_empty(0)
    y, signs, _ = filtered_lrelu(
        x, None, None, absent, si, 1, 1, 0, 0, 0, 0, sx, sy, gain, slope, clamp, False, writeSigns
    )
    x.copy_(y)
    return signs


def _by_backward_kernel(
    x: Tensor,
    fu: Tensor | None,
    fd: Tensor | None,
    b: Tensor | None,
    si: Tensor,
    offset: tuple[int, int],
    options: Options,
) -> Tensor | None:
    """The result, if the call is the transpose of one that has just these signs. Each odd order of gradient is."""
    shape, _ = _filtered_lrelu.output_shapes(x.shape, shape_of(fu), shape_of(fd), shape_of(b), None, options)
    assert shape is not None
    padding: list[int] = []
    for axis in 0, 1:
        first_taps, second_taps = taps_of(shape_of(fu))[axis], taps_of(shape_of(fd))[axis]
        if options.padding[2 * axis] + offset[axis] != first_taps - 1:
            return None
        fine = (x.shape[3 - axis] - 1) * options.up + first_taps
        before = offset[axis] + second_taps - 1
        padding += [before, fine + second_taps - 1 - shape[3 - axis] * options.down - before]
    transposed = options._replace(
        up=options.down,
        down=options.up,
        padding=(padding[0], padding[1], padding[2], padding[3]),
        gain=options.gain * options.up**2 / options.down**2,
        flip_filter=not options.flip_filter,
    )
    fine_shape = transposed.fine_shape(shape, shape_of(fd), shape_of(fu))
    if si.shape != _signs.shape_for(fine_shape[:3], fine_shape[3]):
        return None
    grad = x if b is None else (x + b[:, None, None]).to(x.dtype)
    tensors = x.new_zeros(()).expand(shape), fd, fu, None, None  # Backward reads only the shape of the first.
    return _native.backward("filtered_lrelu", grad, tensors, transposed, needs=(True, *[False] * 4), saved=[si])[0]


def _window(si: Tensor, sx: int, sy: int, height: int, width: int) -> Tensor:
    """The signs of that many pixels from row `sy` and column `sx` on. Outside `si` no bit is set."""
    if (sx, sy) == (0, 0) and si.shape[2:] == _signs.shape_for((height,), width):
        return si
    rows, columns = si.shape[2], si.shape[3] * _signs.GROUP
    sides = -sx, sx + width - columns, -sy, sy + height - rows
    return Signs(*[padded(mask, sides) for mask in Signs.unpacked(si, columns)]).packed()
