"""What the layers that predict coordinates share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..extend import converted, sum_dtype
from ..ops._dcnv3 import Options


def predict(layer: nn.Module, features: Tensor) -> Tensor:
    """In at least float32: bfloat16 would round an offset of 40 pixels to a quarter of a pixel."""
    device = features.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return predict(layer, features)
    weight = getattr(layer, "weight", None)
    dtype = weight.dtype if isinstance(weight, Tensor) and weight.is_floating_point() else features.dtype
    # Going around the module would leave out an adapter, such as LoRA's, or a hook.
    hooked = getattr(layer, "_forward_hooks", True) or getattr(layer, "_forward_pre_hooks", True)
    if dtype.itemsize == 2 and type(layer) in (nn.Linear, nn.Conv2d) and not hooked:
        function = layer._conv_forward if isinstance(layer, nn.Conv2d) else F.linear
        output: Tensor = function(*converted((features, weight, layer.bias), torch.float32))  # type: ignore[arg-type]
    else:
        output = layer(features.to(dtype))
    return output.to(sum_dtype(dtype))


def reset_projections(*projections: nn.Linear) -> None:
    for projection in projections:
        nn.init.xavier_uniform_(projection.weight)
        if projection.bias is not None:
            nn.init.zeros_(projection.bias)


def with_centre(layer: Any, sampled: Tensor, centre: Tensor, query: Tensor) -> Tensor:
    """Each group's blend of the samples and the pixel itself."""
    share = F.linear(query, layer.center_feature_scale_proj_weight, layer.center_feature_scale_proj_bias)
    share = share.sigmoid().repeat_interleave(layer.group_channels, 3)
    return sampled * (1 - share) + centre * share


def same_size_depthwise(channels: int, kernel_size: tuple[int, int]) -> nn.Conv2d:
    kh, kw = kernel_size
    same = (kh // 2, kw // 2) if kh % 2 and kw % 2 else "same"
    return nn.Conv2d(channels, channels, kernel_size, padding=same, groups=channels)


def check_same_size(options: Options) -> None:
    reason = "the layer predicts offsets at its input's size (the function has no such limit)"
    if options.stride != (1, 1):
        raise ValueError(f"stride is {options.stride}; pass 1: {reason}")
    spans = [dilation * (size - 1) for dilation, size in zip(options.dilation, options.kernel_size, strict=True)]
    if any(span % 2 for span in spans):
        raise ValueError(f"kernel_size is {options.kernel_size}; pass odd sizes, or an even dilation: {reason}")
    if options.padding != (same := (spans[0] // 2, spans[1] // 2)):
        raise ValueError(f"pad is {options.padding}; pass {same} for this kernel_size and dilation: {reason}")
