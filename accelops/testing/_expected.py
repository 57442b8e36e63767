"""What a case must give, and how far from that each element may be. `docs/tolerances.md` gives the reasons."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from .._core import backends
from .._core.definition import sum_dtype
from ..extend import Random, Terms
from ._sample import Named, Sample
from ._tolerance import UNIT, bound, general_tolerance, rounding, scale

_JITTERS = 4
_MARGIN = 8  # A kernel may be this many times as far off as the jittered definition is.


class Expected:
    """All of it is computed on the CPU in float64, once for every backend that the case runs on."""

    def __init__(self, sample: Sample, dtype: torch.dtype) -> None:
        self.sample = sample
        self.case = sample.case
        self.suite = sample.operator.suite
        self.dtype = dtype
        self.precision = sum_dtype(dtype)

    @cached_property
    def source(self) -> str:
        """The definition is slow on large cases. It holds the CPU's kernel in float64, which then holds the rest."""
        cpu = backends.AVAILABLE.get("cpu")
        if cpu is None or not self.case.large or self.dtype == torch.float64:
            return "reference"
        return "cpu" if self.sample.operator.parts or cpu.supports(self.sample.plan()) else "reference"

    @cached_property
    def dtypes(self) -> dict[str, torch.dtype]:
        """Those of the results and the gradients."""
        signature = self.sample.operator.signature
        outputs = self.sample.plan().outputs
        results = {signature.results[index].name: outputs[index].dtype for index in signature.visible}  # type: ignore[union-attr]
        return results | {f"grad_{name}": self.sample.operands[name].dtype for name in self.sample.variables}

    def _evaluate(self, sample: Sample) -> Named:
        wide = sample.map(Tensor.double)
        if self.source == "reference":
            return wide.results(wide.definition(self.precision))
        with backends.using(backends.find("cpu")):
            return wide.results(wide.as_users_call)

    @cached_property
    def values(self) -> Named:
        """The results, and then each gradient."""
        return self._evaluate(self.sample)

    @cached_property
    def finite(self) -> Named:
        """With zero for what is not finite."""
        return {name: _finite(value) for name, value in self.values.items()}

    @cached_property
    def must_be_spoiled(self) -> Named:
        """The elements that depend on a NaN or an infinity. The definition has more: it multiplies padding by them.

        Only a sum must turn an infinity into a NaN where the definition does. Other functions may have a limit there.
        """

        def replaced_by(nan: float, infinity: float) -> Named:
            sample = self.sample.map(lambda tensor: tensor.double().nan_to_num(nan, 3 * infinity, 7 * infinity))
            if self.case.zero_gradient:  # Zero times NaN is NaN too.
                sample = replace(sample, grads={name: torch.ones_like(grad) for name, grad in sample.grads.items()})
            return self._evaluate(sample)

        low, high = replaced_by(nan=0, infinity=0), replaced_by(nan=1024, infinity=1024)
        by_nan = high if self.suite.is_a_sum else replaced_by(nan=1024, infinity=0)
        return {
            name: (value.isinf() & (low[name] != high[name])) | (value.isnan() & (low[name] != by_nan[name]))
            for name, value in self.values.items()
        }

    @cached_property
    def bounds(self) -> Named:
        """The error that is allowed in each element of a floating-point result."""
        values = {name: value for name, value in self.finite.items() if self.dtypes[name].is_floating_point}
        if self.suite.is_a_sum:
            pairs = zip(values.items(), self._terms(list(values)), strict=True)
            return {name: bound(value, terms, self.dtypes[name]) for (name, value), terms in pairs}
        tolerance = self.suite.tolerance
        factor = tolerance.get(self.dtype) if isinstance(tolerance, Mapping) else tolerance
        if isinstance(factor, (int, float)):
            return {name: factor * scale(value) + rounding(value, self.dtypes[name]) for name, value in values.items()}
        noise = self._noise(self.precision if tolerance == "pointwise" else self.dtype)
        return {
            name: torch.maximum(self._factor(value) * scale(value), _MARGIN * noise[name])
            + rounding(value, self.dtypes[name])
            for name, value in values.items()
        }

    def _factor(self, value: Tensor) -> float:
        """A pointwise result takes a few steps. The gradient of an operand that was broadcast is a sum of them."""
        if self.suite.tolerance != "pointwise":
            return general_tolerance(self.dtype, rounds_factors=False)
        terms = max(each.numel() for each in self.values.values()) / max(value.numel(), 1)
        return (32 + 2 * math.sqrt(terms)) * UNIT[self.precision]

    def _terms(self, names: Sequence[str]) -> Sequence[Terms]:
        sample = self.sample.map(Tensor.double)
        tolerance = self.suite.tolerance
        if callable(tolerance):
            return sample.arguments().apply(tolerance, *sample.grads.values(), precision=self.precision)
        # A sum of products gives its magnitudes on absolute values, and counts its terms on ones.
        coordinates = {s.name: sample.operands.get(s.name) for s in sample.slots if s.precise and not s.gradient}
        kept = {name: tensor for name, tensor in coordinates.items() if tensor is not None}
        changed = [sample.map(function) for function in (torch.abs, torch.ones_like)]
        magnitudes, numbers = (self._evaluate(replace(each, operands=each.operands | kept)) for each in changed)
        return [Terms(magnitudes[name].abs(), numbers[name].abs()) for name in names]

    def _noise(self, dtype: torch.dtype) -> Named:
        """How far the definition moves in the call's precision, once its variables are off by a rounding to `dtype`.

        This finds the sums that cancel, where an error is large beside the result.
        """
        random = Random(0, "jitter")

        def jittered(tensor: Tensor) -> Tensor:
            return tensor.double() * (1 + 2 * UNIT[dtype] * torch.as_tensor(random.uniform(tensor.shape)))

        noise = {name: torch.zeros_like(value, dtype=torch.float64) for name, value in self.values.items()}
        for _ in range(_JITTERS):
            operands = self.sample.operands | {
                name: jittered(self.sample.operands[name]) for name in self.sample.variables
            }
            grads = {name: jittered(grad) for name, grad in self.sample.grads.items()}
            sample = replace(self.sample, grads=grads, operands=operands).map(lambda each: each.to(self.precision))
            for name, value in sample.results(sample.definition(self.precision)).items():
                noise[name] = torch.maximum(noise[name], _finite(value.double() - self.values[name].double()).abs())
        return noise


def _finite(tensor: Tensor) -> Tensor:
    return tensor.nan_to_num(0, 0, 0)
