from importlib import import_module

from torch import Tensor

from accelops.extend import Peer

from .._dcnv3 import Options
from .._dcnv3.bench import PEERS, TINY
from .._dcnv3.cases import ACCELERATOR_ROWS, ROWS
from . import dcnv4, op, unpacked
from .cases import packed


def _unpacking(peer: Peer) -> Peer:
    return Peer(peer.name, lambda input, both, options: peer.run(input, *unpacked(both, options), options))


def _original(input: Tensor, offset_mask: Tensor, options: Options) -> Tensor:
    sizes = [*options.kernel_size, *options.stride, *options.padding, *options.dilation]
    rest = options.groups, input.shape[3] // options.groups, options.offset_scale, 256, int(options.remove_center)
    output: Tensor = import_module("DCNv4").DCNv4Function.apply(
        input.contiguous(), offset_mask.contiguous(), *sizes, *rest
    )
    return output


op.benchmark(
    rows=map(packed, [*ROWS, *ACCELERATOR_ROWS]),
    peers=[*map(_unpacking, PEERS), Peer("DCNv4", _original, requires="DCNv4")],
    tiny=(packed(TINY, padded=False), dcnv4),
    gathers=True,
)
