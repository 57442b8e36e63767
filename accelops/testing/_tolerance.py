"""How far a result may be from the float64 one. `docs/tolerances.md` gives the reasons."""

import math
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from ..extend import Terms, sum_dtype

UNIT = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float32: 2.0**-24, torch.float64: 2.0**-52}
_VENDOR = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 3e-5, torch.float64: 1e-12}


def tf32() -> dict[str, bool]:
    """Whether a GPU's libraries may round float32 factors to 11 bits."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # From torch 2.9, the older flags raise once the newer ones have been set.
        return {"matmul": matmul.fp32_precision == "tf32", "cudnn": cudnn.conv.fp32_precision == "tf32"}
    return {"matmul": matmul.allow_tf32, "cudnn": cudnn.allow_tf32}


def uses_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and any(tf32().values())


def general_tolerance(dtype: torch.dtype, rounds_factors: bool) -> float:
    """For code of which nothing is known, on a device that may be using TF32 or HF32."""
    return (_VENDOR | {torch.float32: 2e-3 if rounds_factors else 1e-4, torch.float64: 1e-10})[dtype]


def vendor_bound(expected: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For a device's own library, which rounds more often than once."""
    tolerance = general_tolerance(dtype, uses_tf32(device)) if device.type == "cuda" else _VENDOR[dtype]
    return tolerance * scale(expected)


def scale(expected: Tensor) -> Tensor:
    """What the errors of unknown code grow with: each element's size, and the size of a usual one."""
    return expected.abs() + expected.square().mean().sqrt()


def rounding(expected: Tensor, dtype: torch.dtype) -> Tensor:
    """The error of one rounding to `dtype`."""
    return UNIT[dtype] * (expected.abs() + torch.finfo(dtype).smallest_normal)


def bound(expected: Tensor, terms: Terms, dtype: torch.dtype) -> Tensor:
    """The error of one rounding to `dtype`, after a sum in float32 (float64 for float64) in any order."""
    summing = 8 * terms.magnitude + 2 * torch.as_tensor(terms.number, dtype=torch.float64).sqrt() * expected.abs()
    return rounding(expected, dtype) + UNIT[sum_dtype(dtype)] * summing


@dataclass
class Deviation:
    """One tensor against what was expected of it. `index`, `actual` and `expected` are its worst element's."""

    tensor: str
    max_abs_error: float = 0.0
    tolerance_share: float = 0.0  # This is the worst element's error over its bound. Above 1 is a mismatch.
    mismatches: int = 0
    index: tuple[int, ...] | None = None
    actual: float | None = None
    expected: float | None = None

    def __str__(self) -> str:
        share = f", {self.tolerance_share:.3g} times its tolerance" if math.isfinite(self.tolerance_share) else ""
        return (
            f"{self.tensor}{list(self.index or ())} is {self.actual!r}, expected {self.expected!r}{share} "
            f"({self.mismatches} wrong in all)"
        )


def compare(name: str, actual: Tensor, expected: Tensor, allowed: Tensor | None) -> Deviation:
    """With nothing `allowed`, `actual` must equal `expected` rounded to its dtype. A NaN is never right."""
    if not actual.numel():
        return Deviation(name)
    if allowed is None:
        expected = expected.to(actual.dtype).double()
    errors = (actual.double() - expected.double()).abs_().nan_to_num_(math.inf, math.inf)
    shares = errors / (0 if allowed is None else allowed)
    shares.masked_fill_(errors == 0, 0)
    shares.masked_fill_(errors == math.inf, math.inf)  # The bound of an element that is not finite may be NaN.
    worst = int((errors if allowed is None else shares).argmax())
    index = tuple(map(int, numpy.unravel_index(worst, actual.shape)))
    return Deviation(
        tensor=name,
        max_abs_error=errors.max().item(),
        tolerance_share=shares[index].item(),
        mismatches=int((shares > 1).count_nonzero()),
        index=index,
        actual=actual[index].item(),
        expected=expected[index].item(),
    )
