"""Your own operators and backends, on the API that accelops' own are written with. Start with `operator`.

These annotations give an option a check, or a meaning:

| Annotation | Takes |
| --- | --- |
| `Size`, `Margin` | An int or an `(h, w)` pair, from 1 or from 0 up to 2**24. The definition gets a pair |
| `Count`, `Counts` | An int from 1 to 2**24, or a list of them |
| `Steps` | An int from 0 to 2**24. One compiled graph serves all of its values |
| `Real` | A float that is finite in float32 |
| `ChannelsLast` | A bool. If it is true, results of four axes and `permuted` operands' gradients are channels last |
| `Precision` | Nothing from the caller. A parameter `precision: Precision` gets `sum_dtype` of the call's features |

A definition that rounds coordinates to `precision` picks the same pixels in float64 as a kernel does in float32.
`Array`, `IntOrPair`, `Pair`, `Shape` and `Tensors` are aliases for type annotations.
"""

from .._core.capture import is_tracing, readable
from .._core.definition import converted, sum_dtype
from .._core.options import (
    ChannelsLast,
    Count,
    Counts,
    IntOrPair,
    Kind,
    Margin,
    Pair,
    Real,
    Size,
    Steps,
    check_tensor,
    count,
    pair,
    real,
)
from .._core.parameters import Operand, Result
from .._core.protocol import Backend, Declaration, Kernel, Plan, Shape
from .._core.signature import Precision, Tensors
from .._core.warning import report_fault
from ._cases import Array, Case, Extent, Random, both_tiers
from ._chunks import ceil_div, chunks, even_size
from ._extension import load_extension
from ._operator import Operator, operator
from ._suite import Peer, Terms

__all__ = [
    "Array",
    "Backend",
    "Case",
    "ChannelsLast",
    "Count",
    "Counts",
    "Declaration",
    "Extent",
    "IntOrPair",
    "Kernel",
    "Kind",
    "Margin",
    "Operand",
    "Operator",
    "Pair",
    "Peer",
    "Plan",
    "Precision",
    "Random",
    "Real",
    "Result",
    "Shape",
    "Size",
    "Steps",
    "Tensors",
    "Terms",
    "both_tiers",
    "ceil_div",
    "check_tensor",
    "chunks",
    "converted",
    "count",
    "even_size",
    "is_tracing",
    "load_extension",
    "operator",
    "pair",
    "readable",
    "real",
    "report_fault",
    "sum_dtype",
]
