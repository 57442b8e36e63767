"""Runs a program's copy of sniklaus' `softsplat.py` or `correlation.py` without cupy, and then gives it our kernels.

Such a file holds its CUDA as strings, by which it is known. The rest of it stays, with any edits and additions.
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
from typing import Any, NamedTuple

from . import _sources


class _File(NamedTuple):
    function: str  #: This is its `autograd.Function`, which takes two tensors.
    kernels: str  #: The names of that function's kernels match this.
    published: str  #: The digest of those kernels together, in their author's versions and in SplatFlow's.
    amender: str  #: This file in `_copies/` has the `amend` for it.


_FILES = [
    _File("softsplat_func", "softsplat_(out|ingrad|flowgrad)", "1d49c5a768 0831496435", "_softsplat"),
    _File(
        "_FunctionSoftsplat", r"kernel_Softsplat_update\w+", "28387e6fae dc39090057 97d0a09edd 2c67ca95f3", "_softsplat"
    ),
    _File(
        "_FunctionCorrelation",
        r"kernel_Correlation_\w+",
        "665a40d419 f08cb0184d 91a241a1ec 8ddca3ef1d",
        "_pwc_correlation",
    ),
]
#: The published functions make their tensors with these alone, and leave all arithmetic to the kernels.
_PLAIN_CALLS = {"contiguous", "double", "float", "new_empty", "new_zeros", "size"}


def serve(spec: ModuleSpec, force: bool) -> None:
    """Give the spec our loader if its file is such a copy. An edited one is an original that wins, if cupy is there."""
    if type(spec.loader) is not SourceFileLoader:
        return
    try:
        source = spec.loader.get_source(spec.name) or ""
        if "cupy" not in source or not any(each.function in source for each in _FILES):
            return
        tree = ast.parse(source, spec.loader.path)
    except (ImportError, SyntaxError, ValueError):  # The import itself reports these.
        return
    for file in _FILES:
        methods, kernels = _methods(tree, file.function), _kernels(tree, file.kernels)
        if "forward" not in methods or len(methods["forward"].args.args) != 3:
            continue
        is_published = _sources.digest("".join(kernels)) in file.published.split()
        if not (is_published or _is_splatting(kernels)) or not all(map(_only_launches, methods.values())):
            continue
        if is_published or force or not find_spec("cupy"):
            spec.loader = _Loader(spec.name, spec.loader.path, tree, file, warns=not (is_published or force))
            return


def _methods(tree: ast.Module, name: str) -> dict[str, ast.FunctionDef]:
    classes = [each for each in tree.body if isinstance(each, ast.ClassDef) and each.name == name]
    return {method.name: method for each in classes for method in each.body if isinstance(method, ast.FunctionDef)}


def _kernels(tree: ast.Module, names: str) -> list[str]:
    texts = [each.value for each in ast.walk(tree) if isinstance(each, ast.Constant) and isinstance(each.value, str)]
    named = [(found[1], text) for text in texts if (found := re.search(rf"__global__[^{{;]*\b({names})\s*\(", text))]
    return [_sources.without_comments(text) for _, text in sorted(named)]


def _is_splatting(kernels: list[str]) -> bool:
    """A fork that keeps the largest value, has other corners or lacks a gradient is another operator."""
    return len(kernels) == 3 and re.findall(r"atomic\w+", "".join(kernels)) == ["atomicAdd"] * 4


def _only_launches(method: ast.FunctionDef) -> bool:
    """Whether the method's arguments and results pass between its caller and its kernels unchanged."""
    returned = [each.value for each in ast.walk(method) if isinstance(each, ast.Return) and each.value]
    parts = [part for value in returned for part in (value.elts if isinstance(value, ast.Tuple) else [value])]
    results = {ast.unparse(part).removesuffix(".float()") for part in parts}
    if "None" in results or not all(name.isidentifier() for name in results):
        return False
    tensors = {each.arg for each in method.args.args[1:]} | results
    for statement in ast.walk(method):
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if name in tensors:
                if not all(map(_is_plain, ast.walk(value))):
                    return False
            case (
                ast.AugAssign(target=ast.Name(id=name))
                | ast.Subscript(value=ast.Name(id=name), ctx=ast.Store())
                | ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name))))
            ) if name in tensors:
                return False
    return True


def _is_plain(part: ast.AST) -> bool:
    if isinstance(part, ast.Call):
        return getattr(part.func, "attr", None) in _PLAIN_CALLS
    return not isinstance(part, ast.BinOp | ast.UnaryOp)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, tree: ast.Module, file: _File, warns: bool) -> None:
        super().__init__(name, path)
        self.tree = tree
        self.file = file
        self.warns = warns

    def exec_module(self, module: ModuleType) -> None:
        if self.warns:
            warnings.warn(
                f"accelops stands in for the kernels of {self.path}, which need cupy. They differ from every version "
                "that accelops knows, and the stand-in computes what those do. Install cupy to run the file itself; "
                "--force accepts the stand-in without this warning",
                RuntimeWarning,
                stacklevel=2,
            )
        tree = _WithoutCupy(vars(module)).visit(self.tree)
        exec(compile(tree, self.path, "exec", dont_inherit=True), vars(module))
        import_module(f"accelops.compat._copies.{self.file.amender}").amend(module, self.file.function)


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
        message = "accelops stands in only for this file's published function; install cupy for its other code"
        raise ModuleNotFoundError(message, name="cupy") from error
