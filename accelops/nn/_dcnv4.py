from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._core.options import IntOrPair, check_tensor, count, flag, margin, pair
from ..ops._dcnv4 import dcnv4, op, padded_width
from ._deformable import check_same_size, predict, reset_projections, same_size_depthwise, with_centre


class DCNv4(nn.Module):
    """FlashInternImage's layer, from `(N, H*W, channels)` to the same shape. It loads the original's checkpoints.

    A linear map of the input, after a depthwise convolution if `dw_kernel_size` is given, predicts the offsets and the
    weights. They are predicted at the input's size, so `stride` must be 1 and `pad` must keep the size.

    >>> DCNv4(channels=16, group=2)(torch.ones(1, 30, 16), shape=(5, 6)).shape
    torch.Size([1, 30, 16])
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: IntOrPair = 3,
        stride: IntOrPair = 1,
        pad: IntOrPair = 1,
        dilation: IntOrPair = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: IntOrPair | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
    ) -> None:
        super().__init__()
        values = kernel_size, stride, margin("pad", pad), dilation, count("group", group), offset_scale, remove_center
        options = op.parse(*values)
        check_same_size(options)
        if count("channels", channels) % group:
            raise ValueError(f"group is {group}; pass a divisor of channels, {channels}")
        self.channels, self.group, self.group_channels = channels, group, channels // group
        self.kernel_size, self.stride, self.pad, self.dilation = kernel_size, stride, pad, dilation
        self.offset_scale, self.remove_center, self.dw_kernel_size = offset_scale, remove_center, dw_kernel_size
        self.center_feature_scale = flag("center_feature_scale", center_feature_scale)
        self.without_pointwise = flag("without_pointwise", without_pointwise)

        if dw_kernel_size is not None:
            self.offset_mask_dw = same_size_depthwise(channels, pair("dw_kernel_size", dw_kernel_size))
        self.offset_mask = nn.Linear(channels, padded_width(options))
        if not without_pointwise:
            self.value_proj = nn.Linear(channels, channels)
            self.output_proj = nn.Linear(channels, channels, bias=flag("output_bias", output_bias))
        if center_feature_scale:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.empty(group, channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.empty(group))
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        if not self.without_pointwise:
            reset_projections(self.value_proj, self.output_proj)
        for parameter in *self.offset_mask.parameters(), *self.parameters(recurse=False):
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """`shape` is the map's `(H, W)`, and by default a square."""
        check_tensor("input", input)
        if input.dim() != 3 or input.shape[2] != self.channels:
            raise ValueError(f"input has shape {tuple(input.shape)}; pass (N, H*W, {self.channels})")
        batch, pixels, channels = input.shape
        height, width = [torch.sym_int(torch.sym_sqrt(pixels))] * 2 if shape is None else shape
        if height * width != pixels:
            raise ValueError(f"shape is {shape}; pass the (H, W) of input's {pixels} pixels")
        features = input.reshape(batch, height, width, channels)
        value = features if self.without_pointwise else self.value_proj(features)
        if self.dw_kernel_size is not None:
            features = self.offset_mask_dw(features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        options = self.kernel_size, self.stride, self.pad, self.dilation, self.group, self.offset_scale
        output = dcnv4(value, predict(self.offset_mask, features), *options, self.remove_center)
        output = with_centre(self, output, value, output) if self.center_feature_scale else output
        output = output.reshape(batch, pixels, channels)
        return output if self.without_pointwise else self.output_proj(output)

    def extra_repr(self) -> str:
        names = "channels", "kernel_size", "pad", "dilation", "group", "offset_scale", "remove_center"
        return ", ".join(f"{name}={getattr(self, name)}" for name in (*names, "center_feature_scale"))
