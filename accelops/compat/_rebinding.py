"""Running someone's function with some of its global names bound to other things.

Patching its module would change every other model too. So the same code gets a copy of the module's names.
"""

import dis
from collections.abc import Callable, Iterable, Mapping
from types import CellType, CodeType, FunctionType, ModuleType

import torch

#: From a global's name and value to what takes its place, which is mostly the value itself.
Substitute = Callable[[str, object], object]

_ABSENT = object()
_MODULE_DEPTH = 3  # This is enough for `torchvision.ops.deform_conv.deform_conv2d`.


def rebound(function: FunctionType, substitute: Substitute) -> Callable[..., object]:
    """The function with the substitutes, or the function itself if it uses none.

    They reach it through its decorators, through modules that it names, and in the functions that it calls by name.
    """
    twin = _Twin(function, substitute)
    if twin.function is function:
        return function

    def call(*args: object, **kwargs: object) -> object:
        if not torch.compiler.is_compiling():
            twin.refresh()
        return twin.function(*args, **kwargs)

    return call


class _Twin:
    def __init__(self, original: FunctionType, substitute: Substitute) -> None:
        self.original = original
        self.substitute = substitute
        #: Each name that was ever copied, with its namespace and the value that the copy was made from.
        self.copied: dict[tuple[int, str], tuple[Mapping[str, object], object]] = {}
        self.function = self._of_function(original, follow_calls=True)

    def refresh(self) -> None:
        """The program may have assigned to a name since it was copied."""
        copied = list(self.copied.items())
        if any(namespace.get(name, _ABSENT) is not value for (_, name), (namespace, value) in copied):
            self.function = self._of_function(self.original, follow_calls=True)
            for (_, name), (namespace, _) in copied:
                self._note(namespace, [name])

    def _note(self, namespace: Mapping[str, object], names: Iterable[str]) -> None:
        self.copied |= {(id(namespace), name): (namespace, namespace.get(name, _ABSENT)) for name in names}

    def _of_function(self, function: FunctionType, follow_calls: bool) -> FunctionType:
        names = {name for code in _codes(function.__code__) for name in code.co_names}
        namespace = function.__globals__
        changes = self._changes(namespace, names, follow_calls, _MODULE_DEPTH)
        if changes and not _assigns_a_global(function):
            self._note(namespace, names)
            # torch.compile would look the globals up again in the module that `__name__` names.
            namespace = {name: value for name, value in namespace.items() if name != "__name__"} | changes
        closure = function.__closure__
        if closure and type(wrapped := vars(function).get("__wrapped__")) is FunctionType:
            inner = self._of_function(wrapped, follow_calls)
            if inner is not wrapped and any(_holds(cell, wrapped) for cell in closure):
                closure = tuple(CellType(inner) if _holds(cell, wrapped) else cell for cell in closure)
        if namespace is function.__globals__ and closure is function.__closure__:
            return function
        code = function.__code__.replace()  # The copy keeps their compiled graphs apart.
        twin = FunctionType(code, namespace, function.__name__, function.__defaults__, closure)
        twin.__kwdefaults__ = function.__kwdefaults__
        twin.__module__ = function.__module__
        return twin

    def _changes(
        self, namespace: Mapping[str, object], names: set[str], follow_calls: bool, depth: int
    ) -> dict[str, object]:
        changes = {}
        for name in sorted(names & namespace.keys()):
            found = namespace[name]
            value = found._viewed if type(found) is View else found
            ours = self.substitute(name, value)
            if ours is value and type(value) is FunctionType and follow_calls and is_foreign(value):
                ours = self._of_function(value, follow_calls=False)
            elif ours is value and type(value) is ModuleType and depth and value is not torch:
                inner = self._changes(vars(value), names, follow_calls, depth - 1)
                self._note(vars(value), inner)
                ours = View(value, inner) if inner else value
            if ours is not value:
                changes[name] = ours
        return changes


class View:
    """A module with a few other attributes."""

    def __init__(self, module: ModuleType, changes: Mapping[str, object]) -> None:
        vars(self).update(changes, _viewed=module)

    def __getattr__(self, name: str) -> object:
        return getattr(self._viewed, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._viewed, name, value)


def is_foreign(value: object) -> bool:
    """Whether this function or class is neither PyTorch's nor ours."""
    return str(getattr(value, "__module__", "")).partition(".")[0] not in ("torch", "accelops")


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # It is empty.
        return False


def _codes(code: CodeType) -> list[CodeType]:
    """With its comprehensions and inner functions."""
    return [code, *(inner for each in code.co_consts if isinstance(each, CodeType) for inner in _codes(each))]


def instructions(function: FunctionType) -> list[dis.Instruction]:
    return [step for code in _codes(function.__code__) for step in dis.get_instructions(code)]


def _assigns_a_global(function: FunctionType) -> bool:
    return any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in instructions(function))
