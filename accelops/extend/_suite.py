"""What an operator declares for `check_operator`, `verify` and `bench`. None of it is needed to call the operator."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeGuard

import torch
from torch import Tensor

from .._core.protocol import Declaration
from ._cases import Case, Extent, Layout

Cases = Iterable[Case] | Callable[[], Iterable[Case]]


class Terms(NamedTuple):
    """For each element of a result that is a sum: the sum of its terms' magnitudes, and their number."""

    magnitude: Tensor
    number: Tensor | int


Tolerance = (
    Literal["pointwise", "sum_of_products"]
    | Callable[..., Sequence[Terms]]
    | float
    | Mapping[torch.dtype, float]
    | None
)


class Peer(NamedTuple):
    """What a user could run in place of the operator.

    Attributes:
        name: Its name in the tables. `bench --no-compile` leaves out those that start with "compiled".
        run: It takes the definition's arguments.
        requires: The module without which it is left out.
    """

    name: str
    run: Callable[..., object]
    requires: str = "torch"

    @property
    def compiles(self) -> bool:
        return self.name.startswith("compiled")


class Tiny(NamedTuple):
    case: Case
    call: Callable[..., Tensor]  # It takes the case's tensors alone.


class Benchmark(NamedTuple):
    rows: Sequence[Case] = ()
    peers: Sequence[Peer] = ()
    tiny: Tiny | None = None
    through: Callable[..., object] | None = None
    calls: int = 1
    gathers: bool = False


class Suite:
    """The package's `cases` and `bench` modules are imported when they are first needed."""

    def __init__(self, operator: Declaration, tolerance: Tolerance) -> None:
        self.operator = operator
        self.tolerance = tolerance
        self.declared_through: Callable[..., object] | None = None
        self.declared_benchmark = Benchmark()
        self._counted: Callable[[Case], Extent] = lambda row: row.extent
        self._sources: list[Cases] = []
        self._declared: list[Case] = []
        self._cases: list[Case] | None = None

    def add(self, cases: Cases) -> None:
        self._sources.append(cases)
        self._cases = None

    @property
    def is_a_sum(self) -> bool:
        return self.tolerance == "sum_of_products" or callable(self.tolerance)

    @property
    def through(self) -> Callable[..., object] | None:
        self.operator.load("cases")
        return self.declared_through

    @property
    def declared(self) -> list[Case]:
        self.operator.load("cases")
        while self._sources:
            source = self._sources[0]
            self._declared += [self.checked(case) for case in (source() if callable(source) else source)]
            del self._sources[0]
        return self._declared

    @property
    def cases(self) -> list[Case]:
        """The declared ones, and their variations."""
        declared = self.declared
        if self._cases is None:
            self._cases = self.with_variations(declared)
        return self._cases

    @property
    def rows(self) -> Sequence[Case]:
        """Without declared rows, the large cases are timed, or else the first."""
        rows = self._benchmark.rows or [case for case in self.declared if case.large] or self.declared[:1]
        return [self.checked(row) for row in rows]

    @property
    def peers(self) -> Sequence[Peer]:
        """The first is the eager form, to which the mean speed-up refers."""
        if self._benchmark.peers:
            return self._benchmark.peers
        function = self.operator.function
        return [Peer("definition", function), Peer("compiled definition", torch.compile(function, dynamic=False))]

    @property
    def timed(self) -> Callable[..., object] | None:
        """What is timed in the operator's place."""
        return self._benchmark.through or self.through

    @property
    def timed_calls(self) -> int:
        return self._benchmark.calls

    @property
    def gathers(self) -> bool:
        return self._benchmark.gathers

    @property
    def timed_once(self) -> Callable[..., object] | None:
        """As `timed`, but it makes one call."""
        return self.timed if self.timed_calls == 1 else self.through

    @property
    def tiny(self) -> Tiny | None:
        return self._benchmark.tiny

    def count_only(self, part: Callable[[Case], Extent]) -> None:
        """Have an emulator count only the extent `part(row)` of each drawn row. It chooses the batch itself."""
        self._counted = part

    def counted_extent(self, row: Case) -> Extent:
        self.operator.load("bench")
        return self._counted(row)

    @property
    def _benchmark(self) -> Benchmark:
        self.operator.load("bench")
        return self.declared_benchmark

    def checked(self, case: Case) -> Case:
        """With its options filled in and checked."""
        if not isinstance(case, Case):
            raise TypeError(f"a case of {self.operator.name} is {case!r}; yield a Case, as in Case('ragged', x=(2, 5))")
        if case.options is not None:
            return case
        signature = self.operator.signature
        given = signature.all_defaults | case.arguments
        names = [*(slot.name for slot in signature.operands), *signature.kinds]
        faults = [f"has the unknown argument {name!r}" for name in case.arguments if name not in names]
        faults += [f"lacks the argument {name!r}" for name in names if name not in given]
        if faults:
            raise TypeError(f"case {case.name!r} of {self.operator.name} {faults[0]}; give it {', '.join(names)}")
        options = signature.parse([given[name] for name in signature.kinds])
        return case.replace(options=options, arguments={slot.name: given[slot.name] for slot in signature.operands})

    def with_variations(self, cases: Sequence[Case]) -> list[Case]:
        """Every operator also gets other strides, a zero gradient, non-finite values, and its higher derivatives."""
        if not cases:
            return []
        small = [case for case in cases if not case.large] or cases
        usual = max(small, key=self._reach).replace(private_formats=False)
        found = [*cases]
        layout: Layout
        for layout in "permuted", "sliced":
            if all(case.layout != layout for case in cases):
                found.append(usual.replace(name=f"{usual.name}-{layout}", layout=layout))
        if any(slot.precise for slot in self.operator.operands) and not any(case.mixed for case in cases):
            found.append(usual.replace(name=f"{usual.name}-mixed", mixed=True))
        permuted = next(case for case in found if case.layout == "permuted").replace(private_formats=False)
        found.append(usual.replace(name="shuffled-strides", layout="shuffled"))
        exact = [case for case in cases if case.exact and self.is_a_sum]
        if exact:  # Some options of an operator may have no exact result, such as those that divide.
            twin = usual if any(case.options == usual.options for case in exact) else max(exact, key=self._reach)
            found.append(
                twin.replace(name="shuffled-strides-exact", layout="shuffled", exact=True, private_formats=False)
            )
        found.append(usual.replace(name="derivatives", derivatives=True))
        found.append(usual.replace(name="zero-gradient", zero_gradient=True))
        for name in self._floating(usual)[:1]:
            found.append(usual.replace(name="zero-gradient-spoiled", zero_gradient=True, spoiled=name, exact=False))
        grads = [f"grad_{name}" for name in self.operator.signature.visible_names]
        for case in dict.fromkeys([usual, permuted]):
            for name in *grads, *self._floating(case):
                found.append(case.replace(name=f"{case.name}-spoiled-{name}", spoiled=name, exact=False))
        return found

    def _reach(self, case: Case) -> tuple[bool, int, bool]:
        """How much its variations can show. Those of an empty tensor show nothing, and a scalar has no strides."""
        shapes = [case.extent] if case.draw else [each for each in case.arguments.values() if _is_a_shape(each)]
        has_axes = not shapes or any(len(shape) > 1 for shape in shapes)
        return all(0 not in shape for shape in shapes), len(self._floating(case)), has_axes

    def _floating(self, case: Case) -> list[str]:
        """The operands that the case has, but for those that are declared as integers."""
        slots = [slot for slot in self.operator.operands if not slot.integer]
        return [slot.name for slot in slots if case.draw or case.arguments[slot.name] is not None]


def _is_a_shape(value: object) -> TypeGuard[Sequence[int]]:
    return isinstance(value, (tuple, list)) and all(isinstance(size, int) for size in value)
