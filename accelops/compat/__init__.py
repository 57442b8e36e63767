"""Stand-ins for the extensions that research code imports. `docs/migration.md` lists them."""

# The files of this folder have four jobs. Pickles hold the names of many, so they are not in a folder for each.
#
# - `install`: `_catalogue` says what is served under each name, and `_finder` serves it, with `_amending`, `_stand_in`,
#   `_loading`, `_sources` and `_without_cupy`. `_copies/` then changes the Python around an extension.
# - `accelerate`: `_accelerate` swaps the layers that `_layers` recognises, with `_callees`, `_raft`, `_transformers`,
#   `_rebinding`, `_trial` and `_fallback`.
# - `accelops run`: `_site/` starts in each Python, and `_shims` and `_cuda_as/` are the options of those names.
# - Each of the others is the stand-in for one extension, and calls its operator through `_native`.

from ._dcnv3 import DCNv3Function, dcnv3_core_pytorch
from ._dynamicconv_cuda import dynamicconvFunction
from ._finder import install
from ._mmcv_ext import CorrelationFunction

__all__ = ["CorrelationFunction", "DCNv3Function", "dcnv3_core_pytorch", "dynamicconvFunction", "install"]
