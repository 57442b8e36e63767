"""The one GPU that a process believes it has. It takes the index that the program first gives it."""

import os

import torch

from ._patch import refuse

CPU = torch.device("cpu")
CUDA_VERSION = "13.0"  # This is the emulator's CUDART_VERSION.
_UNNAMED = torch.device("cuda", 0)
_named: torch.device | None = None


def current() -> torch.device:
    return _named or _UNNAMED


def count() -> int:
    """One for each process that torchrun starts on this node, or for each entry of CUDA_VISIBLE_DEVICES."""
    listed = len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    return max(listed, int(os.environ.get("LOCAL_WORLD_SIZE", "1")), current().index + 1)


def is_cuda(device: object) -> bool:
    """Whether a `device` argument names a GPU, as a bare number does."""
    if isinstance(device, torch.device):
        return device.type == "cuda"
    if isinstance(device, str):
        return device.partition(":")[0] == "cuda"
    return type(device) is int and device >= 0


def use(device: torch.device | str | int) -> None:
    """Note that the process works on this GPU."""
    global _named
    index = device if isinstance(device, int) else torch.device(device).index
    if index is None or device is _UNNAMED:  # That is a tensor's answer, and no choice of the program's.
        return
    if _named is None:
        _named = torch.device("cuda", index)
    elif _named.index != index:
        refuse(f"several devices in one process ({_named} and cuda:{index})", "start one process for each device")


def real(device: object) -> object:
    """What torch gets for a `device` argument."""
    if isinstance(device, torch.device | str | int) and is_cuda(device):
        use(device)
        return CPU
    return device


def forget() -> None:
    """A forked process may choose a GPU of its own."""
    global _named
    _named = None


def emulator(backend: str | None = None) -> str:
    """What builds and runs the program's own extensions under that `--cuda-as`, or under this process's."""
    return "rocm-emulated" if (backend or os.environ["_ACCELOPS_CUDA_AS"]) == "rocm-emulated" else "cuda-emulated"
