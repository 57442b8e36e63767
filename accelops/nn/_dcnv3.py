import torch
from torch import Tensor, nn

from .._core.options import IntOrPair, check_tensor, count, flag, margin, pair
from ..ops._dcnv3 import dcnv3, op
from ._deformable import check_same_size, predict, reset_projections, same_size_depthwise, with_centre

_ACTIVATIONS = {"GELU": nn.GELU, "ReLU": nn.ReLU, "SiLU": nn.SiLU}


class DCNv3(nn.Module):
    """InternImage's layer, from `(N, H, W, channels)` to the same shape. It loads InternImage's checkpoints.

    A depthwise convolution of the input predicts the offsets and the masks with which `accelops.dcnv3` samples a
    projection of it. They are predicted at the input's size, so `stride` must be 1 and `pad` must keep the size.

    >>> DCNv3(channels=16, group=2)(torch.ones(1, 5, 6, 16)).shape
    torch.Size([1, 5, 6, 16])
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: IntOrPair = 3,
        dw_kernel_size: IntOrPair | None = None,
        stride: IntOrPair = 1,
        pad: IntOrPair = 1,
        dilation: IntOrPair = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        act_layer: str = "GELU",
        norm_layer: str = "LN",
        center_feature_scale: bool = False,
        remove_center: bool = False,
    ) -> None:
        super().__init__()
        values = kernel_size, stride, margin("pad", pad), dilation, count("group", group), offset_scale, remove_center
        options = op.parse(*values)
        check_same_size(options)
        if count("channels", channels) % group:
            raise ValueError(f"group is {group}; pass a divisor of channels, {channels}")
        if act_layer not in _ACTIVATIONS:
            raise ValueError(f"act_layer is {act_layer!r}; pass one of {', '.join(map(repr, _ACTIVATIONS))}")
        if norm_layer not in ("LN", "BN"):
            raise ValueError(f"norm_layer is {norm_layer!r}; pass 'LN' or 'BN'")

        self.channels, self.group, self.group_channels = channels, group, channels // group
        self.kernel_size, self.stride, self.pad, self.dilation = kernel_size, stride, pad, dilation
        self.dw_kernel_size = kernel_size if dw_kernel_size is None else dw_kernel_size
        self.offset_scale, self.remove_center = offset_scale, remove_center
        self.center_feature_scale = flag("center_feature_scale", center_feature_scale)

        # The order within `norm` gives the checkpoints' keys, and the order of the layers an optimizer's indices.
        norm = (
            nn.Sequential(_ChannelsLast(), nn.LayerNorm(channels, eps=1e-6))
            if norm_layer == "LN"
            else nn.Sequential(nn.BatchNorm2d(channels), _ChannelsLast())
        )
        depthwise = same_size_depthwise(channels, pair("dw_kernel_size", self.dw_kernel_size))
        self.dw_conv = nn.Sequential(depthwise, norm, _ACTIVATIONS[act_layer]())
        self.offset = nn.Linear(channels, group * options.tap_count() * 2)
        self.mask = nn.Linear(channels, group * options.tap_count())
        self.input_proj = nn.Linear(channels, channels)
        self.output_proj = nn.Linear(channels, channels)
        if center_feature_scale:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.empty(group, channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.empty(group))
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        reset_projections(self.input_proj, self.output_proj)
        for parameter in *self.offset.parameters(), *self.mask.parameters(), *self.parameters(recurse=False):
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor) -> Tensor:
        check_tensor("input", input)
        if input.dim() != 4 or input.shape[3] != self.channels:
            raise ValueError(f"input has shape {tuple(input.shape)}; pass (N, H, W, {self.channels}), channels last")
        projected = self.input_proj(input)
        features = self.dw_conv(input.permute(0, 3, 1, 2))
        mask = self.mask(features)
        mask = mask.reshape(*mask.shape[:3], self.group, mask.shape[3] // self.group).softmax(4).reshape(mask.shape)
        options = self.kernel_size, self.stride, self.pad, self.dilation, self.group, self.offset_scale
        output = dcnv3(projected, predict(self.offset, features), mask, *options, self.remove_center)
        output = with_centre(self, output, projected, features) if self.center_feature_scale else output
        result: Tensor = self.output_proj(output)
        return result

    def extra_repr(self) -> str:
        names = "channels", "kernel_size", "pad", "dilation", "group", "offset_scale", "remove_center"
        return ", ".join(f"{name}={getattr(self, name)}" for name in (*names, "center_feature_scale"))


class _ChannelsLast(nn.Module):
    """Pickled layers refer to this class: keep its name and its module."""

    def forward(self, input: Tensor) -> Tensor:
        return input.permute(0, 2, 3, 1)
