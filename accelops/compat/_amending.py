"""Changes a program's own module once it has run, so that whatever we do not recognise in it stays as it is.

Like the finder, this file imports neither torch nor accelops.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

Change = Callable[[ModuleType], None]
_DONE = "_accelops_amendments"


class Amendment(NamedTuple):
    """After a module whose name ends in `suffix` has run, and if it has all of `names`, it is passed to `change`."""

    suffix: str
    names: tuple[str, ...]
    change: Change


def lazily(file: str, function: str = "amend") -> Change:
    """That function of a file in `_copies/`, which is imported, with torch, only when it is needed."""
    return lambda module: getattr(import_module(f"accelops.compat._copies.{file}"), function)(module)


def ends_in(name: str, suffix: str) -> bool:
    """Only whole parts of the name count. A `*` stands for any text."""
    return fnmatchcase(f".{name}", f"*.{suffix}") if "*" in suffix else f".{name}".endswith(f".{suffix}")


class Interceptor:
    """A finder for `sys.meta_path`, which leaves the finding to the ones after it, and runs some modules itself."""

    def __init__(self) -> None:
        self._asking: set[tuple[int, str]] = set()  # Another finder may ask all the others, and so this one again.

    def intercepts(self, name: str) -> bool:
        raise NotImplementedError

    def execute(self, loader: Any, module: ModuleType, name: str) -> None:
        """Run the module with its own loader."""
        raise NotImplementedError

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not self.intercepts(name):
            return None
        spec = self.ask_the_others(name, path, target)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def ask_the_others(self, name: str, path: Sequence[str] | None, target: ModuleType | None) -> ModuleSpec | None:
        question = threading.get_ident(), name
        if question in self._asking:
            return None
        self._asking.add(question)
        try:
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]
            specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
            return next(filter(None, specs), None)
        finally:
            self._asking.remove(question)


class Amender(Interceptor):
    def __init__(self, amendments: Sequence[Amendment]) -> None:
        super().__init__()
        self.amendments = amendments

    def intercepts(self, name: str) -> bool:
        return any(ends_in(name, each.suffix) for each in self.amendments)

    def execute(self, loader: Any, module: ModuleType, name: str) -> None:
        vars(module).pop(_DONE, None)  # A reload brings the original functions back.
        loader.exec_module(module)
        self.amend(name, module)

    def amend_imported(self) -> None:
        """Code that has already taken a function out of such a module keeps the original."""
        for name, module in list(sys.modules.items()):
            self.amend(name, module)

    def amend(self, name: str, module: ModuleType) -> None:
        for suffix, names, change in self.amendments:
            if not ends_in(name, suffix) or not getattr(module, "__dict__", {}).keys() >= {"__name__", *names}:
                continue
            done = vars(module).setdefault(_DONE, set())
            if (suffix, names) not in done:
                done.add((suffix, names))
                change(module)


class _Loader:
    """The module's own loader, which lets the interceptor run the module."""

    def __init__(self, own: Any, interceptor: Interceptor) -> None:
        self.own = own
        self.interceptor = interceptor

    def __getattr__(self, name: str) -> Any:
        return getattr(self.own, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.own
        self.interceptor.execute(self.own, module, module.__spec__.name)
