"""DCNv1 and DCNv2 as layers: one that is given its offsets, and one that predicts them."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from .._core.options import IntOrPair, check_tensor, count, flag, margin, pair
from ..ops._deform_conv2d import deform_conv2d
from ._deformable import predict


class _Filters(nn.Module):
    """The settings and the parameters of both layers."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        open_border: bool = False,
    ) -> None:
        super().__init__()
        self.in_channels = count("in_channels", in_channels)
        self.out_channels = count("out_channels", out_channels)
        self.kernel_size = pair("kernel_size", kernel_size)
        self.stride = pair("stride", stride)
        self.padding = margin("padding", padding)
        self.dilation = pair("dilation", dilation)
        self.groups = count("groups", groups)
        self.open_border = flag("open_border", open_border)
        if in_channels % groups or out_channels % groups:
            raise ValueError(f"groups is {groups}; pass a divisor of both channels, {in_channels} and {out_channels}")
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels // groups, *self.kernel_size))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if flag("bias", bias) else None)
        _Filters.reset_parameters(self)

    def reset_parameters(self) -> None:
        """As `torch.nn.Conv2d` starts."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def _check(self, name: str, map: Tensor) -> None:
        """The function would take twice the channels for twice the groups."""
        check_tensor(name, map)
        if map.dim() != 4 or map.shape[1] != self.in_channels:
            raise ValueError(f"{name} has shape {tuple(map.shape)}; pass (N, {self.in_channels}, H, W)")

    def _convolve(self, input: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        self._check("input", input)
        geometry = self.stride, self.padding, self.dilation
        return deform_conv2d(input, offset, self.weight, self.bias, *geometry, mask, open_border=self.open_border)

    def extra_repr(self) -> str:
        names = "in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "open_border"
        return ", ".join([*(f"{name}={getattr(self, name)}" for name in names), f"bias={self.bias is not None}"])


class DeformConv2d(_Filters):
    """`accelops.deform_conv2d` as a layer, with the arguments and the checkpoints of torchvision's `DeformConv2d`.

    It also loads mmcv's `DeformConv2d` and `ModulatedDeformConv2d`, BasicSR's `DeformConv` and `ModulatedDeformConv`,
    and CharlesShang's `DCNv2`. Pass `open_border=True` for their gradients, and `bias=False` for those without a mask.

    >>> DeformConv2d(4, 6, 3, padding=1)(torch.ones(1, 4, 5, 7), torch.zeros(1, 18, 5, 7)).shape
    torch.Size([1, 6, 5, 7])
    """

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        """The shapes of `offset` and `mask` give the deformable groups."""
        return self._convolve(input, offset, mask)


class DeformConv2dPack(_Filters):
    """A deformable convolution whose `conv_offset` predicts the offsets and the mask, in float32. That starts at zero.

    It loads mmcv's `ModulatedDeformConv2dPack`, BasicSR's `ModulatedDeformConvPack` and `DCNv2Pack`, and CharlesShang's
    `DCN`. With `modulated=False` and `bias=False`, it loads mmcv's `DeformConv2dPack` and BasicSR's `DeformConvPack`.
    `DCNv2Pack` runs on torchvision, so pass `open_border=False` for its gradients.

    >>> DeformConv2dPack(4, 6, 3, padding=1, deform_groups=2)(torch.ones(1, 4, 5, 7)).shape
    torch.Size([1, 6, 5, 7])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: IntOrPair,
        stride: IntOrPair = 1,
        padding: IntOrPair = 0,
        dilation: IntOrPair = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = True,
        *,
        modulated: bool = True,
        open_border: bool = True,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *geometry, groups, bias, open_border=open_border)
        self.deform_groups = count("deform_groups", deform_groups)
        self.modulated = flag("modulated", modulated)
        if in_channels % deform_groups:
            raise ValueError(f"deform_groups is {deform_groups}; pass a divisor of in_channels, {in_channels}")
        predicted = (3 if modulated else 2) * deform_groups * math.prod(self.kernel_size)
        self.conv_offset = nn.Conv2d(in_channels, predicted, self.kernel_size, self.stride, self.padding, self.dilation)
        self.reset_parameters()
        _watch_for_parents()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for parameter in self.bias, *self.conv_offset.parameters():
            if parameter is not None:
                nn.init.zeros_(parameter)

    def forward(self, input: Tensor, features: Tensor | None = None) -> Tensor:
        """The offsets are predicted from `features` if they are given, as in EDVR, and otherwise from `input`."""
        name, source = ("input", input) if features is None else ("features", features)
        self._check(name, source)
        predicted = predict(self.conv_offset, source)
        if not self.modulated:
            return self._convolve(input, predicted, None)
        taps = self.deform_groups * self.kernel_size[0] * self.kernel_size[1]
        offset, logits = predicted.split([2 * taps, taps], 1)
        return self._convolve(input, offset, logits.sigmoid())

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        _rename(state_dict, f"{prefix}conv_offset_mask", f"{prefix}conv_offset")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, deform_groups={self.deform_groups}, modulated={self.modulated}"


def _rename(state_dict: dict[str, Tensor], old: str, new: str) -> None:
    for name in "weight", "bias":
        if f"{old}.{name}" in state_dict and f"{new}.{name}" not in state_dict:
            state_dict[f"{new}.{name}"] = state_dict.pop(f"{old}.{name}")


@functools.cache
def _watch_for_parents() -> None:
    """mmcv's old checkpoints have `conv2_offset` beside the layer `conv2`. Only the layer's parent sees that key."""

    def adopt(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(child, DeformConv2dPack):
            parent.register_load_state_dict_pre_hook(functools.partial(_take_old_keys, name))

    nn.modules.module.register_module_module_registration_hook(adopt)


def _take_old_keys(name: str, parent: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Pickled models refer to this function: keep its name and its module."""
    if isinstance(getattr(parent, name, None), DeformConv2dPack) and not hasattr(parent, f"{name}_offset"):
        _rename(state_dict, f"{prefix}{name}_offset", f"{prefix}{name}.conv_offset")
