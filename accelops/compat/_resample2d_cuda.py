"""FlowNet2's `resample2d_cuda`: backward warping that repeats the border. It is DCNv3 with one tap, kept on the map."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..extend import sum_dtype
from ..ops._dcnv3 import Options, op
from . import _native

__all__ = ["backward", "forward"]
_ONE_TAP = tuple(Options(kernel_size=(1, 1), padding=(0, 0)))


class _Call(NamedTuple):
    operands: tuple[Tensor, Tensor, Tensor]
    moves: list[Tensor]  # Along x and y. Where one is false, the tap rests on the border, whatever the flow does.


def _padded(tensor: Tensor, size: Sequence[int]) -> Tensor:
    """The operator has one size for its input and its offsets."""
    margins = 0, size[1] - tensor.shape[3], 0, size[0] - tensor.shape[2]
    return F.pad(tensor, margins) if any(margins) else tensor


def _channels_first(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor[:, : like.shape[2], : like.shape[3]].permute(0, 3, 1, 2)


def _translate(input: Tensor, flow: Tensor, kernel_size: int) -> _Call:
    if kernel_size != 1:
        raise NotImplementedError(
            f"kernel_size is {kernel_size}, but accelops' resample2d_cuda has only 1; pass 1, since the original reads "
            "out of bounds with any other"
        )
    if input.dim() != 4:
        raise ValueError(f"input1 has shape {tuple(input.shape)}; pass (N, C, H, W)")
    if flow.dim() != 4 or flow.shape[:2] != (input.shape[0], 2):
        raise ValueError(f"input2 has shape {tuple(flow.shape)}; pass a flow ({input.shape[0]}, 2, H, W)")
    size = max(input.shape[2], flow.shape[2]), max(input.shape[3], flow.shape[3])
    flow = _padded(flow.to(sum_dtype(input.dtype)), size)
    rows, columns = (torch.arange(side, device=flow.device, dtype=flow.dtype) for side in size)
    offsets, moves = [], []
    for along, anchors, side in (flow[:, 0], columns, input.shape[3]), (flow[:, 1], rows[:, None], input.shape[2]):
        to_first, to_last = -anchors, side - 1 - anchors
        moves.append((along >= to_first) & (along < to_last))
        offsets.append(torch.where(moves[-1], along, along.detach().clamp(to_first, to_last)))
    offset = torch.stack(offsets, 1).permute(0, 2, 3, 1)
    mask = offset.new_ones(*offset.shape[:3], 1)
    return _Call((_padded(input, size).permute(0, 2, 3, 1), offset, mask), moves)


def resample2d(input1: Tensor, input2: Tensor, kernel_size: int = 1, bilinear: bool = True) -> Tensor:
    """The whole function, with gradients. As in the original, those of the nearest pixel are the bilinear ones."""
    (input, offset, mask), _ = _translate(input1, input2, kernel_size)
    with _native.without_autocast(input):
        output = op(input, offset, mask, _ONE_TAP)
        if not bilinear:
            output = op(input, (offset + 0.5).floor(), mask, _ONE_TAP).detach() + (output - output.detach())
    return _channels_first(output, input2).clone(memory_format=torch.contiguous_format)


def forward(input1: Tensor, input2: Tensor, output: Tensor, kernel_size: int = 1, bilinear: bool = True) -> int:
    _native.fill([output], [resample2d(input1, input2, kernel_size, bilinear)])
    return 1


def backward(
    input1: Tensor,
    input2: Tensor,
    grad_output: Tensor,
    grad_input1: Tensor,
    grad_input2: Tensor,
    kernel_size: int = 1,
    bilinear: bool = True,
) -> int:
    operands, moves = _translate(input1, input2, kernel_size)
    grad = _padded(grad_output, moves[0].shape[1:]).permute(0, 2, 3, 1)
    grad_input, grad_offset, _ = _native.backward("dcnv3", grad, operands, _ONE_TAP, needs=(True, True, False))
    grad_flow = torch.where(torch.stack(moves, 3), grad_offset, 0)
    grads = _channels_first(grad_input, input1), _channels_first(grad_flow, input2)
    _native.fill([grad_input1, grad_input2], grads)
    return 1
