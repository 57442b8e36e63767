"""Running float64 operators with the roundings that a device may make. `docs/models.md` gives the reasons."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import torch_private
from ..._core.torch_private import Operator
from . import _float64
from ._float64 import floating, mapped, run

# On some device each of these adds its terms one by one in a half type. The first kind has them as its first argument.
_SPREADS = re.compile(r"col2im|(embedding_dense|unfold|upsample_.*|grid_sampler_.*|.*max_pool.*|.*_pad\dd)_backward")
_TERMS_AT = {"index_add": 3, "scatter_add": 3, "scatter_reduce": 3, "index_put": 2, "_index_put_impl": 2}


class Roundings:
    """Moves each result by a random share of up to `amplitude`, and rounds it to `dtype`."""

    def __init__(self, dtype: torch.dtype, amplitude: float, generator: torch.Generator) -> None:
        self._dtype = dtype
        self._amplitude = amplitude
        self._generator = generator

    def run(self, operator: Operator, args: Sequence[object], kwargs: dict[str, object]) -> object:
        """An operator whose results are exact, as those of one that only moves values are, leaves them so."""
        before = mapped(Tensor.clone, args) if torch_private.mutates(operator) else args
        result = run(operator, args, kwargs)
        results = floating(result)
        if all(map(self._is_exact, results)):
            return result
        others = results
        if torch.Tag.pointwise not in operator.tags and "out" not in kwargs:
            # The error of a sum is in each of its terms, which may cancel.
            others = floating(run(operator, self._moved_arguments(operator, before), kwargs))
        if _float64.name(operator) == "native_batch_norm" and results[1].numel():
            others[0] = others[0] + self._shift(results, weight=args[1])
        for tensor, other in zip(results, others, strict=True):
            if other.shape != tensor.shape:
                continue
            error = (other - tensor).nan_to_num(0, 0, 0)
            if self._dtype.itemsize == 2:  # A sum of n terms rounds n partial sums, of half the terms on average.
                error *= (torch.as_tensor(_terms(operator, before, kwargs, tensor)) / 2).clamp(min=1).sqrt()
            tensor.copy_(self._rounded(self._moved(tensor) + error))
        return result

    def _moved_arguments(self, operator: Operator, args: Sequence[Any]) -> list[object]:
        moved = mapped(self._moved, list(args))
        if _float64.name(operator).startswith("grid_sampler"):  # It adds 1 to a coordinate, and rounds twice more.
            place = 2 if _float64.name(operator).endswith("backward") else 1
            moved[place] = args[place] + 2 * self._shares(args[place]) * (args[place].abs() + 1)
        return moved

    def _shift(self, results: Sequence[Tensor], weight: object) -> Tensor:
        """A batch normalisation may round the mean before it subtracts it, which no error in its input imitates."""
        output, mean, inverse_deviation = results
        shift = (self._moved(mean) - mean) * inverse_deviation * (weight if isinstance(weight, Tensor) else 1)
        return shift.view(-1, *[1] * (output.dim() - 2))

    def _is_exact(self, tensor: Tensor) -> bool:
        return torch.equal(tensor.to(torch.float32 if self._dtype == torch.float64 else self._dtype), tensor)

    def _shares(self, tensor: Tensor) -> Tensor:
        shares = torch.empty(tensor.shape, dtype=torch.float32, device="cpu")
        return shares.uniform_(-self._amplitude, self._amplitude, generator=self._generator)

    def _moved(self, tensor: Tensor) -> Tensor:
        """Below the dtype's smallest normal number, the error of a rounding shrinks no further. A zero stays."""
        sizes = tensor.abs().clamp_(min=torch.finfo(self._dtype).smallest_normal).nan_to_num_(0, 0)
        return sizes.masked_fill_(tensor == 0, 0).mul_(self._shares(tensor)).add_(tensor)

    def _rounded(self, tensor: Tensor) -> Tensor:
        """An overflow is not a rounding, and excuses nothing."""
        rounded = tensor.to(self._dtype).to(tensor.dtype)
        return rounded.where(rounded.abs() < math.inf, tensor)


def _terms(operator: Operator, args: Sequence[Any], kwargs: dict[str, object], result: Tensor) -> Tensor | float:
    """How many terms a device may add up in a half type for each element of one result. Most sums are in float32."""
    name = _float64.name(operator)
    if name == "native_layer_norm_backward":
        return float(args[0].numel() / max(result.numel(), 1))
    if name == "convolution_backward":  # The input's gradient adds up the kernel's taps, and the weight's the batch.
        return math.prod(args[2].shape[2:]) if result.shape == args[1].shape else len(args[1])
    if name == "convolution" and args[6]:  # It is transposed.
        return math.prod(args[1].shape[2:])
    counting = list(args)
    if name in _TERMS_AT:
        counting[0] = torch.zeros_like(args[0])
    elif not _SPREADS.fullmatch(name):
        return 1
    place = _TERMS_AT.get(name, 0)
    counting[place] = torch.ones_like(args[place])
    counts = floating(run(operator, counting, kwargs))[0]
    return counts if counts.shape == result.shape else 1
