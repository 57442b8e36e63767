"""One tensor of the device's against the CPU's, and what may excuse a difference. `docs/models.md` has the reasons."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy
import torch
from torch import Tensor

from .. import _nearness
from .._comparison import Comparison
from .._tolerance import Deviation, compare
from ._walk import Point

_MARGIN = 1.5  # A device may be this many times as far off as the farthest of the runs with random roundings.
_MANY = 64
_MASKED = -9000  # The smallest mask in common use takes 10,000 from a score.


class Difference:
    """It keeps the elements that are beyond the tolerance, or else the one that comes nearest."""

    def __init__(
        self, point: Point, name: str, actual: Tensor, expected: Tensor, size: float, comparison: Comparison
    ) -> None:
        self.point = point
        self.name = name
        self.is_a_gradient = name.startswith("the gradient")
        self.dtype = _nearness.lowest([point.call.dtype, actual.dtype])
        self._expected = expected
        factor = comparison.factor(self.dtype)
        self._margin = _MARGIN * factor / _nearness.factor(None, self.dtype, comparison.device)

        allowed = _nearness.allowed(expected, size=size, factor=factor, dtype=self.dtype)
        if not expected.is_floating_point():
            allowed.zero_()
        errors = (actual.double() - expected.double()).abs_().nan_to_num_(math.inf, math.inf)
        self._largest_error = float(errors.max())
        shares = errors.div_(allowed).nan_to_num_(0, math.inf).flatten()
        worst = shares.argmax()
        self._places = (shares > 1).nonzero().flatten() if shares[worst] > 1 else worst[None]
        self._actual = actual.take(self._places)
        self._allowed = allowed.take(self._places)
        self.deviation = self._deviation()

        self._gain = self._gain_of(actual) if self.deviation.mismatches else 0
        self._allowed_gain = factor

    def kept(self) -> "Difference":
        """The model goes on with the expected tensor, once that has been given the device's values."""
        self._expected = self._expected.clone()
        return self

    def _deviation(self) -> Deviation:
        found = compare(self.name, self._actual, self._expected.take(self._places), self._allowed)
        index = numpy.unravel_index(int(self._places[found.index]), self._expected.shape)
        return replace(found, index=tuple(map(int, index)), max_abs_error=self._largest_error)

    def _gain_of(self, values: Tensor) -> float:
        """The share by which the values are too large as a whole. Roundings mostly cancel in it, unlike a fault."""
        if not self._expected.is_floating_point():
            return 0
        weights = _ordinary(self._expected).flatten()
        errors = (values - self._expected).nan_to_num_(0, 0, 0).flatten()
        return float((errors.double().dot(weights) / weights.dot(weights)).nan_to_num(0, 0, 0))

    def widen(self, rounded: Tensor, exaggerated: bool) -> None:
        """Allow the error that roundings alone have caused in one run of the definition."""
        rounded = _nearness.real(rounded)
        if rounded.shape != self._expected.shape:
            return
        noise = rounded.take(self._places).double() - self._expected.take(self._places).double()
        self._allowed = self._allowed.maximum(self._margin * noise.abs().nan_to_num(0, 0))
        self.deviation = self._deviation()
        # The gain is one number and not millions, so it needs less room for chance.
        margin = self._margin / 2 if exaggerated else self._margin
        self._allowed_gain = max(self._allowed_gain, margin * abs(self._gain_of(rounded)))

    def fault(self) -> str | None:
        if self.deviation.mismatches:
            return str(self.deviation)
        if abs(self._gain) <= self._allowed_gain:
            return None
        size = "large" if self._gain > 0 else "small"
        whole = f"{self.name.removesuffix(' at ')} is {abs(self._gain):.2%} too {size} as a whole"
        return f"{whole}, where roundings explain {self._allowed_gain:.2%}"

    def is_evident(self) -> bool:
        """Whether most of many wrong elements are still wrong. In correct code, each run excuses about a third."""
        many = min(_MANY, 4 + self._expected.numel() / 16)
        return self.deviation.mismatches >= max(many, len(self._places) / 2)

    def located(self) -> Deviation:
        return replace(self.deviation, tensor=f"{self.point.where}: {self.name.removesuffix(' at ')}")


def differences(
    point: Point, pairs: Mapping[str, tuple[Tensor, Tensor]], comparison: Comparison
) -> Iterator[Difference]:
    """Tensors that are equal have none."""
    differing = {}
    for name, pair in pairs.items():
        actual, expected = map(_nearness.real, pair)
        if not actual.numel() or (torch.equal(actual, expected) and not name.endswith("running_var")):
            continue
        if actual.is_floating_point() and expected.is_floating_point() and not _is_ordinary(expected):
            dtype = _nearness.lowest([point.call.dtype, actual.dtype])
            agreed = _agreed(actual, expected, dtype, nan_may_stay=not (point.is_last and name.startswith("output")))
            actual, expected = actual.masked_fill(agreed, 0), expected.masked_fill(agreed, 0)
        differing[name] = actual, expected
    sizes = _nearness.sizes({name: _ordinary(expected) for name, (_, expected) in differing.items()})
    for name, (actual, expected) in differing.items():
        yield Difference(point, name, actual, expected, size=sizes[name], comparison=comparison)


def _agreed(actual: Tensor, expected: Tensor, dtype: torch.dtype, nan_may_stay: bool) -> Tensor:
    """The elements that are rightly not ordinary numbers. Inside a model, a NaN that both sides have may be masked."""
    # A mask is the lowest number of a dtype, which differs by side. A sum of masks overflows.
    lowest = torch.finfo(dtype).min
    masks = expected.double() / lowest
    is_a_mask = (masks > 1000) | ((masks >= 1) & ((masks - masks.round()).abs() < 0.01))
    agreed = (is_a_mask & (actual <= lowest / 2)) | (expected.isinf() & (actual == expected))
    return agreed | (actual.isnan() & expected.isnan()) if nan_may_stay else agreed


def _is_ordinary(values: Tensor) -> bool:
    least, most = values.aminmax()
    return bool(least >= _MASKED and most < math.inf)


def _ordinary(values: Tensor) -> Tensor:
    """With zero for a mask, whose size would excuse any error in the other elements, and for what is not finite."""
    values = values.double()
    return values if _is_ordinary(values) else values.nan_to_num(0, 0, 0).masked_fill_(values < _MASKED, 0)
