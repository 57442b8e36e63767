"""Fast, verified replacements for the CUDA-only extensions of research models."""

from . import _startup  # noqa: F401  before anything imports torch

# isort: split
from . import compat, conv2d_gradfix, extend, nn, testing
from ._core import backends as _backends
from ._core.backends import backend, use_backend
from .compat._accelerate import accelerate
from .ops._bias_act import bias_act
from .ops._correlation import correlation
from .ops._dcnv3 import dcnv3
from .ops._dcnv4 import dcnv4
from .ops._deform_conv2d import deform_conv2d
from .ops._depthwise_conv2d import depthwise_conv2d
from .ops._dynamic_conv1d import dynamic_conv1d
from .ops._filtered_lrelu import filtered_lrelu
from .ops._flow_lookup import flow_lookup
from .ops._ms_deform_attn import ms_deform_attn
from .ops._softsplat import softsplat
from .ops._upfirdn2d import upfirdn2d

__version__ = "0.1.0"
__all__ = [
    "accelerate",
    "backend",
    "bias_act",
    "compat",
    "conv2d_gradfix",
    "correlation",
    "dcnv3",
    "dcnv4",
    "deform_conv2d",
    "depthwise_conv2d",
    "dynamic_conv1d",
    "extend",
    "filtered_lrelu",
    "flow_lookup",
    "ms_deform_attn",
    "nn",
    "softsplat",
    "testing",
    "upfirdn2d",
    "use_backend",
]

_backends.discover()
