"""The source keeps the shape that `docs/architecture.md` describes."""

import ast
import graphlib
import inspect
from importlib.util import resolve_name

import pytest
from samples import OPERATORS, ROOT

import accelops
from accelops._core import backends

MODULES = {
    ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(".__init__"): path
    for folder, package in {"accelops": "accelops", "backends": "accelops_backends"}.items()
    for path in (ROOT / folder).rglob("*.py")
}


def imports(name):
    """Each module of ours that it imports with the name that it takes, also in a function or only for its types."""
    path = MODULES[name]
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                module = f"{source}.{alias.name}" if f"{source}.{alias.name}" in MODULES else source
                if module in MODULES:
                    yield module, alias.name


def test_no_module_imports_one_that_imports_it():
    graph = {name: {module for module, _ in imports(name)} for name in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES) > 100


@pytest.mark.parametrize("part", ["accelops.ops", "accelops_backends"])
def test_our_operators_and_backends_use_only_what_anyones_can(part):
    modules = accelops.extend, accelops.testing, accelops.conv2d_gradfix, accelops.nn
    public = {each.__name__: each.__all__ for each in modules}
    names = [name for name in MODULES if name.startswith(part) and not name.endswith("builder._header")]
    outside = {each for name in names for each in imports(name) if not each[0].startswith(part)}
    assert outside
    assert [(module, name) for module, name in outside if name not in public.get(module, ())] == []


def test_no_backend_names_an_operator():
    for name, path in MODULES.items():
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if name.startswith("accelops_backends") else ()
        assert not {node.value for node in nodes if isinstance(node, ast.Constant)} & OPERATORS.keys(), name


@pytest.mark.parametrize("name", accelops.nn.__all__)
def test_a_layers_source_can_be_found(name):
    assert inspect.getsource(getattr(accelops.nn, name)).startswith((f"class {name}(", f"class {name}:"))


def test_a_backend_says_what_it_is():
    assert repr(backends.KNOWN["cuda-emulated"]) == "<accelops backend 'cuda-emulated' on cpu, emulated>"
    assert all(each.name in repr(each) for each in backends.KNOWN.values())
