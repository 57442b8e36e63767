from functools import partial
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

from accelops.extend import Peer

from .._peers import compiled, extension
from . import Options, dynamic_conv1d, op
from .cases import ROWS, case


def _banded_bmm(input: Tensor, weight: Tensor, options: Options) -> Tensor:
    steps, batch, heads, taps = weight.shape
    bands = weight.new_zeros(batch * heads, steps, steps + taps - 1)
    diagonals = bands.as_strided((batch * heads, steps, taps), (bands.stride(0), steps + taps, 1))
    diagonals.copy_(weight.flatten(1, 2).transpose(0, 1))
    sequences = input.reshape(steps, batch * heads, -1).transpose(0, 1)
    return (bands.narrow(2, options.padding_l, steps) @ sequences).transpose(0, 1).reshape(input.shape)


def _shifted_sums(input: Tensor, weight: Tensor, options: Options) -> Tensor:
    steps, _, heads, taps = weight.shape
    padded = F.pad(input, (0, 0, 0, 0, options.padding_l, taps - 1 - options.padding_l)).unflatten(2, (heads, -1))
    terms = [weight[..., k, None] * padded[k : k + steps] for k in range(taps)]
    return torch.flatten(sum(terms[1:], terms[0]), 2)


def _fairseq(input: Tensor, weight: Tensor, options: Options) -> Tensor:
    """With the transposes that its layer makes: the kernel has time last."""
    module = import_module("dynamicconv_cuda")
    return extension(
        lambda *inputs: module.forward(*inputs, options.padding_l)[0],
        lambda grad, *inputs: module.backward(grad, options.padding_l, *inputs),
        input.movedim(0, -1),
        weight.movedim(0, -1),
    ).movedim(-1, 0)


PEERS = [
    Peer("banded bmm", _banded_bmm),
    Peer("compiled banded bmm", compiled(_banded_bmm)),
    Peer("compiled shifted sums", compiled(_shifted_sums)),
    Peer("fairseq", _fairseq, requires="dynamicconv_cuda"),
]
op.benchmark(ROWS, PEERS, tiny=(case("tiny", (8, 1, 32, 8), 3), partial(dynamic_conv1d, padding_l=2)))
