"""Time, peak memory, and the limits of the machine."""

import ctypes
import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Protocol, runtime_checkable

import torch
from torch.autograd.profiler_util import FunctionEvent

from ..extend import Backend

Work = Callable[[], object]

_ROUNDS = 9
_SLOW_SECONDS = 2  # A call that takes longer has one warm-up and one turn.
_TURN_SECONDS, _QUEUE_SECONDS = 0.04, 0.01
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_FREE = "empty", "new_empty", "resize", "resolve", "result_type", "_unsafe_view", "as_strided_", "_reshape_alias"


@runtime_checkable
class Loading(Protocol):
    def load_from_cache(self) -> int:
        """Load scattered cache lines on every thread, and return their bytes."""


def prepare(keeps_memory: bool = True) -> None:
    """Page faults on large, fresh outputs swing a CPU timing eightfold, on both sides. So a process that times keeps
    its freed memory, for good.
    """
    if keeps_memory:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler behind `peak_bytes` logs each start and stop
    torch.backends.cudnn.benchmark = True  # the peers at their best


def _once(work: Work, device: torch.device, calls: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        work()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return (time.perf_counter() - started) / calls


def seconds(contenders: Sequence[Work], device: torch.device) -> list[float]:
    """Each one's median time for a call."""
    return [statistics.median(times) for times in _samples(contenders, device)]


def _samples(contenders: Sequence[Work], device: torch.device) -> list[list[float]]:
    """After a warm-up they take turns, so that all meet the same machine."""
    warm = [_once(work, device) for work in contenders]
    warm = [
        first if first > _SLOW_SECONDS else _once(work, device) for work, first in zip(contenders, warm, strict=True)
    ]
    # An accelerator runs one call while Python prepares the next, as in a model.
    queued = [1 if device.type == "cpu" else math.ceil(_QUEUE_SECONDS / each) for each in warm]
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(_ROUNDS):
        for work, calls, times in zip(contenders, queued, samples, strict=True):
            if times and times[0] > _SLOW_SECONDS:
                continue
            deadline = time.perf_counter() + _TURN_SECONDS
            times.append(_once(work, device, calls))
            while time.perf_counter() < deadline:
                times.append(_once(work, device, calls))
    return samples


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most that one call holds at once from torch's allocator, its results included."""
    allocator = torch.get_device_module(device)
    if hasattr(allocator, "max_memory_allocated"):  # The profiler hears nothing from an NPU's allocator.
        before = allocator.memory_allocated(device)
        allocator.reset_peak_memory_stats(device)
        _once(work, device)
        return int(allocator.max_memory_allocated(device) - before)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        _once(work, device)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events = [event for event in events if (event.device_type().name == "CPU") == (device.type == "cpu")]
    events.sort(key=lambda event: event.start_ns())
    return int(max(itertools.accumulate((event.nbytes() for event in events), initial=0)))


def aten_calls(work: Work) -> int:
    """Those that compute or copy, as a device would count its launches: no view, and no bare allocation.

    An operator that only calls others, as `matmul` and `reshape` do, counts as those. One that first makes a dense copy
    of an operand counts once more for each copy.
    """
    with torch.autograd.profiler.profile() as profile:
        work()
    return sum(_launches(event) for event in profile.function_events if event.cpu_parent is None)


def _launches(event: FunctionEvent) -> int:
    if _only_calls_others(event.name):
        return sum(map(_launches, event.cpu_children))
    return 1 + _dense_copies(event)


def _dense_copies(event: FunctionEvent) -> int:
    return sum(1 if child.name == "aten::clone" else _dense_copies(child) for child in event.cpu_children)


@cache
def _only_calls_others(event_name: str) -> bool:
    name = event_name.removeprefix("aten::")
    if name == event_name or name.startswith(_FREE):
        return True
    packet = getattr(torch.ops.aten, name)
    overloads = [getattr(packet, each) for each in packet.overloads()]
    if overloads[0].is_view:
        return True
    for overload in overloads:
        with suppress(RuntimeError):  # Some overloads exist only in TorchScript.
            if not overload.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
                return False
    return True


def machine_limits(backend: Backend, device: torch.device) -> dict[str, float]:
    """The best rates of a large copy, of a matmul, and where the backend can measure it, of loads from the cache."""
    source, square = torch.ones(2**26, device=device), torch.ones(2048, 2048, device=device)
    target = torch.empty_like(source)
    products: list[Work] = [lambda: square @ square]
    if device.type == "cpu":  # the same product in oneDNN, since MKL leaves half of an AMD processor's AVX-512 unused
        pixels = square.view(1, 32, 64, -1).permute(0, 3, 1, 2)
        products.append(lambda: torch.conv2d(pixels, square[..., None, None]))
    copy, *times = map(min, _samples([lambda: target.copy_(source), *products], device))
    limits = {"bytes_per_second": 2 * source.nbytes / copy, "operations_per_second": 2 * 2048**3 / min(times)}
    if isinstance(backend, Loading):
        (loads,) = _samples([backend.load_from_cache], device)
        limits["cache_bytes_per_second"] = backend.load_from_cache() / min(loads)
    return limits
