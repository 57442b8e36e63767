"""What is inside the values that anyone's code takes and returns: containers, dataclasses, caches and arrays."""

import copy
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from typing import TypeVar

import numpy
import torch
from torch import Tensor
from torch.nn import Module

from .._core.torch_private import keystr, tree_leaves_with_path, tree_map

T = TypeVar("T")
_ARRAYS = numpy.ndarray, numpy.generic
_ATOMS = Tensor, Module, *_ARRAYS, str, bytes, range, Enum, numbers.Number, torch.dtype, torch.device


def leaves(value: object, name: str, inside: tuple[int, ...] = ()) -> Iterator[tuple[str, object]]:
    """Everything in a value that has no parts, each with the expression that reaches it."""
    if id(value) in inside:  # An object may refer to one that holds it.
        return
    parts = _parts(value)
    if parts is None:
        yield name, value
        return
    for step, part in parts.items():
        yield from leaves(part, name + step, inside=(*inside, id(value)))


def _parts(value: object) -> dict[str, object] | None:
    if isinstance(value, _ARRAYS) and value.dtype.kind not in "biufc":  # It holds strings or objects.
        return {f"[{index}]": part for index, part in enumerate(value.ravel().tolist())}
    if isinstance(value, _ATOMS) or _is_code(value):
        return None
    children = tree_leaves_with_path(value, is_leaf=lambda each: each is not value)
    if not children or children[0][0]:  # PyTorch knows this kind of container.
        return {keystr(path): child for path, child in children}
    if isinstance(value, Mapping):
        return {f"[{key!r}]": part for key, part in value.items()}
    if isinstance(value, Sequence):
        return {f"[{index}]": part for index, part in enumerate(value)}
    if not hasattr(value, "__dict__") and not hasattr(value, "__slots__"):
        return None
    slots = [name for name, _ in inspect.getmembers(type(value), inspect.ismemberdescriptor) if name[:2] != "__"]
    attributes = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return {f".{name}": part for name, part in attributes.items()}


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def _is_code(value: object) -> bool:
    return inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)


def tensors(value: object, name: str, buffers: bool = True) -> dict[str, Tensor]:
    """Every tensor in a value, with the parameters of its modules and, if asked, their buffers."""
    found = {}
    for path, leaf in leaves(value, name):
        if isinstance(leaf, Tensor):
            found[path] = leaf
        elif isinstance(leaf, Module):
            for own_name, tensor in (*leaf.named_parameters(), *(leaf.named_buffers() if buffers else ())):
                found[f"{path}.{own_name}".removeprefix(".")] = tensor
    return found


def results(value: object, name: str) -> tuple[dict[str, Tensor], dict[str, object]]:
    """What must be near, as tensors, and what must be equal. What can be neither is refused."""
    near = tensors(value, name)
    equal: dict[str, object] = {}
    for path, leaf in leaves(value, name):
        if isinstance(leaf, (Tensor, Module, torch.dtype, torch.device)) or _is_code(leaf):
            continue  # The dtype and the device differ between the two sides by design.
        if isinstance(leaf, (float, complex)):
            near[path] = torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else torch.complex128)
        elif isinstance(leaf, _ARRAYS):
            near[path] = torch.from_numpy(numpy.array(leaf))
        elif leaf is None or isinstance(leaf, Enum) or type(leaf).__eq__ is not object.__eq__:
            equal[path] = leaf
        else:
            raise TypeError(
                f"{path} is a {type(leaf).__name__}, which cannot be compared; return what it holds, or leave it out"
            )
    return near, equal


def replaced(value: T, tensor: Callable[[Tensor], Tensor], module: Callable[[Module], Module]) -> T:
    """A copy with each tensor and module replaced. A cache that is still empty must not be shared either."""

    def replace(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return tensor(leaf)
        if isinstance(leaf, Module):
            return module(leaf)
        held = {id(each): replace(each) for _, each in leaves(leaf, "") if isinstance(each, (Tensor, Module))}
        if held:
            return copy.deepcopy(leaf, memo=held)
        with suppress(TypeError):  # It holds a lock or a file, which no model fills.
            return leaf if _parts(leaf) is None else copy.deepcopy(leaf)
        return leaf

    result: T = tree_map(replace, value)
    return result
