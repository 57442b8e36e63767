"""The accelerators on this machine's PCI bus, which lists them even when their driver is broken or missing."""

from contextlib import suppress
from pathlib import Path

NVIDIA, AMD, HUAWEI, INTEL = 0x10DE, 0x1002, 0x19E5, 0x8086
DISPLAY, ACCELERATOR = 0x03, 0x12
_DEVICES = Path("/sys/bus/pci/devices")


def products(vendor: int, *kinds: int) -> list[int]:
    """The ids of a vendor's devices of these base classes. One that is passed to a virtual machine is left out."""
    found = []
    for device in _DEVICES.glob("*"):
        with suppress(OSError):  # A sandbox may hide these files.
            ours = _number(device / "vendor") == vendor and _number(device / "class") >> 16 in kinds
            if ours and (device / "driver").resolve().name not in ("vfio-pci", "pci-stub"):
                found.append(_number(device / "device"))
    return found


def _number(path: Path) -> int:
    return int(path.read_text(), 16)
