"""What the finder does to NVIDIA's Python modules, under any parent. This file imports neither torch nor accelops."""

import sys

from ._amending import Amendment, ends_in, lazily

_GRID_SAMPLE = "torch_utils.ops.grid_sample_gradfix"

#: These never run. Each is replaced by the very module of that name, since callers assign its attributes.
REPLACED = {"torch_utils.ops.conv2d_gradfix": "accelops.conv2d_gradfix"}
#: These run, and are then changed.
AMENDED = [
    Amendment("torch_utils.ops.upfirdn2d", ("upfirdn2d",), lazily("_stylegan_ops", "amend_upfirdn2d")),
    Amendment("torch_utils.ops.bias_act", ("bias_act", "activation_funcs"), lazily("_stylegan_ops", "amend_bias_act")),
    Amendment("torch_utils.ops.filtered_lrelu", ("filtered_lrelu",), lazily("_stylegan_ops", "amend_filtered_lrelu")),
    Amendment(_GRID_SAMPLE, ("grid_sample", "enabled"), lazily("_stylegan_grid_sample", "amend")),
]


def wants_pkg_resources() -> bool:
    """Whether a `grid_sample_gradfix` is at its imports. StyleGAN3's compares torch's version through that module."""
    return any(
        ends_in(name, _GRID_SAMPLE) and not hasattr(each, "grid_sample") for name, each in sys.modules.copy().items()
    )
