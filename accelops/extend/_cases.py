"""The cases on which an operator is checked and timed, and the seeded numbers that fill them."""

import copy
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.signature import Options

Array = NDArray[np.float64]
Layout = Literal["contiguous", "permuted", "sliced", "expanded", "shuffled"]


class Extent(NamedTuple):
    """The size of a `Case.drawn`, which `accelops bench --scaling` grows. Its `draw` says what each field means."""

    batch: int
    channels: int
    height: int
    width: int


class Random:
    """Numbers that depend on the seed and the label alone.

    They come from PCG64's raw stream, which numpy keeps stable, by arithmetic that IEEE 754 fixes. torch's and numpy's
    own distributions change with the version and the instruction set.
    """

    def __init__(self, seed: int, label: str) -> None:
        self._bits = np.random.PCG64([seed, zlib.crc32(label.encode())])

    def uniform(self, shape: Sequence[int], low: float = -1.0, high: float = 1.0) -> Array:
        """Numbers from `low` up to `high`."""
        unit = (self._bits.random_raw(math.prod(shape)) >> np.uint64(11)) * 2.0**-53
        return np.reshape(low + (high - low) * unit, shape)

    def integers(self, shape: Sequence[int], low: int, high: int) -> Array:
        """Whole numbers from `low` to `high`, both included."""
        return np.floor(self.uniform(shape, 0, high - low + 1)) + low

    def indices(self, shape: Sequence[int], count: int) -> NDArray[np.int64]:
        """Indices into an axis of `count` elements, as int64."""
        return np.asarray(self.integers(shape, 0, count - 1), np.int64)

    def normal(self, shape: Sequence[int], sigma: float) -> Array:
        """Sums of twelve uniform numbers. They are normal out to six sigma, and need no call into libm."""
        return sum((self.uniform(shape, -0.5, 0.5) for _ in range(12)), np.zeros(shape)) * sigma

    def data(self, shape: Sequence[int], exact: bool) -> Array:
        """What a tensor holds by default: numbers from -1 to 1, or in an exact case whole numbers from -3 to 3."""
        return self.integers(shape, -3, 3) if exact else self.uniform(shape)


class Case:
    """One set of arguments on which the operator is checked.

    Give each tensor as its shape, as a tensor, or as a function that draws it. The function may take a `Random`, and
    returns an array or a tensor. Give a list of tensors as a list of those, and each option as its value. What is left
    out has its default.

    >>> Case("ragged", x=(2, 5, 7), index=lambda random: random.indices((4,), 7), slope=0.1).replace(layout="sliced")
    <case ragged>

    `replace` sets these attributes:

    Attributes:
        exact: The data are small integers, so that every result must equal the definition's to the last bit.
        layout: The tensors' strides: "contiguous", "permuted", "sliced", "expanded" or "shuffled".
        mixed: The `precise` operands are float32 beside half features.
        deterministic: It runs as under `torch.use_deterministic_algorithms(True)`.
        large: It has the size of a model, so only `accelops verify --full` runs it.
        private_formats: It also runs in the device's own storage formats, for which the device may compile a kernel.
        zero_gradient: The results' gradients are all zero.
        spoiled: The name of a tensor, such as "x" or "grad_output", that holds NaN and both infinities.
        derivatives: Every subset of the gradients, the tangents and the second order are checked too.
        family: In `accelops bench`, the name of the rows that share a mean, if that is not all of the operator's.
        on_cpu: With False, `accelops bench` times it only on accelerators.
    """

    exact = False
    layout: Layout = "contiguous"
    mixed = False
    deterministic = False
    large = False
    private_formats = False
    zero_gradient = False
    spoiled: str | None = None
    derivatives = False
    family = ""
    on_cpu = True
    extent = Extent(0, 0, 0, 0)
    options: Options = None
    draw: Callable[["Case", Random], Sequence[object]] | None = None

    def __init__(self, name: str, /, **arguments: object) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"a case's name is {name!r}; pass a word first, as in Case('ragged', x=(2, 5))")
        self.name = name
        self.arguments = arguments

    @classmethod
    def drawn(
        cls,
        name: str,
        extent: Sequence[int],
        options: Options,
        draw: Callable[["Case", Random], Sequence[object]],
        **attributes: object,
    ) -> "Case":
        """A case whose tensors depend on each other. `draw(case, random)` returns them all, for `case.extent`.

        `options` comes from `Operator.parse`.
        """
        return cls(name).replace(extent=Extent(*extent), options=options, draw=draw, **attributes)

    def replace(self, **attributes: object) -> "Case":
        """A copy with these attributes."""
        for name in attributes:
            if not hasattr(self, name):
                raise TypeError(f"a case has no attribute {name!r}; pass the operator's arguments to Case(...) itself")
        twin = copy.copy(self)
        vars(twin).update(attributes)
        return twin

    def __repr__(self) -> str:
        return f"<case {self.name}>"


def both_tiers(*cases: Case) -> list[Case]:
    """Each case as it is, and again as an exact one whose name ends in "-exact"."""
    return [twin for case in cases for twin in (case, case.replace(name=f"{case.name}-exact", exact=True))]
