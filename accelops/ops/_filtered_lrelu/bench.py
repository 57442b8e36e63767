import math
from functools import partial

from torch import Tensor

from accelops.extend import Peer

from .._counted import a_few_planes
from .._peers import compiled
from . import Options, filtered_lrelu, in_steps, op
from .cases import RADIAL, case


def _composed(
    x: Tensor, fu: Tensor | None, fd: Tensor | None, b: Tensor | None, fixed_signs: Tensor | None, options: Options
) -> Tensor:
    return in_steps(x, fu, fd, b, fixed_signs, options)[0]


_row = partial(case, gain=math.sqrt(2), slope=0.2, clamp=256)
ROWS = [
    _row("t-up2", (1, 256, 150, 150)),
    _row("t-up4", (1, 81, 150, 150), (24,), up=4, padding=(-6, -9, -6, -9)),
    _row("r-up2", (1, 64, 276, 276), fd=RADIAL, padding=(11, 10, 11, 10)),
]
PEERS = [Peer("composed", _composed), Peer("compiled composed", compiled(_composed))]
_TINY = _row("tiny", (1, 4, 8, 8), (4,), (3,), padding=2, clamp=1)
op.benchmark(ROWS, PEERS, tiny=(_TINY, partial(filtered_lrelu, up=2, down=2, padding=2, clamp=1)))
op.suite.count_only(a_few_planes)
