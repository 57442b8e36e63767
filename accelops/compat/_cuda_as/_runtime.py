"""`torch.cuda` and `torch.accelerator`. Work is done when a call returns, so nothing ever has to wait."""

import os
import time
from collections import defaultdict
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._core import torch_private
from . import _device
from ._patch import Function, answer, refuse, replace, show

_CAPABILITY = 9, 0  # The device is the one that the emulator describes to an extension.
_MEMORY = 16 << 30
_DO_NOTHING = """empty_cache init ipc_collect reset_accumulated_memory_stats reset_max_memory_allocated
    reset_max_memory_cached reset_peak_memory_stats set_per_process_memory_fraction set_sync_debug_mode synchronize"""
_ARE_ZERO = """device_memory_used get_sync_debug_mode max_memory_allocated max_memory_cached max_memory_reserved
    memory_allocated memory_cached memory_reserved memory_usage utilization"""


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        self.enable_timing = enable_timing
        self.seconds: float | None = None

    def record(self, stream: object = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self.enable_timing and end_event.enable_timing):
            raise RuntimeError("an event has no time; create both with enable_timing=True")
        if self.seconds is None or end_event.seconds is None:
            raise RuntimeError("an event has no time; record both first")
        return (end_event.seconds - self.seconds) * 1000

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass


class Stream:
    cuda_stream = 0

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.priority = priority
        self.outer: list[Stream] = []

    @property
    def device(self) -> torch.device:
        return _device.current()

    def __enter__(self) -> "Stream":
        self.outer.append(_streams.current)
        _streams.current = self
        return self

    def __exit__(self, *error: object) -> None:
        _streams.current = self.outer.pop()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def wait_event(self, event: Event) -> None:
        pass

    def wait_stream(self, stream: "Stream") -> None:
        pass

    def synchronize(self) -> None:
        pass


_DEFAULT_STREAM = Stream()
_streams = SimpleNamespace(current=_DEFAULT_STREAM)


class _OnDevice(nullcontext[None]):
    """`torch.cuda.device` and `device_of`. A tensor that is made inside is on the process's one device."""

    def __init__(self, device: object) -> None:
        super().__init__()


def install() -> None:
    torch_private.on_starting_cuda(_refuse_the_rest)
    _install_questions()
    _set(torch.cuda, _devices() | _streams_and_events())
    for module in torch.cuda, torch.cuda.memory:
        _set(module, _memory())
    for module in torch.cuda, torch.cuda.random:
        _set(module, _random())
    for module in torch.cuda, torch.cuda.graphs:
        _set(module, {"is_current_stream_capturing": lambda: False, "CUDAGraph": _Graph, "graph": _Graph})
        _set(module, dict.fromkeys(["graph_pool_handle", "make_graphed_callables"], _Graph))
    _set(torch.cuda.nvtx, dict.fromkeys(["mark", "range_end", "range_pop", "range_push", "range_start"], _zero))
    _set(torch.cuda.profiler, dict.fromkeys(["start", "stop"], _nothing))
    vars(torch.cuda)["default_generators"] = defaultdict(lambda: torch.default_generator)


def _set(module: ModuleType, members: dict[str, Function]) -> None:
    vars(module).update({name: member for name, member in members.items() if hasattr(module, name)})


def _nothing(*args: object, **kwargs: object) -> None:
    pass


def _zero(*args: object, **kwargs: object) -> int:
    return 0


def _refuse_the_rest() -> NoReturn:
    refuse("this use of CUDA", "leave out the call, or give it the device 'cpu'")


class _Graph:
    def __init__(self, *args: object, **kwargs: object) -> None:
        refuse("CUDA graphs", "turn them off in the program")


def _install_questions() -> None:
    """torch's own code must find no GPU, even on a node that has one."""
    for module in torch.cuda, torch.accelerator:
        replace(module, "is_available", lambda: False)
        replace(module, "device_count", lambda: 0)
    answer(torch.cuda, "is_available", lambda: True)
    answer(torch.cuda, "is_initialized", lambda: True)
    answer(torch.cuda, "device_count", _device.count)
    answer(torch.backends.cuda, "is_built", lambda: True)
    show(torch.version, "cuda", lambda: _device.CUDA_VERSION)
    accelerator: dict[str, Function] = {
        "is_available": lambda: True,
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "device_count": _device.count,
        **dict.fromkeys(["current_device_index", "current_device_idx"], lambda: _device.current().index),
        **dict.fromkeys(["set_device_index", "set_device_idx"], _set_device),
        **_streams_and_events(),
        **_memory(),
    }
    for name, pretence in accelerator.items():
        if hasattr(torch.accelerator, name):
            answer(torch.accelerator, name, pretence)


def _set_device(device: object) -> None:
    if not isinstance(device, int) and not _device.is_cuda(device):
        raise ValueError(f"device is {device!r}; pass a CUDA device")
    _device.real(device)


def _properties(device: object = None) -> SimpleNamespace:
    return SimpleNamespace(
        name=f"accelops --cuda-as {os.environ['_ACCELOPS_CUDA_AS']}",
        major=_CAPABILITY[0],
        minor=_CAPABILITY[1],
        total_memory=_MEMORY,
        multi_processor_count=4,
        max_threads_per_multi_processor=2048,
        shared_memory_per_block=48 * 1024,
        warp_size=64 if _device.emulator() == "rocm-emulated" else 32,
        is_integrated=0,
        is_multi_gpu_board=0,
    )


def _devices() -> dict[str, Function]:
    return {
        "current_device": lambda: _device.current().index,
        "set_device": _set_device,
        "device": _OnDevice,
        "device_of": _OnDevice,
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: _properties().name,
        "get_device_capability": lambda device=None: _CAPABILITY,
        "get_arch_list": lambda: ["sm_{}{}".format(*_CAPABILITY)],
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_tf32_supported": lambda: False,
        "can_device_access_peer": lambda device, peer_device: False,
    }


def _streams_and_events() -> dict[str, Function]:
    return {
        "Event": Event,
        "Stream": Stream,
        "stream": lambda stream: stream or nullcontext(),
        "current_stream": lambda device=None: _streams.current,
        "default_stream": lambda device=None: _DEFAULT_STREAM,
        "set_stream": lambda stream: setattr(_streams, "current", stream),
    }


def _memory() -> dict[str, Function]:
    """Nothing is in a GPU's memory, so every statistic is 0."""
    return {
        **dict.fromkeys(_DO_NOTHING.split(), _nothing),
        **dict.fromkeys(_ARE_ZERO.split(), _zero),
        **dict.fromkeys(["mem_get_info", "get_memory_info"], lambda device=None: (_MEMORY, _MEMORY)),
        "memory_stats": lambda device=None: defaultdict(int),
        "memory_snapshot": lambda: [],
        "memory_summary": lambda device=None, abbreviated=False: "accelops run --cuda-as uses no GPU memory",
    }


def _set_rng_state(new_state: Tensor, device: object = None) -> None:
    """A real GPU's state is a seed and an offset. Its numbers cannot be continued, so it becomes a seed."""
    if new_state.numel() == 16:
        torch.default_generator.manual_seed(sum(new_state.clone().view(torch.int64).tolist()) % 2**63)
    else:
        torch.default_generator.set_state(new_state)


def _random() -> dict[str, Function]:
    """The CPU's generator draws every number, so it is the GPU's too."""
    generator: Any = torch.default_generator

    def set_all(new_states: list[Tensor]) -> None:
        for state in list(new_states)[:1]:
            _set_rng_state(state)

    return {
        **dict.fromkeys(["manual_seed", "manual_seed_all"], lambda seed: _nothing(generator.manual_seed(int(seed)))),
        **dict.fromkeys(["seed", "seed_all"], lambda: _nothing(generator.seed())),
        "initial_seed": lambda: generator.initial_seed(),
        "get_rng_state": lambda device="cuda": generator.get_state(),
        "get_rng_state_all": lambda: [generator.get_state() for _ in range(_device.count())],
        "set_rng_state": _set_rng_state,
        "set_rng_state_all": set_all,
    }
