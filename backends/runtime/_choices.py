"""Answering `launch.chooses`, where a GPU's host code has two plausible kernels for one call."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakSet

import torch

from accelops.extend import Plan, Tensors

from . import _matrix_units
from ._library import Call, Library

Chooser = Callable[[str, bool], bool]  # It takes a choice's name and its usual answer.
_Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int)


@dataclass(eq=False)
class _Context:
    flipped: Sequence[str]
    met: dict[str, bool] = field(default_factory=dict)


class Choices:
    def __init__(self, capturing: Callable[[], bool]) -> None:
        self._capturing = capturing
        self._contexts: list[_Context] = []  # Every thread sees them, since autograd may run backward on its own.
        self._matrix_units = _matrix_units.MatrixUnits()
        # These have had only usual answers, so the library need not ask again. Deterministic mode has the second set.
        self._settled: tuple[WeakSet[Plan], WeakSet[Plan]] = WeakSet(), WeakSet()

    @contextmanager
    def flipping(self, names: Sequence[str]) -> Iterator[dict[str, bool]]:
        context = _Context(names)
        self._contexts.append(context)
        try:
            yield context.met
        finally:
            self._contexts.remove(context)

    def launch(self, library: Library, plan: Plan, tensors: Tensors, stream: int) -> Call:
        if self._contexts:
            with _answering(library, self._as_asked):
                return library.launch(plan, tensors, stream=stream)
        settled = self._settled[torch.are_deterministic_algorithms_enabled()]
        if plan in settled and not self._matrix_units.failed:
            return library.launch(plan, tensors, stream=stream)
        refused = []

        def once_checked(name: str, usually: bool) -> bool:
            if name != _matrix_units.CHOICE or not usually:
                return usually
            trusted = self._matrix_units.trusted(plan, partial(_launch_trial, library, stream), self._capturing())
            refused.append(not trusted)
            return trusted

        with _answering(library, once_checked):
            call = library.launch(plan, tensors, stream=stream)
        if not any(refused):
            settled.add(plan)
        return call

    def _as_asked(self, name: str, usually: bool) -> bool:
        contexts = list(self._contexts)
        for context in contexts:
            context.met[name] = usually
        return usually != any(name in context.flipped for context in contexts)


def _launch_trial(library: Library, stream: int, plan: Plan, tensors: Tensors, matrix_units: bool) -> bool:
    met = []

    def choose(name: str, usually: bool) -> bool:
        met.append(name)
        return matrix_units if name == _matrix_units.CHOICE else usually

    with _answering(library, choose):
        library.launch(plan, tensors, stream=stream)
    return _matrix_units.CHOICE in met


@contextmanager
def _answering(library: Library, chooser: Chooser) -> Iterator[None]:
    """This thread's launches ask `chooser`. Without one, every choice has its usual answer."""
    failures: list[BaseException] = []

    def answer(name: bytes, usually: int) -> bool:
        try:
            return chooser(name.decode(), bool(usually))
        except BaseException as error:  # ctypes would print it, and go on.
            failures.append(error)
            return False

    exchange = library.symbols.accelops_exchange_chooser
    exchange.argtypes, exchange.restype = [ctypes.c_void_p], ctypes.c_void_p
    callback = _Callback(answer)
    before = exchange(callback)
    try:
        yield
    finally:
        exchange(before)
    if failures:
        raise failures.pop()
