"""Deformable attention in the three styles of the package `transformers`."""

from collections.abc import Sequence
from inspect import getattr_static
from typing import Any

from torch import Tensor, nn

from ..ops._ms_deform_attn import ms_deform_attn


class MultiScaleDeformableAttention(nn.Module):
    """As a submodule. Pickled models refer to this module's names: keep them."""

    def forward(
        self,
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_spatial_shapes_list: Sequence[Sequence[int]],
        level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        return ms_deform_attn(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def multi_scale_deformable_attention(
    value: Tensor, value_spatial_shapes: Any, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    return ms_deform_attn(value, value_spatial_shapes, sampling_locations, attention_weights)


def multi_scale_deformable_attention_v2(
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: Sequence[int],
    method: str = "default",
) -> Tensor:
    if method != "default":
        raise ValueError(f"method is {method!r}, which does not interpolate; set it before `accelerate`")
    if value.is_cpu and value.shape[0] == 1:
        # D-FINE's value is a view of a BatchNorm's output, and PyTorch's CPU backward of that misreads one sample with
        # channels last. Indexing gives the gradient its pixels last, as the original does, and copies nothing forward.
        value = value.permute(0, 2, 3, 1)[None][0].permute(0, 3, 1, 2)
    return ms_deform_attn(value, value_spatial_shapes, sampling_locations, attention_weights, num_points_list)


FUNCTIONS = {each.__name__: each for each in (multi_scale_deformable_attention, multi_scale_deformable_attention_v2)}
CORE = "ms_deformable_attn_core"  # D-FINE keeps its function in this attribute.


class CallsDeformableAttention(nn.Module):
    """A layer whose `forward` calls one of those functions, and is kept."""


def called(module: nn.Module) -> dict[str, Any]:
    """The functions that the layer calls, by our name for them."""
    forward = getattr_static(type(module), "forward")  # A scripted module's class raises an error when asked.
    names = FUNCTIONS.keys() & getattr(getattr(forward, "__code__", None), "co_names", ())
    found: list[Any] = [*(forward.__globals__.get(name) for name in names), vars(module).get(CORE)]
    return {each.__name__: each for each in found if getattr(each, "__name__", None) in FUNCTIONS}


def substitute(name: str, value: object) -> object:
    return FUNCTIONS.get(name, value)
