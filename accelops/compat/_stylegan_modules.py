"""What the finder does to NVIDIA's Python modules, under any parent. This file imports neither torch nor accelops."""

from ._amending import Amendment

#: These never run. Each is replaced by the very module of that name, since callers assign its attributes.
REPLACED = {"torch_utils.ops.conv2d_gradfix": "accelops.conv2d_gradfix"}
#: These run, and are then changed.
AMENDED: list[Amendment] = []
