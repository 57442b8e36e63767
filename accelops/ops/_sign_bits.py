"""The portable kernels' leaky ReLU, which writes and reads the bits of `_signs.py` in a few large calls.

Ascend runs `&` of bytes on its AI CPU, so an accelerator's masks are floats. A product with the bits' place values
packs one, exactly even where factors are rounded. The CPU packs 8 bools at once as an integer. On every device, a table
with a row of floats for each byte unpacks the bits.

A model's clamp is a safeguard that is seldom reached. Where the CPU sees that, it skips the clamp's bits.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import ceil_div

from ._boxes import precision
from ._signs import GROUP, Leaky

_NEGATIVE, _CLAMPED = 0, 1  # These are the places of a group's two bytes.
_GATHERS_BITS = 0x0102_0408_1020_4080  # Times this, the lowest bits of 8 bytes meet in the last one.


def _place_values(like: Tensor) -> Tensor:
    """They are made on the device, whose powers need not be exact."""
    return torch.arange(GROUP, dtype=precision(like), device=like.device).exp2_().round_()


def _stays_within(t: Tensor, limit: float) -> bool:
    """Only the CPU can tell without waiting. The limit is yet to be rounded to the dtype, so this keeps a margin."""
    return t.is_cpu and all(abs(end.tolist()) < 0.999 * limit for end in t.aminmax())  # type: ignore[arg-type]


def activate(t: Tensor, leaky: Leaky, inplace: bool = True) -> Tensor:
    """The result alone."""
    t = _unclamped(t, leaky, inplace)
    return t if leaky.clamp is None else t.clamp_(-leaky.clamp, leaky.clamp)


def _unclamped(t: Tensor, leaky: Leaky, inplace: bool) -> Tensor:
    if leaky.slope == 0:
        t = F.relu(t, inplace)
    elif leaky.slope != 1 or not inplace:
        t = F.leaky_relu(t, leaky.slope, inplace)
    return t if leaky.gain == 1 else t.mul_(leaky.gain)


class SignWriter:
    """It activates the chunks of one call, and writes their bits. They share the memory for a mask."""

    def __init__(self, leaky: Leaky, like: Tensor) -> None:
        self._leaky = leaky
        self._places = None if like.is_cpu else _place_values(like)
        self._rows = like.new_empty((0, 0), dtype=torch.bool if like.is_cpu else precision(like))
        self._length = 0

    def activate(self, t: Tensor, signs: Tensor, inplace: bool = True) -> Tensor:
        """`signs` is for the rows of `t`."""
        groups, mask = self._mask_for(t)
        packed = signs if t.is_cpu else t.new_empty(signs.shape)
        torch.le(t, 0, out=mask)
        self._pack(groups, packed[..., _NEGATIVE])
        t = _unclamped(t, self._leaky, inplace)
        limit = self._leaky.clamp
        if limit is None or _stays_within(t, limit):
            packed[..., _CLAMPED].zero_()
        else:
            torch.ge(t.abs(), limit, out=mask)
            self._pack(groups, packed[..., _CLAMPED])
            t.clamp_(-limit, limit)
        if packed is not signs:
            signs.copy_(packed)
        return t

    def _mask_for(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """One buffer as groups, and in the shape of `t`. Zeros fill up the last group of each row."""
        count, length = t.shape[:-1].numel(), t.shape[-1]
        if length != self._length or count > len(self._rows):
            allocate = self._rows.new_zeros if length % GROUP else self._rows.new_empty
            self._rows = allocate((count, ceil_div(length, GROUP) * GROUP))
            self._length = length
        rows = self._rows[:count]
        return rows.view(-1, GROUP), rows[:, :length].view(t.shape)

    def _pack(self, groups: Tensor, out: Tensor) -> None:
        if self._places is None:
            products = groups.view(torch.int64) * _GATHERS_BITS
            out.copy_(products.view(torch.uint8)[:, -1].view(out.shape))
        else:
            torch.mv(groups, self._places, out=out.view(-1))


class SignReader:
    """It multiplies the chunks of one call by the derivative that their bits stand for."""

    def __init__(self, leaky: Leaky, like: Tensor) -> None:
        self._slope = leaky.slope
        places = _place_values(like)
        is_clear = (torch.arange(2**GROUP, dtype=torch.int32, device=like.device)[:, None] & places.int()) == 0
        self._ones_where_clear = is_clear.to(places.dtype)
        self._slopes = places.new_full(is_clear.shape, leaky.slope * leaky.gain).masked_fill_(is_clear, leaky.gain)

    def times_derivative(self, change: Tensor, signs: Tensor, out: Tensor) -> Tensor:
        """`signs` is for the rows of `change`, which may be `out` itself."""
        negative, clamped = signs.movedim(-1, 0).to(torch.int32, memory_format=torch.contiguous_format)
        torch.mul(change, _looked_up(self._slopes, negative, out), out=out)
        if self._slope == 0:
            self._zero_where_set(negative, out)
        if not out.is_cpu or clamped.max().tolist():
            self._zero_where_set(clamped, out)
        return out

    def _zero_where_set(self, groups: Tensor, t: Tensor) -> None:
        """Unlike a product, this gives zero for a NaN too. Unlike `where`, it is vectorised on the CPU."""
        kept = _looked_up(self._ones_where_clear, groups, t)
        torch.ops.aten.hardtanh_backward.grad_input(t, kept, 0.5, 1.5, grad_input=t)


def _looked_up(table: Tensor, groups: Tensor, like: Tensor) -> Tensor:
    """The table's rows for these bytes, in the shape of `like`."""
    return table.index_select(0, groups.flatten()).view(*like.shape[:-1], -1)[..., : like.shape[-1]]
