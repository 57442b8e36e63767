"""Layers with the parameters and `state_dict` keys of the extensions that they replace."""

from ._correlation import Correlation
from ._dcnv3 import DCNv3

__all__ = ["Correlation", "DCNv3"]

# Pickles name a class by its module, and this is the name that stays.
Correlation.__module__ = DCNv3.__module__ = __name__
