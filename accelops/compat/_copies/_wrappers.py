"""Serving the Python function around an extension, which leaves the extension out for CPU tensors.

The function is replaced in its own module. The module's classes stay, and so do their pickles and their parameters.
"""

import functools
import inspect
import math
import os
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.autograd.function import once_differentiable

from ..._core.capture import is_captured, is_exporting_onnx
from .._fallback import ours_or_theirs
from .._rebinding import instructions
from .._stand_in import is_ours

Theirs = Callable[..., Tensor]
Ours = Callable[..., Tensor | None]  # It returns None for a call that is the original's business.

USUAL_GAIN = math.sqrt(2)  # Every copy scales its leaky ReLU by this.

_IMITATED = "_ACCELOPS_CUDA_AS" in os.environ
_PLAIN_MODULES = {"torch", "torch.nn", "torch.nn.functional", "collections.abc", "math", "platform"}
_PLAIN_NUMBERS = {-2, -1, 0, 0.2, 1, 2, 3, 4}
_ONCE_DIFFERENTIABLE = once_differentiable(lambda ctx: None).__code__  # This decorator of torch's changes no value.


def says_cpu(tensor: Tensor) -> bool:
    """Under `--cuda-as`, the program takes its CUDA paths."""
    return tensor.is_cpu and not _IMITATED


def replace(module: ModuleType, name: str, ours: Ours) -> None:
    """A graph for other tools gets their code, but ONNX gets ours, which has an export of its own."""
    theirs: Theirs = getattr(module, name)

    @functools.wraps(theirs)
    def served(*args: object, **kwargs: object) -> Tensor:
        input = args[0] if args else kwargs.get("input")
        if not isinstance(input, Tensor) or (is_captured(input) and not is_exporting_onnx()):
            return theirs(*args, **kwargs)
        result = ours_or_theirs(name, ours, theirs, *args, **kwargs)
        return theirs(*args, **kwargs) if result is None else result

    setattr(module, name, served)


def takes_the_calls_of(theirs: Theirs, ours: Ours) -> bool:
    """Older copies lack the last parameters, or their defaults."""
    own = list(inspect.signature(ours).parameters.values())
    parameters = list(inspect.signature(theirs).parameters.values())
    return len(parameters) <= len(own) and all(
        each.name == known.name and (each.default is each.empty or each.default == known.default)
        for each, known in zip(parameters, own, strict=False)
    )


def unknown_parts(module: ModuleType, names: Collection[str], trusted: Collection[str] = ()) -> list[object]:
    """What those functions and classes use beyond each other, PyTorch, a stand-in and a few small numbers.

    A trial cannot see an edit that depends on a setting or on a size, or that only has a side effect. Such an edit
    uses something of its own. So does a copy that has its real extension, which then wins.
    """
    found: list[object] = []
    for function in _functions(module, names):
        if (
            not inspect.isfunction(function)
            or function.__globals__ is not vars(module)
            or hasattr(function, "__wrapped__")
        ):
            return [function]
        for step in instructions(function):
            if step.opname == "LOAD_GLOBAL" and step.argval in vars(module):
                value = vars(module)[step.argval]
                plain = is_ours(value) or (inspect.ismodule(value) and value.__name__ in _PLAIN_MODULES)
                is_known = plain or step.argval in names or step.argval in trusted
            elif step.opname == "LOAD_CONST" and isinstance(step.argval, int | float):
                is_known = step.argval in _PLAIN_NUMBERS
            else:
                is_known = step.opname != "STORE_GLOBAL" and step.argval != "print"
            if not is_known:
                found.append(step.argval)
    return found


def _functions(module: ModuleType, names: Collection[str]) -> Iterator[object]:
    for each in (vars(module)[name] for name in names if name in vars(module)):
        if not inspect.isclass(each):
            yield each
            continue
        yield getattr(each, "forward", None)
        backward: Any = getattr(each, "backward", None)
        is_once_differentiable = getattr(backward, "__code__", None) is _ONCE_DIFFERENTIABLE
        yield backward.__wrapped__ if is_once_differentiable else backward
