"""This machine's NVIDIA GPUs and their driver, learnt without starting CUDA."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from . import _pci

_OLDEST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA
_DRIVER = Path("/proc/driver/nvidia")
_NODES = Path("/dev")
_PATIENCE = 30  # seconds
_FINDS_NOTHING = 6, 9, 12  # nvidia-smi exits with these where there is no GPU, no driver or no NVML.


def _ask(field: str) -> tuple[int, str]:
    """nvidia-smi's exit code, and a line for each GPU or else its complaint."""
    if not shutil.which("nvidia-smi"):
        return 0, ""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return 1, str(error)
    return done.returncode, done.stdout + done.stderr


def capabilities() -> list[int]:
    """The GPUs' compute capabilities, as 90 for 9.0."""
    _, answer = _ask("compute_cap")
    return sorted({int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", answer, re.MULTILINE)})


def driver_version() -> str | None:
    _, answer = _ask("driver_version")
    version = re.search(r"^\d{3,}\.[\d.]+$", answer, re.MULTILINE)
    return version[0] if version else None


def oldest_driver(cuda: str) -> int:
    return _OLDEST_DRIVER.get(int(cuda.partition(".")[0]), 0)


def too_old(driver: str | None, cuda: str) -> bool:
    return driver is not None and int(driver.partition(".")[0]) < oldest_driver(cuda)


def present() -> bool:
    """Whether this process should have a GPU, whatever state the driver is in."""
    return not _withheld() and (_installed() or bool(capabilities()) or failure() is not None)


def failure() -> str | None:
    """What is wrong with the driver. A node without a GPU may have the tool too, and a container may lack it."""
    if _withheld():
        return None
    code, answer = _ask("driver_version")
    if code == 0 or (code in _FINDS_NOTHING and not _installed()):
        return None
    complaint = " ".join(answer.split())[:200] or f"exit code {code}"
    return f"nvidia-smi fails ({complaint}); repair NVIDIA's driver, which after an update takes a reboot"


def _installed() -> bool:
    return _DRIVER.is_dir() or bool(_pci.products(_pci.NVIDIA, _pci.DISPLAY))


def _withheld() -> bool:
    """Whether a scheduler has given this job none of the node's GPUs."""
    nodes = list(_NODES.glob("nvidia[0-9]*"))
    return bool(nodes) and not any(os.access(node, os.R_OK | os.W_OK) for node in nodes)
