"""Trying a program's function beside ours as its module is imported, since forks edit these files."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType

import torch
from torch import Tensor

from ..._core import backends
from .._trial import parameters_of

Arguments = Mapping[str, object]

_log = logging.getLogger("accelops")
_TOLERANCE = 1e-5  # The references round their filters to float32.


def example(*shape: int) -> Tensor:
    """In float64 and with one small plane, a trial starts no thread, so the program can still fork."""
    values = [3 * math.sin(1 + 2 * index) for index in range(math.prod(shape))]
    return torch.tensor(values, dtype=torch.float64, device="cpu").reshape(shape)


@contextmanager
def trying() -> Iterator[None]:
    """The import may come inside any of the program's blocks."""
    with backends.using(backends.find("reference")), torch.inference_mode(False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class SaysCuda(Tensor):
    """A CPU tensor for which a function takes its GPU's path."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # This one makes results plain tensors.
    device = torch.device("cuda")
    is_cuda = True
    is_cpu = False


def matches(
    module: ModuleType,
    theirs: Callable[..., Tensor],
    ours: Callable[..., Tensor | None],
    examples: Sequence[Arguments],
    reference: Callable[..., Tensor] | None = None,
) -> bool:
    """Whether both have the same parameters and values. With a `reference` to try, theirs also ends in `impl`."""
    try:
        parameters = parameters_of(theirs)
        if (reference and parameters.pop()[0] != "impl") or parameters != parameters_of(ours):
            raise TypeError("it has other parameters or defaults than the function that accelops knows")
        with trying(), torch.no_grad():
            for arguments in examples:
                if not _is_near(ours(**arguments), (reference or theirs)(**arguments)):
                    raise ValueError(f"it gives other values than accelops' {arguments.get('act', 'function')}")
    except Exception as difference:
        _log.info("%s keeps its own code: %s", module.__name__, difference)
        return False
    return True


def _is_near(found: Tensor | None, expected: Tensor) -> bool:
    return found is not None and found.shape == expected.shape and found.allclose(expected, _TOLERANCE, _TOLERANCE)
