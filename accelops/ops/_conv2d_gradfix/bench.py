from functools import partial

from accelops.conv2d_gradfix import conv2d
from accelops.extend import Peer

from . import op, plain
from .cases import case

ROWS = [
    case("dense-3x3", (4, 64, 64, 64), 64, padding=1),
    case("dense-1x1", (4, 128, 64, 64), 128, 1),
    case("grouped-3x3", (4, 128, 32, 32), 128, padding=1, groups=4),
    case("upsampling", (4, 128, 32, 32), 64, stride=2, transposed=True),
]
op.benchmark(
    ROWS, [Peer("PyTorch", plain)], tiny=(case("tiny", (1, 4, 8, 8), 4, padding=1), partial(conv2d, padding=1))
)
