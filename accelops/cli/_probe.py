"""What `verify` records of each device for a check of the fleet: which one it is, and roughly how fast."""

import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import torch
from torch import Tensor

Speeds = dict[str, dict[str, float]]
_TURN_SECONDS = 0.05
_NUMBERED_BY = {"npu": "ASCEND_RT_VISIBLE_DEVICES"}  # These variables choose among devices that may have no UUID.


def identity(device: torch.device) -> dict[str, str | int]:
    """How many devices of its kind this process sees, and a name for it that is the same in every process."""
    facts: dict[str, str | int] = {}
    if device.type == "cpu":
        return facts
    if numbers := os.environ.get(_NUMBERED_BY.get(device.type, "")):
        with suppress(IndexError):
            facts["device_id"] = f"{device.type}:{numbers.split(',')[device.index or 0].strip()}"
    with suppress(Exception):  # A vendor's module need have neither of these.
        module = torch.get_device_module(device)
        facts["visible"] = module.device_count()
        if (uuid := str(module.get_device_properties(device).uuid)).strip("0-"):
            facts["device_id"] = uuid
    return facts


def speeds(devices: Iterable[torch.device], earlier: Speeds) -> Speeds:
    """Each device's best time for each probe, in this call or an earlier one. Noise only ever adds time."""
    found = dict(earlier)
    for device in devices:
        with suppress(Exception):  # A device that is full or broken gets no figure, and its cases say what is wrong.
            before = earlier.get(str(device), {})
            found[str(device)] = {name: min(each, before.get(name, each)) for name, each in _seconds(device).items()}
    return found


def _seconds(device: torch.device) -> dict[str, float]:
    """PyTorch's own float32 product and copy test the arithmetic and the memory, whichever operators were chosen."""
    if device.type == "cpu":
        return {"matmul": _one_core(device)}
    square = torch.ones(2048, 2048, dtype=torch.float32, device=device)
    source = torch.ones(2**25, dtype=torch.float32, device=device)
    target = torch.empty_like(source)
    return {"matmul": _best(lambda: square @ square, calls=4), "copy": _best(lambda: target.copy_(source), calls=4)}


def _one_core(device: torch.device) -> float:
    """On a busy machine, threads that wait for each other take ten times as long, and a copy nearly twice."""
    square = torch.ones(256, 256, dtype=torch.float32, device=device)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return _best(lambda: square @ square, calls=1)
    finally:
        torch.set_num_threads(threads)


def _best(work: Callable[[], Tensor], calls: int) -> float:
    """Reading an element waits for the device. Several calls in a row hide the cost of that."""
    work().view(-1)[0].item()
    best = math.inf
    deadline = time.perf_counter() + _TURN_SECONDS
    while best == math.inf or time.perf_counter() < deadline:
        started = time.perf_counter()
        for _ in range(calls):
            result = work()
        result.view(-1)[0].item()
        best = min(best, (time.perf_counter() - started) / calls)
    return best
