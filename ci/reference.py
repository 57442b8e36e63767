"""Write the API reference from the docstrings: python ci/reference.py >docs/api.md"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

MODULES = "accelops", "accelops.nn", "accelops.conv2d_gradfix", "accelops.compat", "accelops.testing", "accelops.extend"
WIDTH = 120
HEAD = """# API reference

This page is written from the docstrings by `make reference`, and the tests run its examples. They assume
`import accelops`, `import torch`, `from torch import Tensor`, and the names of the module in which they stand.
[Operators](operators.md) has the exact definitions and limits.
"""


def documented(module: ModuleType) -> Iterator[tuple[str, object]]:
    """The module's public functions and classes, and the methods of those classes that are no layers."""
    for name in module.__all__:
        value = getattr(module, name)
        if not (inspect.isfunction(value) or inspect.isclass(value)) or not value.__module__.startswith("accelops"):
            continue
        yield f"{module.__name__}.{name}", value
        if inspect.isclass(value) and module.__name__ == "accelops.extend":
            for own, member in vars(value).items():
                function = getattr(member, "__func__", getattr(member, "fget", getattr(member, "func", member)))
                if inspect.isfunction(function) and function.__doc__ and not own.startswith("_"):
                    yield f"{module.__name__}.{name}.{own}", function


def signature(name: str, value: object) -> str | None:
    """As the source spells it, which is the same under every Python and torch."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    if isinstance(tree, ast.ClassDef):
        tree = next((node for node in tree.body if getattr(node, "name", None) == "__init__"), None)
    if tree is None or any("property" in ast.unparse(each) for each in tree.decorator_list):
        return None
    for arguments in tree.args.posonlyargs, tree.args.args:
        arguments[:] = [each for each in arguments if each.arg not in ("self", "cls")]
    spelled = re.sub(r"\b_(torch|IntOrPair|Iterator)", r"\1", ast.unparse(tree.args)).replace("=", " = ")
    returns = f" -> {ast.unparse(tree.returns)}".replace("_", "") if tree.returns and tree.name != "__init__" else ""
    line = f"{name}({spelled}){returns}"
    if len(line) <= WIDTH:
        return line
    parameters = re.split(r", (?=[*/]|\w+: )", spelled)
    return "\n".join([f"{name}(", *(f"    {each}," for each in parameters), f"){returns}"])


def markdown(docstring: str) -> Iterator[str]:
    """Each paragraph. An example becomes a block of code, and a section such as "Args:" a list."""
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        elif title == "Returns:":
            yield textwrap.fill(f"Returns {' '.join(body.split())}", WIDTH)
        elif title in ("Args:", "Attributes:"):
            entries = [entry.split(": ", 1) for entry in re.split(r"\n(?=\S)", textwrap.dedent(body))]
            items = [f"- `{name}`: {' '.join(text.split())}" for name, text in entries]
            yield "\n".join(
                textwrap.fill(item, WIDTH, subsequent_indent="  ", break_on_hyphens=False) for item in items
            )
        else:
            yield paragraph


def reference() -> str:
    paragraphs = [HEAD.strip()]
    for module in map(import_module, MODULES):
        paragraphs += [f"## {module.__name__}", *markdown(module.__doc__)]
        for path, value in documented(module):
            name = path.removeprefix(f"{module.__name__}.")
            paragraphs.append(f"#### {name}" if "." in name else f"### {path}")
            if spelled := signature(name, value):
                paragraphs.append(f"```text\n{spelled}\n```")
            paragraphs += markdown(value.__doc__ or "")
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    print(reference(), end="")
