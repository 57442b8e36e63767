"""Runs a program's own copy of `softsplat.py` without cupy, and then gives it our kernels. Its edits and extras stay.

Like the finder, this file imports neither torch nor accelops.
"""

import ast
import functools
import re
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace
from typing import Any

from . import _sources

#: For each `autograd.Function`, the kernels of its output and of its two gradients.
_KERNELS = {
    "softsplat_func": ["softsplat_out", "softsplat_ingrad", "softsplat_flowgrad"],
    "_FunctionSoftsplat": [f"kernel_Softsplat_update{each}" for each in ("Output", "GradInput", "GradFlow")],
}
_SCATTER = ["atomicAdd"] * 4  # A fork that keeps the largest value, or has other corners, is another operator.
#: The digest of the three together, in each version that their author has published.
_PUBLISHED = "09cd9a8cc1 9514dd590a eafe5ea70d c1abf01388 0b4c1050bb"


def serve(spec: ModuleSpec, force: bool) -> None:
    """Give the spec our loader if its file is such a copy. Edited kernels are an original that wins, given cupy."""
    if type(spec.loader) is not SourceFileLoader:
        return
    try:
        source = spec.loader.get_source(spec.name) or ""
        if "cupy" not in source or "softsplat" not in source.lower():
            return
        tree = ast.parse(source, spec.loader.path)
    except (ImportError, SyntaxError, ValueError):  # The import itself reports these.
        return
    for node, names in _KERNELS.items():
        kernels = _kernels(tree, names)
        if not (_has_function(tree, node) and len(kernels) == 3 and re.findall(r"atomic\w+", kernels[0]) == _SCATTER):
            continue
        is_trusted = force or _sources.digest("".join(kernels)) in _PUBLISHED.split()
        if is_trusted or not find_spec("cupy"):
            spec.loader = _Loader(spec.name, spec.loader.path, tree, node, is_trusted)
            return


def _kernels(tree: ast.Module, names: list[str]) -> list[str]:
    texts = [each.value for each in ast.walk(tree) if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    found = [text for name in names for text in texts if re.search(rf"__global__[^{{;]*\b{name}\s*\(", text)]
    return [_sources.without_comments(text) for text in found]


def _has_function(tree: ast.Module, node: str) -> bool:
    """Whether that class is there, and takes just a map and a flow."""
    methods = [
        method for each in tree.body if isinstance(each, ast.ClassDef) and each.name == node for method in each.body
    ]
    return any(
        isinstance(each, ast.FunctionDef) and each.name == "forward" and len(each.args.args) == 3 for each in methods
    )


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, tree: ast.Module, node: str, is_trusted: bool) -> None:
        super().__init__(name, path)
        self.tree = tree
        self.node = node
        self.is_trusted = is_trusted

    def exec_module(self, module: ModuleType) -> None:
        if not self.is_trusted:
            warnings.warn(
                f"accelops stands in for the kernels of {self.path}, which need cupy. They differ from every version "
                "that accelops knows, and the stand-in computes what those do. Install cupy to run the file itself; "
                "--force accepts the stand-in without this warning",
                RuntimeWarning,
                stacklevel=2,
            )
        tree = _WithoutCupy(vars(module)).visit(self.tree)
        exec(compile(tree, self.path, "exec", dont_inherit=True), vars(module))
        import_module("accelops.compat._softsplat").amend(module, self.node)


class _WithoutCupy(ast.NodeTransformer):
    """Takes `import cupy` out, and gives that name a placeholder among the module's globals."""

    def __init__(self, names: dict[str, object]) -> None:
        self.names = names

    def visit_Import(self, statement: ast.Import) -> ast.stmt:
        self.names.update({each.asname or each.name: _LateCupy() for each in statement.names if each.name == "cupy"})
        statement.names = [each for each in statement.names if each.name != "cupy"]
        return statement if statement.names else ast.copy_location(ast.Pass(), statement)


class _LateCupy:
    """cupy, which is imported only if the copy calls a kernel of its own. As the file runs, it needs only `memoize`."""

    def __init__(self) -> None:
        self.util = self._util = SimpleNamespace(memoize=self.memoize)  # Old versions have it in these.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(_cupy(), name)

    @staticmethod
    def memoize(*args: object, **kwargs: object) -> Callable[..., object]:
        def decorate(function: Callable[..., object]) -> Callable[..., object]:
            memoized = functools.cache(lambda: _cupy().memoize(*args, **kwargs)(function))
            return functools.wraps(function)(lambda *given, **named: memoized()(*given, **named))

        return decorate


def _cupy() -> Any:
    try:
        return import_module("cupy")
    except ImportError as error:
        message = "accelops stands in only for the splatting of this file; install cupy for its other code"
        raise ModuleNotFoundError(message, name="cupy") from error
