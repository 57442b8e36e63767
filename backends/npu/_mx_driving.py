"""Showing CANN where the kernels of mx_driving, Ascend's package of fused operators, are installed."""

import os

from ..runtime._fused import package_folder

PATH = "mx_driving"
_VARIABLE = "ASCEND_CUSTOM_OPP_PATH"


def register() -> None:
    """CANN reads the variable once, at its first operator. Folders that the user has listed there stay in front."""
    package = package_folder(PATH)
    if package is not None:
        listed = filter(None, os.environ.get(_VARIABLE, "").split(":"))
        os.environ[_VARIABLE] = ":".join(dict.fromkeys([*listed, str(package / "packages/vendors/customize")]))
