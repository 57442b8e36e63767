"""This machine's AMD GPUs, from the kernel driver's own list. Asking the HIP runtime would make a later fork unsafe."""

import re
from contextlib import suppress
from pathlib import Path

_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def architectures() -> list[str]:
    versions = set()
    for path in _NODES.glob("*/properties"):
        with suppress(PermissionError):  # a scheduler has given that GPU to another job
            versions |= set(map(int, re.findall(r"^gfx_target_version (\d+)$", path.read_text(), re.MULTILINE)))
    return [f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" for version in sorted(versions - {0})]
