"""Making tensors "on the GPU", moving them there and back, and asking where they are.

A real transfer copies, and a move to where a tensor already is does not. So the storage of a tensor that the program
makes or moves is marked with its side. A computed tensor has no mark. It says that it is on the GPU, so that it reaches
the program's CUDA code, and a move to either side copies it.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..._core import torch_private
from . import _device
from ._device import CPU, is_cuda, real
from ._patch import Function, answer, around, caller, is_program, replace

_FACTORIES = """arange bartlett_window blackman_window empty empty_permuted empty_strided eye from_file from_numpy
    full hamming_window hann_window kaiser_window linspace logspace ones rand randint randn randperm range scalar_tensor
    sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor sparse_csc_tensor sparse_csr_tensor
    tensor tril_indices triu_indices zeros"""
#: Without a `device`, these follow another tensor.
_FOLLOWERS = "empty_like empty_quantized full_like normal ones_like rand_like randint_like randn_like zeros_like"
_METHODS = "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros"
_TYPES = "BFloat16 Bool Byte Char Double Float Half Int Long Short"
_HOST, _PINNED, _GPU = "host", "pinned", "gpu"
_side_of_default_type = _HOST


def install() -> None:
    with CPU:
        torch.empty(0)  # `with torch.device` lists the factories at its first use, and must list the originals.
    for name in _FACTORIES.split():
        _factory(torch, name, follows=False)
    for name in _FOLLOWERS.split():
        _factory(torch, name, follows=True)
    for name in _METHODS.split():
        _factory(Tensor, name, follows=True)
    for name in "fftfreq", "rfftfreq":
        _factory(torch.fft, name, follows=False)
    for name in "nested_tensor", "as_nested_tensor":
        _factory(torch.nested, name, follows=True)
    for operator in torch.ops.aten.ones, torch.ops.aten.ones.default:
        _operators(type(operator))
    _install_conversions()
    _install_transfers()
    _install_questions()
    _install_types()
    _install_defaults()
    torch.Generator = _Generator  # type: ignore[misc]
    torch.serialization.register_package(15, lambda storage: None, _restored)  # CUDA's own comes at 20.
    if hasattr(torch.jit, "load"):  # torch 2.16 has none.
        around(torch.jit, "load", _load_script)
    around(torch.utils.data.DataLoader, "__init__", _loader)
    os.register_at_fork(after_in_child=_device.forget)


def _side(tensor: Tensor) -> str | None:
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return None  # A trace is checked on copies of its inputs, which have no marks.
    with suppress(RuntimeError, ValueError):  # A sparse, lazy or transformed tensor has no storage.
        return getattr(tensor.untyped_storage(), "accelops_side", None)
    return None


def is_on_host(tensor: Tensor) -> bool:
    return _side(tensor) in (_HOST, _PINNED)


def _marked(tensor: Tensor, side: str | None) -> Tensor:
    if side is not None and type(tensor) is Tensor:
        with suppress(RuntimeError):
            vars(tensor.untyped_storage())["accelops_side"] = side
    return tensor


def _side_of(device: object) -> str | None:
    if is_cuda(device):
        return _GPU
    return _HOST if isinstance(device, str | torch.device) and torch.device(device).type == "cpu" else None


def _factory(owner: Any, name: str, follows: bool) -> None:
    original = getattr(owner, name)

    def make(*args: object, **kwargs: Any) -> Tensor:
        device = kwargs.get("device")
        if is_cuda(device):
            return _marked(original(*args, **kwargs | {"device": real(device)}), _GPU)
        if kwargs.get("pin_memory"):
            return _marked(original(*args, **kwargs | {"pin_memory": False}), _PINNED)
        made: Tensor = original(*args, **kwargs)
        if not is_program(caller()) or "out" in kwargs:
            return made
        if device is not None:
            return _marked(made, _side_of(device))
        return made if follows or any(isinstance(each, Tensor) for each in args) else _marked(made, _default_side())

    replace(owner, name, make)
    torch_private.script_as(make, original)


def _operators(kind: type) -> None:
    """Those in `torch.ops` take a `device` too."""
    original = kind.__call__

    def call(operator: object, /, *args: object, **kwargs: object) -> object:
        if is_cuda(kwargs.get("device")) and is_program(caller()):
            kwargs["device"] = real(kwargs["device"])
        return original(operator, *args, **kwargs)

    replace(kind, "__call__", call)


def _install_conversions() -> None:
    """These share their argument's memory if they can."""
    as_tensor, asarray = torch.as_tensor, torch.asarray

    def converted(data: object, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
        if is_cuda(device):
            return as_tensor(data, dtype=dtype).to(device)
        return as_tensor(data, dtype=dtype, device=device)

    def as_array(obj: object, **kwargs: Any) -> Tensor:
        if not is_cuda(kwargs.get("device")):
            return asarray(obj, **kwargs)
        kwargs["device"] = real(kwargs["device"])
        if not isinstance(obj, Tensor) or _side(obj) != _GPU:
            kwargs["copy"] = True
        return _marked(asarray(obj, **kwargs), _GPU)

    replace(torch, "as_tensor", converted)
    replace(torch, "asarray", as_array)
    torch_private.script_as(converted, as_tensor)


def _moves_for_program(frame: FrameType) -> bool:
    return is_program(frame) or frame.f_globals.get("__name__") == torch.nn.Module.__module__


def _beside(other: Tensor, tensor: Tensor, converted: Tensor) -> Tensor:
    """A conversion to another tensor's type also moves to that tensor's side."""
    if converted is tensor and is_on_host(tensor) != is_on_host(other):
        converted = tensor.clone()
    return converted if converted is tensor else _marked(converted, _side(other))


def _install_transfers() -> None:
    original, original_type_as = Tensor.to, Tensor.type_as

    def move(tensor: Tensor, side: str, *args: Any, **kwargs: Any) -> Tensor:
        if tensor.is_meta:
            return original(tensor, CPU, *args, **kwargs)
        is_there = is_on_host(tensor) if side == _HOST else _side(tensor) == _GPU
        if not is_there and len(args) < 3:  # The third would be `copy`.
            kwargs["copy"] = True
        moved = original(tensor, CPU, *args, **kwargs)
        return moved if moved is tensor else _marked(moved, side)

    def to(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        if torch.nn.parameter.is_lazy(tensor):  # It allows only the original method.
            tensor = tensor.data
        device = args[0] if args else kwargs.get("device")
        side = _side_of(device)
        for_program = _moves_for_program(caller())
        if side == _GPU or (side == _HOST and for_program):
            real(device)
            kwargs.pop("device", None)
            return move(tensor, side, *args[1:], **kwargs)
        result = original(tensor, *args, **kwargs)
        if for_program and isinstance(device, Tensor):
            return _beside(device, tensor, result)
        return _marked(result, _side(tensor)) if for_program and result is not tensor else result

    def type_as(tensor: Tensor, other: Tensor) -> Tensor:
        result = original_type_as(tensor, other)
        return _beside(other, tensor, result) if is_program(caller()) else result

    def cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
        if device is not None and not is_cuda(device):
            raise RuntimeError(f"device is {device!r}; pass a CUDA device to .cuda()")
        return to(tensor, "cuda" if device is None else device, **kwargs)

    def cpu(tensor: Tensor, **kwargs: Any) -> Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            tensor = tensor.data
        if _moves_for_program(caller()):
            return move(tensor, _HOST, **kwargs)
        return original(tensor, CPU, **kwargs)

    def pinned(tensor: Tensor, device: object = None) -> Tensor:
        return tensor if _side(tensor) == _PINNED else _marked(tensor.clone(), _PINNED)

    replace(Tensor, "to", to)
    replace(Tensor, "type_as", type_as)
    replace(Tensor, "cuda", cuda)
    replace(Tensor, "cpu", cpu)
    replace(Tensor, "pin_memory", pinned)
    replace(Tensor, "is_pinned", lambda tensor, device=None: _side(tensor) == _PINNED)
    replace(Tensor, "record_stream", lambda tensor, stream: None)
    replace(PackedSequence, "cuda", lambda packed, device="cuda", non_blocking=False: packed.to(device))
    around(torch.nn.Module, "to", _module_to)
    for storage in torch.UntypedStorage, torch.TypedStorage:
        replace(storage, "cuda", lambda storage, device=None, non_blocking=False: storage.clone())


def _module_to(original: Function, module: torch.nn.Module, *args: object, **kwargs: object) -> object:
    """A torch without CUDA does not take a number for a device."""
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = f"cuda:{kwargs['device']}"
    return original(module, *args, **kwargs)


def _install_questions() -> None:
    """To the program, a tensor that has data is on the GPU, unless the program has put it on the host."""
    is_cpu = Tensor.is_cpu.__get__  # type: ignore[attr-defined]

    def asking(original: Function, pretence: Callable[[], object]) -> Function:
        def ask(tensor: Tensor) -> object:
            pretends = is_program(caller()) and is_cpu(tensor) and not is_on_host(tensor)
            return pretence() if pretends else original(tensor)

        return ask

    for name, pretence in {"device": _device.current, "is_cuda": lambda: True, "is_cpu": lambda: False}.items():
        setattr(Tensor, name, property(asking(getattr(Tensor, name).__get__, pretence)))
    replace(Tensor, "get_device", asking(Tensor.get_device, lambda: _device.current().index))
    packed_is_cuda = property(lambda packed: is_program(caller()) and not is_on_host(packed.data))
    PackedSequence.is_cuda = packed_is_cuda  # type: ignore[assignment, method-assign]


class _LegacyType(type):
    """The class of `torch.cuda.FloatTensor` and its like."""

    on_cpu: Any

    def __call__(cls, *args: object, device: object = None) -> Tensor:
        real(device)
        return _marked(cls.on_cpu(*args).clone(), _GPU)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.on_cpu) and not is_on_host(instance)


def _on_cpu(kind: object) -> object:
    if isinstance(kind, _LegacyType):
        return kind.on_cpu
    return kind.replace("torch.cuda.", "torch.") if isinstance(kind, str) else kind


def _install_types() -> None:
    for name in (f"{each}Tensor" for each in _TYPES.split()):
        on_cpu = getattr(torch, name)
        members = {"on_cpu": on_cpu, "dtype": on_cpu.dtype, "is_cuda": True, "__module__": "torch.cuda"}
        setattr(torch.cuda, name, _LegacyType(name, (), members))
    original: Function = Tensor.type

    def typed(tensor: Tensor, dtype: object = None, *args: object, **kwargs: object) -> object:
        if dtype is None:
            name = original(tensor)
            pretends = is_program(caller()) and tensor.is_cpu and not is_on_host(tensor)
            return name.replace("torch.", "torch.cuda.") if pretends else name
        if _on_cpu(dtype) != dtype:
            tensor = tensor.cuda()
        elif not isinstance(dtype, torch.dtype) and _moves_for_program(caller()) and not is_on_host(tensor):
            return _marked(original(tensor, dtype, *args, **kwargs).clone(), _HOST)
        return original(tensor, _on_cpu(dtype), *args, **kwargs)

    replace(Tensor, "type", typed)


def _install_defaults() -> None:
    get_default = torch.get_default_device

    def create(original: Function, mode: Any, device: object) -> None:
        original(mode, real(device))
        mode.accelops_side = _side_of(device)

    def set_type(original: Function, kind: object) -> None:
        global _side_of_default_type
        original(_on_cpu(kind))
        _side_of_default_type = _HOST if _on_cpu(kind) == kind else _GPU

    around(torch_private.device_context(), "__init__", create)
    around(torch, "set_default_tensor_type", set_type)
    answer(torch, "get_default_device", lambda: _device.current() if _default_side() == _GPU else get_default())


def _default_side() -> str | None:
    sides = [mode.accelops_side for mode in torch_private.function_modes() if hasattr(mode, "accelops_side")]
    return sides[-1] if sides else _side_of_default_type


_RealGenerator = torch.Generator


class _GeneratorType(type(_RealGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _RealGenerator)


class _Generator(_RealGenerator, metaclass=_GeneratorType):
    def __new__(cls, device: Any = "cpu") -> Any:
        return _RealGenerator(CPU if is_cuda(device) else device)


def _restored(storage: Any, location: str) -> Any:
    """A checkpoint may come from any GPU, and `map_location` may name any."""
    return storage if is_cuda(location) else None


def _load_script(original: Function, f: object, map_location: object = None, *args: object, **kwargs: object) -> object:
    return original(f, CPU if map_location is None or is_cuda(map_location) else map_location, *args, **kwargs)


def _loader(original: Function, loader: torch.utils.data.DataLoader[object], *args: object, **kwargs: object) -> None:
    """torch would pin nothing either, but it would warn that there is no GPU."""
    original(loader, *args, **kwargs)
    loader.pin_memory = False
