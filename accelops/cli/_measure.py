"""Time, peak memory, and the limits of the machine."""

import ctypes
import itertools
import os
import statistics
import time
from collections.abc import Callable, Sequence

import torch

Work = Callable[[], object]

_ROUNDS = 9
_TURN_SECONDS = 0.04
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def prepare() -> None:
    """Keep freed memory: page faults on large, fresh outputs swing a CPU timing eightfold, on both sides."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler behind `peak_bytes` logs each start and stop


def _once(work: Work, device: torch.device) -> float:
    started = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - started


def seconds(contenders: Sequence[Work], device: torch.device) -> list[float]:
    """Each one's median time for a call. After a warm-up they take turns, so that all meet the same machine."""
    for work in [*contenders] * 2:
        _once(work, device)
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(_ROUNDS):
        for work, times in zip(contenders, samples, strict=True):
            deadline = time.perf_counter() + _TURN_SECONDS
            times.append(_once(work, device))
            while time.perf_counter() < deadline:
                times.append(_once(work, device))
    return [statistics.median(times) for times in samples]


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most that one call holds at once from torch's allocator, its results included."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _once(work, device)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events = [event for event in events if (event.device_type().name == "CPU") == (device.type == "cpu")]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate((event.nbytes() for event in events), initial=0)))


def machine_limits(device: torch.device) -> dict[str, float]:
    """Bytes a second that a large copy reads and writes, and operations a second of a large float32 matmul."""
    source, square = torch.ones(2**26, device=device), torch.ones(2048, 2048, device=device)
    target = torch.empty_like(source)
    copy, product = seconds([lambda: target.copy_(source), lambda: square @ square], device)
    return {"bytes_per_second": 2 * source.nbytes / copy, "operations_per_second": 2 * 2048**3 / product}
