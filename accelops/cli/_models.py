"""`verify --model`: the user's own model, layer by layer, as cases of the same report."""

import argparse
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy
import torch

from .._core.warning import faults_raise
from ..extend import Backend
from ..testing import _contents, _layers, _nearness
from ..testing._comparison import Comparison
from ..testing._parity import Result, dtype_name
from ..testing._sample import digest
from . import _selection

_PLAIN, _AUTOCAST = CASES = "by-layer", "by-layer-autocast"
_USUAL_DTYPES = torch.float32, torch.float16, torch.bfloat16


def checked_name(text: str) -> str:
    module, _, function = text.rpartition(":")
    if not module or not all(part.isidentifier() for part in function.split(".")):
        raise argparse.ArgumentTypeError(
            f"{text!r} names no function; pass package.module:function or file.py:function, for a function that "
            "returns a model and its inputs"
        )
    return text


class _Example(NamedTuple):
    model: Callable[..., object]
    inputs: Sequence[object]
    kwargs: Mapping[str, object]


@dataclass
class Model:
    """Its function is called once, with the same random numbers on every node."""

    name: str
    seed: int

    @cached_property
    def example(self) -> _Example | str:
        """The model with its inputs, or why there is none."""
        try:
            function = _function(self.name)
            random.seed(self.seed)
            numpy.random.seed(self.seed % 2**32)
            torch.manual_seed(self.seed % 2**64)
            return _example(function())
        except (Exception, SystemExit) as error:  # A training script may parse the command line as it is imported.
            return f"--model {self.name} gave no model: {_described(error)}"

    @cached_property
    def digest(self) -> str:
        tensors = _contents.tensors(self.example, "").values()
        return digest([_nearness.real(tensor).double().flatten() for tensor in tensors])


def _function(name: str) -> Callable[[], object]:
    """The working directory comes last, so that a checkout there hides no installed package."""
    module, _, function = name.rpartition(":")
    file = Path(module).expanduser().resolve(strict=True) if module.endswith(".py") else None
    sys.path.append(str(file.parent if file else Path.cwd()))
    loaded = import_module(file.stem if file else module)
    if file and Path(getattr(loaded, "__file__", None) or "").resolve() != file:
        raise ValueError(f"the name {file.stem!r} is taken by {loaded}; rename your file")
    found: Callable[[], object] = attrgetter(function)(loaded)
    if not callable(found) or isinstance(found, torch.nn.Module):
        raise TypeError(f"it is a {type(found).__name__}; name a function that returns the model and its inputs")
    return found


def _example(returned: object) -> _Example:
    match returned:
        case [model, tuple() | list() as inputs, Mapping() as kwargs] if callable(model):
            return _Example(model, inputs, kwargs)
        case [model, tuple() | list() as inputs] if callable(model):
            return _Example(model, inputs, kwargs={})
        case [model, Mapping() as kwargs] if callable(model):
            return _Example(model, inputs=(), kwargs=kwargs)
        case [model, *inputs] if callable(model) and inputs:
            return _Example(model, inputs, kwargs={})
    raise TypeError(
        f"it returned a {type(returned).__name__} that is not a model and its inputs; "
        "return `model, x`, `model, (x, y)` or `model, {'name': x}`"
    )


def _described(error: BaseException) -> str:
    """With the innermost line of the user's own code, since the report of a fleet has no traceback."""
    libraries = str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<frozen"
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(libraries)]
    frames = [each for each in frames if Path(each.filename).parent.name != "importlib"]
    where = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"


class Job(NamedTuple):
    model: Model
    case: str
    dtype: torch.dtype

    @property
    def label(self) -> str:
        return f"{self.model.name} {self.case} {dtype_name(self.dtype)}"

    def run(self, backend: Backend, device: torch.device) -> Result:
        result = Result(backend.name, str(device), self.model.name, dtype_name(self.dtype), self.case, "layers")
        if self.dtype not in backend.dtypes:
            result.status, result.message = "skip", f"{backend.name} does not serve {result.dtype}"
        elif isinstance(example := self.model.example, str):
            result.status, result.message = "error", example
        else:
            try:
                self._compare(example, backend, device, result)
            except Exception as error:  # The other cases still have something to say.
                result.status, result.message = "error", _described(error)
                if self.case == _PLAIN and self.dtype.itemsize == 2:
                    result.message += f"; a model that cannot be converted to {result.dtype} has --case {_AUTOCAST}"
        return result

    def _compare(self, example: _Example, backend: Backend, device: torch.device, result: Result) -> None:
        result.expected_from, result.inputs_sha256 = "cpu", self.model.digest
        autocast = self.case == _AUTOCAST
        comparison = Comparison(
            *example, device=device, backend=backend, dtype=torch.float32 if autocast else self.dtype
        )
        with (
            backend.current(device) if backend.devices() else nullcontext(),
            torch.autocast(device.type, self.dtype) if autocast else nullcontext(),
            faults_raise(),
        ):
            if autocast and not torch.is_autocast_enabled(device.type):
                result.status, result.message = "skip", f"{device.type} has no autocast to {result.dtype}"
                return
            verdict = _layers.verdict(comparison)
        result.tensors = verdict.deviations
        if verdict.faults:
            where = f"first in {verdict.where}: " if verdict.where else ""
            result.status, result.message = "mismatch", where + "; ".join(verdict.faults)


def jobs(args: argparse.Namespace, cases: Sequence[str]) -> Iterator[Job]:
    """Of the `cases` that were asked for, those of a model. Float64 runs only if it is named."""
    dtypes = _selection.dtypes(args.dtype) if args.dtype else _USUAL_DTYPES
    for model in (Model(name, args.seed) for name in dict.fromkeys(args.model)):
        if _PLAIN in cases:
            yield from (Job(model, _PLAIN, dtype) for dtype in dtypes)
        if _AUTOCAST in cases:
            yield from (Job(model, _AUTOCAST, dtype) for dtype in dtypes if dtype.itemsize == 2)
