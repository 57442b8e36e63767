"""`accelops run --shims` accepts three things that StyleGAN's era wrote, and that torch and Python now refuse.

Every call that works without a shim does the same with it. Like the finder, this file imports neither torch nor
accelops.
"""

import sys
from collections.abc import Sequence
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType, TracebackType
from typing import Any

from ._amending import Amender, Amendment, ends_in

#: The errors that the shims prevent.
_SYMPTOMS = (
    "object.__init__() takes exactly one argument",
    "betas must be either both floats or both Tensors",
    "No module named 'distutils'",
)
_HINT = "accelops: old code often meets this error on a newer torch or Python; `accelops run --shims` may get past it"


def install(enabled: bool) -> None:
    if not enabled:
        sys.meta_path.insert(0, _Hints())
        return
    amendments = [
        Amendment("torch.utils.data.sampler", ("Sampler",), _accept_a_data_source),
        Amendment("torch.optim.adam", ("Adam",), _accept_integer_betas),
    ]
    sys.meta_path.insert(0, amender := Amender(amendments))
    amender.amend_imported()
    sys.meta_path.append(_Distutils())  # It is last, so Python's own and setuptools' win.


def _accept_a_data_source(module: ModuleType) -> None:
    """The old `Sampler.__init__` ignored its argument. A sampler's other base classes still get the call."""
    sampler = module.Sampler
    if "__init__" in vars(sampler):
        return

    def initialise(self: Any, *args: object, **kwargs: object) -> None:
        later = type(self).__mro__[type(self).__mro__.index(sampler) + 1 :]
        is_last = all("__init__" not in vars(each) for each in later[:-1])  # Only `object` would get the call.
        if not (is_last and len(args) + len(kwargs) == 1 and kwargs.keys() <= {"data_source"}):
            super(sampler, self).__init__(*args, **kwargs)

    sampler.__init__ = initialise


def _accept_integer_betas(module: ModuleType) -> None:
    """This serves AdamW too, which is a subclass."""
    original = module.Adam.__init__

    def as_floats(betas: Any) -> object:
        has_integers = isinstance(betas, (list, tuple)) and any(type(beta) is int for beta in betas)
        return tuple([float(beta) if type(beta) is int else beta for beta in betas]) if has_integers else betas

    @wraps(original)
    def initialise(self: object, *args: object, **kwargs: object) -> None:
        if len(args) > 2:
            args = (*args[:2], as_floats(args[2]), *args[3:])
        if "betas" in kwargs:
            kwargs["betas"] = as_floats(kwargs["betas"])
        original(self, *args, **kwargs)

    module.Adam.__init__ = initialise


def _strtobool(val: str) -> int:
    for number, words in enumerate(["n no f false off 0", "y yes t true on 1"]):
        if val.lower() in words.split():
            return number
    raise ValueError(f"invalid truth value {val!r}")


class _Distutils:
    """Python 3.12 has no `distutils`. This one has only `distutils.util.strtobool`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in ("distutils", "distutils.util") else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "distutils.util":
            vars(module)["strtobool"] = _strtobool


class _Hints:
    """Without the option, a program that imports NVIDIA's `dnnlib` and then dies of a symptom is told of the option."""

    def __init__(self) -> None:
        self.is_watching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if ends_in(name, "dnnlib") and not self.is_watching:
            self.is_watching = True
            self.earlier = sys.excepthook
            sys.excepthook = self.report

    def report(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        self.earlier(kind, error, traceback)
        if any(symptom in str(error) for symptom in _SYMPTOMS):
            print(_HINT, file=sys.stderr)
