"""mmcv 2's `upfirdn2d`, `bias_act` and `filtered_lrelu`, which are NVIDIA's with other names for the parameters.

They call `mmcv._ext` only for CUDA tensors. With `use_custom_op=False` they stay mmcv's reference.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from types import ModuleType
from typing import get_args

from torch import Tensor

from ...extend import IntOrPair
from ...ops._bias_act.activations import Name
from ...ops._upfirdn2d import upfirdn2d
from .. import _native
from .._stand_in import is_ours
from . import _nvidia, _wrappers
from ._wrappers import USUAL_GAIN, Ours, says_cpu


def amend(module: ModuleType) -> None:
    """A full mmcv, which has its own `_ext`, is left alone."""
    name = module.__name__.rpartition(".")[2]
    if is_ours(module.ext_module) and _wrappers.takes_the_calls_of(getattr(module, name), _OURS[name]):
        _wrappers.replace(module, name, _OURS[name])


def _upfirdn2d(
    input: Tensor,
    filter: Tensor | None,
    up: IntOrPair = 1,
    down: IntOrPair = 1,
    padding: int | Sequence[int] = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor | None:
    """On the CPU the original is a convolution, which autocast lowers, as it does ours."""
    if not use_custom_op:
        return None
    with nullcontext() if says_cpu(input) else _native.without_autocast(input):
        return upfirdn2d(input, filter, up, down, padding, bool(flip_filter), gain)


def _bias_act(
    input: Tensor,
    bias: Tensor | None = None,
    dim: int = 1,
    act: Name = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
    use_custom_op: bool = True,
) -> Tensor | None:
    if not use_custom_op or act not in get_args(Name):
        return None
    return _nvidia.our_bias_act(input, bias, dim, act, alpha, gain, clamp)


def _filtered_lrelu(
    input: Tensor,
    filter_up: Tensor | None = None,
    filter_down: Tensor | None = None,
    bias: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: int | Sequence[int] = 0,
    gain: float = USUAL_GAIN,
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
    use_custom_op: bool = True,
) -> Tensor | None:
    if not use_custom_op:
        return None
    options = up, down, padding, gain, slope, clamp, flip_filter
    return _nvidia.our_filtered_lrelu(input, filter_up, filter_down, bias, *options)


_OURS: dict[str, Ours] = {"upfirdn2d": _upfirdn2d, "bias_act": _bias_act, "filtered_lrelu": _filtered_lrelu}
