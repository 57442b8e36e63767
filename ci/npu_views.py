"""Which writes through a view an Ascend A2 or A3 keeps on its AI core. The others run on its slow AI CPU.

An operator there computes a dense result, and then copies it into the view that it was told to write. The rule for that
copy is from CANN's ops-math: `ViewCopy` in `contiguous.cpp`, and `IsAiCoreSupport` in `view_copy.cpp`. CANN has two
more special cases with three axes, which are left out here. Reads through a view always stay on the AI core.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

_MOST_LEVELS = 4
_LONG_RUN = 32  # elements


def stays_on_the_core(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """A view may be dense in any order of its axes, or be evenly spaced runs of neighbouring elements.

    Long runs may also be spaced on two or three levels, as the rows of a box are. An axis of size 1 counts like any
    other, so one with an odd stride adds a level.
    """
    axes = list(zip(strides, shape, strict=True))
    if 0 in shape or len(_levels(sorted(axis for axis in axes if axis[1] > 1))) == 1:
        return True
    (_, run), *spacings = _levels(axes[::-1])
    if any(stride < run for stride, _ in spacings):
        return False
    return len(spacings) == 1 or (len(spacings) < _MOST_LEVELS and run >= _LONG_RUN)


def _levels(axes: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Strides and sizes, innermost first, with each axis joined to the one that it continues. The first is the run."""
    levels = [(1, 1)]
    for stride, size in axes:
        inner_stride, inner_size = levels[-1]
        if stride == inner_stride * inner_size:
            levels[-1] = inner_stride, inner_size * size
        else:
            levels.append((stride, size))
    return levels


def slow_writes(op: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> list[str]:
    """The views that this ATen call would write on the AI CPU, in place or as `out=`."""
    parameters = op._schema.arguments
    given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | dict(kwargs)
    written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    return [
        f"it writes {tuple(view.shape)} with strides {view.stride()} on the AI CPU"
        for view in tree_leaves(written)
        if isinstance(view, Tensor) and not stays_on_the_core(view.shape, view.stride())
    ]
