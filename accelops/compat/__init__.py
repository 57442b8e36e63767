"""Stand-ins for the extensions that research code imports. `docs/migration.md` lists them."""

from ._dcnv3 import DCNv3Function, dcnv3_core_pytorch
from ._dynamicconv_cuda import dynamicconvFunction
from ._finder import install
from ._mmcv_ext import CorrelationFunction

__all__ = ["CorrelationFunction", "DCNv3Function", "dcnv3_core_pytorch", "dynamicconvFunction", "install"]
