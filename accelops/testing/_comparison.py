"""What `assert_matches_cpu` was asked to compare, and its answer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch

from .._core import backends
from ..extend import Backend
from . import _nearness
from ._side import Conversion, Side
from ._tolerance import Deviation


@dataclass
class Verdict:
    dtype: torch.dtype  # This one set the tolerance.
    faults: list[str]
    where: str = ""  # This is the first place that differs, if the comparison went by layer.
    deviations: list[Deviation] = field(default_factory=list)  # These are that place's, or else the worst of all.


@dataclass
class Comparison:
    call: Callable[..., object]
    inputs: Sequence[object]
    kwargs: Mapping[str, object]
    device: torch.device
    backend: Backend | None  # With None, the one in effect stays so.
    dtype: torch.dtype | None
    tolerance: _nearness.Tolerance = None
    gradients: bool = True

    def on_the_device(self) -> Side:
        conversion = Conversion(dtype=self.dtype, device=self.device, widened=False)
        return Side(self.call, self.inputs, self.kwargs, conversion, self.gradients)

    def in_float64(self) -> Side:
        conversion = Conversion(dtype=self.dtype, device=torch.device("cpu"), widened=True)
        return Side(self.call, self.inputs, self.kwargs, conversion, self.gradients)

    def on_its_backend(self) -> AbstractContextManager[object]:
        return backends.using(self.backend) if self.backend else nullcontext()

    @property
    def cpu(self) -> Backend:
        return backends.AVAILABLE.get("cpu") or backends.find("reference")

    @contextmanager
    def defining(self, expected: Side) -> Iterator[None]:
        """Goes around the float64 side's `forward`, and refuses one that cannot say what is right."""
        with backends.using(self.cpu), expected.refusing_closures(), torch.autocast("cpu", enabled=False):
            before = torch.get_rng_state()
            yield
            if not torch.equal(before, torch.get_rng_state()):
                raise ValueError("fn_or_module draws random numbers; call .eval() on it, or pass them in as inputs")

    def factor(self, dtype: torch.dtype) -> float:
        return _nearness.factor(self.tolerance, dtype, self.device)
