from functools import cache, partial
from importlib import import_module

import torch
from torch import Tensor

from accelops.extend import Peer

from .._peers import compiled
from . import Options, conv2d, depthwise_conv2d, op
from .cases import MOBILE, case

_REPLKNET = "depthwise_conv2d_implicit_gemm"


@cache
def _implicit_gemm_layer(channels: int, kernel: int) -> torch.nn.Module:
    layer: torch.nn.Module = import_module(_REPLKNET).DepthWiseConv2dImplicitGEMM(channels, kernel)
    return layer


def _implicit_gemm(input: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    channels, _, kernel, _ = weight.shape
    if options[:2] != ((1, 1), (kernel // 2,) * 2):
        raise NotImplementedError("it only keeps the size of the map")
    layer = _implicit_gemm_layer(channels, kernel)
    output: Tensor = torch.func.functional_call(layer, {"weight": weight}, input.contiguous())
    return output if bias is None else output + bias[:, None, None]


ROWS = [
    *(
        case(name, extent, bias=False, stride=stride, padding=padding).replace(family="depthwise 3x3")
        for name, (extent, stride, padding) in MOBILE.items()
    ),
    case("convnext-nhwc", (8, 96, 56, 56), 7, padding=3, layout="permuted").replace(family="depthwise 7x7"),
    case("replknet", (4, 128, 56, 56), 31, bias=False, padding=15).replace(family="depthwise 31x31"),
]
PEERS = [
    Peer("F.conv2d", conv2d),
    Peer("compiled F.conv2d", compiled(conv2d)),
    Peer("RepLKNet", _implicit_gemm, _REPLKNET),
]
op.benchmark(ROWS, PEERS, tiny=(case("tiny", (1, 4, 8, 8), padding=1), partial(depthwise_conv2d, stride=1, padding=1)))
