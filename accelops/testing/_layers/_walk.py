"""Running a model, and stopping at each point where its two sides are compared.

A point is the entry of a layer, its exit, or the input of a function that jumps. Between points lies a piece.
"""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from ..._core import torch_private
from .. import _contents, _nearness
from .._sample import Named
from .._side import Side
from . import _choices, _graph

Path = tuple[tuple[str, int], ...]  # Each step has a name, and counts the earlier ones of that name in its caller.
Arguments = tuple[tuple[object, ...], dict[str, object]]
_END = "the end"
_ONE_AT_A_TIME = threading.RLock()  # A walk replaces `Module.__call__`.


@dataclass
class Call:
    """One call of a layer, or of the function that was given."""

    path: Path
    title: str
    dtype: torch.dtype = torch.float64  # This is the lowest precision that its own code has met so far.
    steps: Counter[str] = field(default_factory=Counter)
    has_layers: bool = False

    def step(self, name: str) -> Path:
        self.steps[name] += 1
        return (*self.path, (name, self.steps[name]))

    def meet(self, *dtypes: torch.dtype) -> None:
        self.dtype = _nearness.lowest([self.dtype, *dtypes])


class Point(NamedTuple):
    path: Path
    call: Call  # Its code has made the point's tensors.
    where: str
    is_last: bool = False


class Walk(TorchFunctionMode, ABC):
    """The model runs as it is, except that each layer's inputs and outputs begin a new piece of autograd's graph."""

    def __init__(self, side: Side) -> None:
        self.side = side
        self.calls = [Call(path=(), title="fn_or_module")]
        self.seeds = _graph.Seeds()
        self.busy = False  # The walk's own work is running, and not the model's.
        self._names = _names(side.layers())
        self._thread = threading.get_ident()
        self._never_compiled = torch.compiler.disable(Walk._call_function)  # A compiled graph calls functions too.

    @abstractmethod
    def follows(self, path: Path, inputs: Named) -> bool:
        """Whether both sides make this call. One that only a single side makes counts as its caller's own code."""

    @abstractmethod
    def visit(self, point: Point, values: Named, ends: Named) -> Mapping[str, str]:
        """`ends` are those of the values that are to be differentiated. Gives the `first_names` on the device."""

    @abstractmethod
    def choose(self, point: Point, name: str, function: Callable[..., object], arguments: Arguments) -> object:
        """Call a function that jumps."""

    def run(self) -> None:
        for name, tensor in self.side.sources.items():
            _graph.mark(tensor, _graph.Source(key=name, name=name))
        root = self.calls[0]
        root.meet(*(tensor.dtype for tensor in self.side.operands()))
        with self._watching():
            self.side.forward()
        with self._working():
            where = "the code after the last layer" if root.has_layers else root.title
            point = Point(root.step(_END), root, where, is_last=True)
            self.visit(point, values=self.side.outputs | self.side.state, ends=self.side.outputs)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """A hook would run inside the layer's own hooks, which are a part of what is to be checked."""
        with _ONE_AT_A_TIME, self:
            original = Module.__call__

            def call(layer: Module, /, *args: object, **kwargs: object) -> object:
                if self._is_away() or id(layer) not in self._names:
                    return original(layer, *args, **kwargs)
                return self._call_layer(original, layer, (args, kwargs))

            with patch.object(Module, "__call__", call):
                yield

    def _is_away(self) -> bool:
        if torch.compiler.is_compiling():
            return True
        return self.busy or threading.get_ident() != self._thread or torch_private.transforms_active()

    @contextmanager
    def _working(self) -> Iterator[None]:
        self.busy = True
        try:
            yield
        finally:
            self.busy = False

    def _call_layer(self, original: Callable[..., object], layer: Module, arguments: Arguments) -> object:
        caller, name = self.calls[-1], self._names[id(layer)]
        path = caller.step(name)
        with self._working():
            inputs = _tensors_in(arguments)
            followed = self.follows(path, inputs)
        if not followed:
            return original(layer, *arguments[0], **arguments[1])

        call = Call(path, title=_title(name, layer, number=path[-1][1]))
        with self._working():
            call.meet(*(tensor.dtype for tensor in (*inputs.values(), *layer.parameters())))
            versions = {key: torch_private.version(tensor) for key, tensor in inputs.items()}
            args, kwargs = self._enter(call, arguments, inputs)
        self.calls.append(call)
        try:
            result = original(layer, *args, **kwargs)
            with self._working():
                changed = [(key, each) for key, each in inputs.items() if torch_private.version(each) != versions[key]]
                return self._leave(call, result, state=_dense([*changed, *layer.named_buffers(recurse=False)]))
        finally:
            self.calls.pop()

    def _enter(self, call: Call, arguments: Arguments, inputs: Named) -> Arguments:
        caller = self.calls[-1]
        caller.has_layers = True
        point = Point(call.path, caller, f"the code of {caller.title} before it calls {call.title}")
        starts = _Starts(inputs, self.visit(point, values=inputs, ends=inputs), path=point.path, owner="")
        args = tuple(starts.within(value, f"input[{index}]") for index, value in enumerate(arguments[0]))
        return args, {key: starts.within(value, f"kwargs[{key!r}]") for key, value in arguments[1].items()}

    def _leave(self, call: Call, result: object, state: Named) -> object:
        outputs = _dense(_contents.leaves(result, "output"))
        values = outputs | {f"after the call, {key}": tensor for key, tensor in state.items()}
        where = f"the code of {call.title} outside its layers" if call.has_layers else call.title
        point = Point(call.step(_END), call, where)
        first = self.visit(point, values=values, ends=outputs)
        self.calls[-2].meet(*(tensor.dtype for tensor in outputs.values()))
        owner = f"{call.path[-1][0] or 'the model'}'s "
        return _Starts(outputs, first, path=point.path, owner=owner).within(result, "output")

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if self._is_away():
            return function(*args, **kwargs)
        return self._never_compiled(self, function, args, kwargs)

    def _call_function(
        self, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        call = self.calls[-1]
        if function in (torch.autograd.grad, torch.autograd.backward, Tensor.backward) and call.has_layers:
            raise ValueError(
                f"{call.title} differentiates its own layers, between which by_layer=True cuts the graph; "
                "pass the model that it differentiates, or leave by_layer out"
            )
        name = _choices.name_of(function, args, kwargs)
        if name is None:
            return function(*args, **kwargs)
        step = f"{name} at {_choices.call_site()}"
        point = Point(call.step(step), call, f"the code of {call.title} before {step}")
        with self._working():
            return self.choose(point, name, function, (args, kwargs))


class _Starts:
    """The tensors at a point, as the beginnings of the next pieces."""

    def __init__(self, tensors: Named, first: Mapping[str, str], path: Path, owner: str) -> None:
        self._first = first
        self._cut = {
            name: _graph.cut(tensor, _graph.Source(key=(path, name), name=owner + name))
            for name, tensor in tensors.items()
            if tensor.requires_grad and first.get(name) == name
        }

    def within(self, value: object, name: str) -> object:
        """Only a tuple is rebuilt, as the model may go on to change a list or an object. Those continue their piece."""
        if type(value) is tuple:
            return tuple(self.within(each, f"{name}[{index}]") for index, each in enumerate(value))
        return self._cut.get(self._first.get(name, name), value)


def first_names(tensors: Named) -> dict[str, str]:
    """For each tensor, the first name under which it was given. Attention asks whether its query is its key."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}


def floating_in(arguments: Arguments) -> Named:
    return {name: tensor for name, tensor in _tensors_in(arguments).items() if tensor.is_floating_point()}


def _tensors_in(arguments: Arguments) -> Named:
    """Those in containers. An object among the inputs is mostly a cache, which every layer gets."""
    named = {"input": arguments[0], "kwargs": arguments[1]}
    return _dense(
        (name + torch_private.keystr(path), leaf)
        for name, value in named.items()
        for path, leaf in torch_private.tree_leaves_with_path(value)
    )


def _dense(leaves: Iterable[tuple[str, object]]) -> Named:
    return {name: leaf for name, leaf in leaves if isinstance(leaf, Tensor) and _contents.is_dense(leaf)}


def _names(layers: Mapping[str, Module]) -> dict[int, str]:
    """A compiled module is one layer."""
    compiled = [layer for layer in layers.values() if torch_private.is_compiled(layer)]
    inside = {id(each) for layer in compiled for child in layer.children() for each in child.modules()}
    return {id(layer): name for name, layer in layers.items() if id(layer) not in inside}


def _title(name: str, layer: Module, number: int) -> str:
    again = f", call {number}" if number > 1 else ""
    return f"{name or 'the model'} ({type(layer).__name__}{again})"
