"""This machine's AMD GPUs, from the kernel driver's own list. Asking the HIP runtime would make a later fork unsafe."""

import re
from contextlib import suppress
from pathlib import Path

from . import _pci

_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_IN_A_RYZEN = re.compile(r"gfx(90[29c]|103[3567]|1103|115.)")
_PCI_IDS = range(0x7380, 0x7600)  # Instinct from the MI100 on, and Radeon from the RX 6000 on


def architectures() -> list[str]:
    versions = set()
    for path in _NODES.glob("*/properties"):
        with suppress(PermissionError):  # A scheduler has given that GPU to another job.
            versions |= set(map(int, re.findall(r"^gfx_target_version (\d+)$", path.read_text(), re.MULTILINE)))
    return [f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" for version in sorted(versions - {0})]


def present(torch_has_rocm: bool) -> bool:
    """A processor's built-in GPU counts only beside a ROCm torch. Elsewhere it is there to drive a screen."""
    if not _NODES.is_dir():  # The driver is not loaded.
        return any(product in _PCI_IDS for product in _pci.products(_pci.AMD, _pci.DISPLAY, _pci.ACCELERATOR))
    return any(torch_has_rocm or not _IN_A_RYZEN.fullmatch(name) for name in architectures())
