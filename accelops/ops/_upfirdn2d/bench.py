from torch import Tensor

from accelops.extend import Peer

from .._counted import a_few_planes
from .._peers import compiled
from . import Options, by_convolution, op, upfirdn2d
from .cases import case


def _convolutions(x: Tensor, f: Tensor | None, options: Options) -> Tensor:
    """Where it needs no copy, all planes are the channels of one image. That is quicker if there are few channels."""
    if not x.is_contiguous():
        return by_convolution(x, f, options)
    output = by_convolution(x.view(1, -1, *x.shape[2:]), f, options)
    return output.reshape(*x.shape[:2], *output.shape[2:])


def _tiny(x: Tensor, f: Tensor | None = None) -> Tensor:
    return upfirdn2d(x, f, up=2, padding=2)


ROWS = [
    case("blur", (4, 64, 257, 257), padding=1),
    case("up", (4, 64, 128, 128), up=2, padding=(2, 1, 2, 1)),
    case("down", (4, 64, 256, 256), down=2, padding=1),
    case("augment", (8, 3, 512, 512), (12,), up=2, padding=(6, 5, 6, 5)),
]
PEERS = [Peer("convolutions", _convolutions), Peer("compiled convolutions", compiled(_convolutions))]
op.benchmark(ROWS, PEERS, tiny=(case("tiny", (1, 4, 8, 8), up=2, padding=2), _tiny))
op.suite.count_only(a_few_planes)
