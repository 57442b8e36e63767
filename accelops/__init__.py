"""Fast, verified replacements for the CUDA-only extensions of research models."""

from . import nn
from ._backend import backend, use_backend
from .ops._correlation import correlation
from .ops._dcnv3 import dcnv3

__version__ = "0.1.0"
__all__ = ["backend", "correlation", "dcnv3", "nn", "use_backend"]
