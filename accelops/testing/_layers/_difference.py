"""One tensor of the device's against the CPU's, and what may excuse a difference. `docs/models.md` has the reasons."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from .. import _nearness
from .._comparison import Comparison
from .._tolerance import Deviation, compare
from ._walk import Point

# A simulated rounding is up to this share of the default tolerance, which makes it three real ones of a half type.
AMPLITUDE = 3 / 8
_MARGIN = 1.5  # A device may be this many times as far off as the farthest of the simulated runs.
_MANY = 64
_MASKED = -9000  # The smallest mask in common use takes 10,000 from a score.


@dataclass
class Difference:
    point: Point
    name: str
    dtype: torch.dtype  # This one sets the tolerance.
    actual: Tensor
    expected: Tensor
    allowed: Tensor
    margin: float
    allowed_gain: float
    deviation: Deviation = field(init=False)

    def __post_init__(self) -> None:
        self.deviation = compare(self.name, self.actual, self.expected, self.allowed)
        self._mismatches_at_first = self.deviation.mismatches

    @property
    def is_a_gradient(self) -> bool:
        return self.name.startswith("the gradient")

    @cached_property
    def gain(self) -> float:
        return self._gain(self.actual) if self.expected.is_floating_point() else 0

    def is_evident(self) -> bool:
        """Whether most of many wrong elements are still wrong. In correct code, each run excuses a third or more."""
        return self.deviation.mismatches >= max(_MANY, self._mismatches_at_first / 2)

    def widen(self, rounded: Tensor) -> None:
        """Allow the error that roundings alone have caused in one run of the definition."""
        rounded = _nearness.real(rounded)
        if rounded.shape == self.expected.shape:
            noise = (rounded.double() - self.expected.double()).abs().nan_to_num(0, 0)
            self.allowed = self.allowed.maximum(self.margin * noise)
            self.allowed_gain = max(self.allowed_gain, self.margin / 2 * abs(self._gain(rounded)))
            self.deviation = compare(self.name, self.actual, self.expected, self.allowed)

    def _gain(self, values: Tensor) -> float:
        """The share by which the values are too large as a whole. Roundings mostly cancel in it, unlike a fault."""
        expected = _without_masks(self.expected).nan_to_num(0, 0, 0)
        errors = (values.double() - self.expected.double()).nan_to_num(0, 0, 0)
        return float(((errors * expected).sum() / expected.square().sum()).nan_to_num(0, 0, 0))

    def fault(self) -> str | None:
        if self.deviation.mismatches:
            return str(self.deviation)
        if abs(self.gain) <= self.allowed_gain:
            return None
        size = "large" if self.gain > 0 else "small"
        whole = f"{self.name.removesuffix(' at ')} is {abs(self.gain):.2%} too {size} as a whole"
        return f"{whole}, where roundings explain {self.allowed_gain:.2%}"

    def located(self) -> Deviation:
        return replace(self.deviation, tensor=f"{self.point.where}: {self.name}")


def differences(
    point: Point, pairs: Mapping[str, tuple[Tensor, Tensor]], comparison: Comparison
) -> Iterator[Difference]:
    """Tensors that are equal have none."""
    is_the_end = not point.call.path and point.path[-1][0] == "the end"
    dtypes, actuals, expecteds = {}, {}, {}
    for name, pair in pairs.items():
        actual, expected = map(_nearness.real, pair)
        dtypes[name] = _nearness.lowest([point.call.dtype, actual.dtype])
        if not torch.equal(actual, expected) or name.endswith("running_var"):
            is_a_result = is_the_end and name.startswith("output")
            agreed = _agreed(actual, expected, dtypes[name], is_a_result=is_a_result)
            actuals[name], expecteds[name] = actual.masked_fill(agreed, 0), expected.masked_fill(agreed, 0)
    sizes = _nearness.sizes({name: _without_masks(value) for name, value in expecteds.items()})
    for name, expected in expecteds.items():
        dtype = dtypes[name]
        factor = comparison.factor(dtype)
        allowed = _nearness.allowed(expected, size=sizes[name], factor=factor, dtype=dtype)
        if not expected.is_floating_point():
            allowed.zero_()
        margin = _MARGIN * factor / _nearness.factor(None, dtype, comparison.device)
        yield Difference(point, name, dtype, actuals[name], expected, allowed, margin=margin, allowed_gain=factor)


def _agreed(actual: Tensor, expected: Tensor, dtype: torch.dtype, is_a_result: bool) -> Tensor:
    """The elements that are rightly not ordinary numbers. Inside a model, a NaN that both sides have may be masked."""
    if not (actual.is_floating_point() and expected.is_floating_point()):
        return torch.tensor(False)
    # A mask is the lowest number of a dtype, which differs by side. A sum of masks overflows.
    lowest = torch.finfo(dtype).min
    masks = expected.double() / lowest
    is_a_mask = (masks > 1000) | ((masks >= 1) & ((masks - masks.round()).abs() < 0.01))
    agreed = (is_a_mask & (actual <= lowest / 2)) | (expected.isinf() & (actual == expected))
    return agreed if is_a_result else agreed | (actual.isnan() & expected.isnan())


def _without_masks(expected: Tensor) -> Tensor:
    """Their size would excuse any error in the other elements."""
    return expected.double().masked_fill(expected.double() < _MASKED, 0)
