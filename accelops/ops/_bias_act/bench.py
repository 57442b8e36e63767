import math
from functools import partial

from torch import Tensor

from accelops.extend import Peer

from .._peers import compiled
from . import Options, bias_act, in_steps, op
from .cases import case


def _elementwise(x: Tensor, b: Tensor | None, fixed_signs: Tensor | None, options: Options) -> Tensor:
    return in_steps(x, b, fixed_signs, options)[0]


_row = partial(case, alpha=0.2, gain=math.sqrt(2), clamp=256)
ROWS = [_row("wide", (4, 64, 256, 256)), _row("deep-nhwc", (4, 512, 64, 64), layout="permuted")]
PEERS = [Peer("elementwise calls", _elementwise), Peer("compiled elementwise calls", compiled(_elementwise))]
op.benchmark(ROWS, PEERS, tiny=(_row("tiny", (1, 4, 8, 8), clamp=1), partial(bias_act, act="lrelu", clamp=1)))
