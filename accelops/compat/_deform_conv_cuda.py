"""`deform_conv_cuda`, as BasicSR's extension was called in EDVR's first code and in mmdetection 1."""

from ._deform_conv_ext import deform_conv_backward_input as deform_conv_backward_input_cuda
from ._deform_conv_ext import deform_conv_backward_parameters as deform_conv_backward_parameters_cuda
from ._deform_conv_ext import deform_conv_forward as deform_conv_forward_cuda
from ._deform_conv_ext import modulated_deform_conv_backward as modulated_deform_conv_cuda_backward
from ._deform_conv_ext import modulated_deform_conv_forward as modulated_deform_conv_cuda_forward

__all__ = [
    "deform_conv_backward_input_cuda",
    "deform_conv_backward_parameters_cuda",
    "deform_conv_forward_cuda",
    "modulated_deform_conv_cuda_backward",
    "modulated_deform_conv_cuda_forward",
]
