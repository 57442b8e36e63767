"""Layers with the parameters and `state_dict` keys of the extensions that they replace."""

from ._corr_block import CorrBlock
from ._correlation import Correlation
from ._dcnv3 import DCNv3
from ._dcnv4 import DCNv4
from ._deform_conv2d import DeformConv2d, DeformConv2dPack
from ._depthwise_conv2d import DepthwiseConv2d
from ._dynamic_conv1d import DynamicconvLayer, LightconvLayer
from ._ms_deform_attn import MSDeformAttn

__all__ = [
    "CorrBlock",
    "Correlation",
    "DCNv3",
    "DCNv4",
    "DeformConv2d",
    "DeformConv2dPack",
    "DepthwiseConv2d",
    "DynamicconvLayer",
    "LightconvLayer",
    "MSDeformAttn",
]
