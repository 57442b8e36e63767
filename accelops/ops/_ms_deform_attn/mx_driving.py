"""Deformable attention by the fused kernels of mx_driving, Ascend's package of operators for its A2 chips.

They get float32 throughout. They take one dtype, to which the locations must not be rounded, and they would widen a
half type themselves.
"""

import math
import sys
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from accelops.extend import Plan, Tensors

from . import Options, fit, op, spoiled

_DEPTH_UNIT, _MOST_DEPTH, _MOST_HEADS, _MOST_POINTS = 8, 256, 8, 64
_MOST_ELEMENTS = 2**31 - 1
_BEFORE, _PAST = -2.0, 3.0  # These locations are outside any level.


@cache
def _library() -> ModuleType:
    """The package's compiled module alone. Importing the package would redirect all of `torch.cuda` to the NPU."""
    name = "mx_driving._C"
    if name in sys.modules:
        return sys.modules[name]
    package = find_spec("mx_driving")
    folders = list(package.submodule_search_locations or ()) if package else []
    spec = PathFinder.find_spec(name, folders)
    if spec is None or spec.loader is None:
        raise ImportError("mx_driving has no compiled module for this Python; install it again")
    library = module_from_spec(spec)
    sys.modules.pop(name, None)  # With it there, a later `import mx_driving` would not get its attribute `_C`.
    spec.loader.exec_module(library)
    library._init_op_api_so_path(f"{folders[0]}/packages/vendors/customize/op_api/lib/libcust_opapi.so")
    return library


def _within_limits(plan: Plan) -> bool:
    """The vendor sums the value's gradient by atomics, in no fixed order."""
    value = plan.inputs[1 if plan.backward else 0]
    assert value is not None
    _, _, heads, depth = value.shape
    points = plan.options.points_per_level
    return (
        depth % _DEPTH_UNIT == 0
        and depth <= _MOST_DEPTH
        and heads <= _MOST_HEADS
        and len(set(points)) == 1
        and sum(points) <= _MOST_POINTS
        and all(math.prod(spec.shape) <= _MOST_ELEMENTS for spec in (*plan.inputs, *plan.outputs) if spec)
        and not (plan.backward and plan.needs[0] and torch.are_deterministic_algorithms_enabled())
    )


class _Arguments(NamedTuple):
    value: Tensor
    shapes: Tensor
    starts: Tensor
    locations: Tensor
    weights: Tensor


def _arguments(
    value: Tensor, locations: Tensor, weights: Tensor, shapes: Tensor | None, options: Options
) -> tuple[_Arguments, Tensor | None]:
    """With whether a tensor's sizes are the value's. If they are not, each level is the value's first pixel."""
    if shapes is None:  # They are filled in, since a copy from the host would wait.
        fits = None
        sizes = torch.cat([torch.full((1,), side, device=value.device) for side in options.spatial_shapes]).view(-1, 2)
    else:
        fits = fit(shapes, value.shape[1])
        sizes = shapes.where(fits, 1)
    areas = sizes[:, 0] * sizes[:, 1]
    starts = areas.cumsum(0) - areas
    locations = locations.float().unflatten(3, (len(sizes), -1))
    counts = locations * sizes.flip(1)[:, None].float() - 0.5 > -1
    arguments = _Arguments(
        value=value.float().contiguous(),
        shapes=sizes.int().contiguous(),
        starts=(starts if fits is None else starts * fits).int(),
        # A point that does not count is moved far outside, whatever the vendor would make of an edge or of a NaN.
        locations=locations.where(counts, _BEFORE).clamp(max=_PAST).contiguous(),
        weights=weights.float().unflatten(3, (len(sizes), -1)).contiguous(),
    )
    return arguments, fits


@op.kernel("mx_driving", when=_within_limits)
def forward(value: Tensor, locations: Tensor, weights: Tensor, shapes: Tensor | None, options: Options) -> Tensor:
    arguments, fits = _arguments(value, locations, weights, shapes, options)
    return spoiled(_library().multi_scale_deformable_attn(*arguments), fits)


@op.kernel("mx_driving", backward=True, when=_within_limits)
def backward(
    grad: Tensor, value: Tensor, locations: Tensor, weights: Tensor, shapes: Tensor | None, options: Options
) -> Tensors:
    arguments, fits = _arguments(value, locations, weights, shapes, options)
    grads = _library().multi_scale_deformable_attn_backward(*arguments, grad.float().contiguous())
    operands = value, locations, weights
    return [spoiled(each.view(operand.shape), fits) for each, operand in zip(grads, operands, strict=True)]
