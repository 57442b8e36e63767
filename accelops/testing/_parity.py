"""Running one case on one backend, against the CPU's float64 result."""

import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._core import audit, backends, warning
from .._core.definition import DTYPES, sum_dtype
from .._core.protocol import Backend
from ..extend import Case, Operator
from . import _derivatives
from ._expected import Expected
from ._sample import Named, Sample, digest, draw
from ._tolerance import Deviation, compare, general_tolerance, uses_tf32, vendor_bound

Rule = Literal["bounded", "exact", "vendor", "layers"]
_SATURATES = "the device is in saturation mode, which has no NaN and no infinity"
_MOST_VARIABLES = 8  # With more, only the subsets of one variable and of all but one are tried.


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@contextmanager
def determinism(wanted: bool = True) -> Iterator[None]:
    """This way to the flag does not import the compiler, as `torch.use_deterministic_algorithms` does."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error" if wanted else before)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


@dataclass
class Result:
    backend: str
    device: str
    op: str
    dtype: str
    case: str
    rule: Rule
    status: Literal["pass", "mismatch", "error", "skip"] = "pass"
    message: str = ""
    kernels: list[str] = field(default_factory=list)
    expected_from: str | None = None
    inputs_sha256: str | None = None
    tensors: list[Deviation] = field(default_factory=list)


class _Attempt(NamedTuple):
    """One forward and backward pass of a case."""

    label: str  # This goes before each of its faults.
    tensors: AbstractContextManager[Sequence[Tensor]]
    needed: Collection[str] | None = None  # These operands require a gradient, if not all do.
    halving: bool = False


@dataclass
class Trial:
    """A case in one dtype. Its expected values are computed once, for every backend that it is run on."""

    operator: Operator[object]
    case: Case
    dtype: torch.dtype
    seed: int

    @cached_property
    def sample(self) -> Sample:
        return draw(self.operator, self.case, self.dtype, self.seed)

    @cached_property
    def expected(self) -> Expected:
        return Expected(self.sample, self.dtype)

    @cached_property
    def _digest(self) -> str:
        return digest(self.sample.tensors)

    @property
    def subsets(self) -> list[list[str]]:
        """The operands that require a gradient in the later passes. A case's dtypes and tiers go round all subsets."""
        names = self.sample.variables
        count = 2 ** len(names) - 1  # A subset is a number with a bit for each name. The first pass has had them all.
        if not self.case.derivatives:
            start = zlib.crc32(self.case.name.removesuffix("-exact").encode()) + self.seed
            numbers = [(start + DTYPES.index(self.dtype) + len(DTYPES) * self.case.exact) % count] if count else []
        elif len(names) <= _MOST_VARIABLES:
            numbers = list(range(count))
        else:
            numbers = [number for bit in range(len(names)) for number in (2**bit, count - 2**bit)]
        bits = {name: 2**place for place, name in enumerate(reversed(names))}
        return [[name for name in names if number & bits[name]] for number in numbers]

    def allowed(self, result: Result, backend: Backend) -> Named:
        """The error that is allowed in each element. A tensor without an entry must be exact."""
        if result.rule == "exact":
            return {}
        if result.rule == "bounded":
            return self.expected.bounds
        allowed = {}
        # Only the bounds know of the sums that cancel, and of the kinks in an operator that has a tangent function.
        plain_sum = self.operator.suite.is_a_sum and not self.operator.tangent
        for name, value in self.expected.finite.items():
            if value.is_floating_point():
                usual = vendor_bound(value, self.dtype, torch.device(result.device))
                usual = backend.vendor_bound(self.operator, name, value, self.dtype, usual)
                allowed[name] = usual if plain_sum else usual.maximum(self.expected.bounds[name])
        return allowed

    def run(self, backend: Backend, device: torch.device) -> tuple[Result, Named]:
        """The verdict, and on the CPU the backend's results: those of the pass that failed, or else of the first."""
        rule: Rule = "exact" if self.case.exact else "bounded"
        result = Result(backend.name, str(device), self.operator.name, dtype_name(self.dtype), self.case.name, rule)
        try:
            # A definition may call other operators.
            with backends.using(backends.find("reference")), warning.faults_raise():
                if reason := self._reason_to_skip(backend):
                    result.status, result.message = "skip", reason
                    return result, {}
                faults, kept = self._faults(backend, device, result)
        except Exception as error:  # The other cases still have something to say.
            result.status, result.message = "error", f"{result.message}{type(error).__name__}: {error}"
            return result, {}
        if faults:
            result.status, result.message = "mismatch", "; ".join(faults)
        return result, kept

    def _reason_to_skip(self, backend: Backend) -> str | None:
        if self.dtype not in backend.dtypes:
            return f"{backend.name} does not serve {dtype_name(self.dtype)}"
        if self.case.spoiled is None:
            return None
        if backend.saturates():
            return _SATURATES
        try:
            _ = self.expected.must_be_spoiled
        except (RuntimeError, IndexError, ValueError):
            _ = Trial(self.operator, self.case.replace(spoiled=None), self.dtype, self.seed).expected.values
            return f"the definition refuses a {self.case.spoiled} that is not finite"
        return None

    def _faults(self, backend: Backend, device: torch.device, result: Result) -> tuple[list[str], Named]:
        result.expected_from = self.expected.source
        result.inputs_sha256 = self._digest
        if self.case.derivatives and (faults := _derivatives.false_declarations(self.sample)):
            return faults, {}
        placed = self.sample.on(device).tensors
        attempts = [_Attempt("", nullcontext(placed))]
        for subset in self.subsets:
            wanted = " and ".join(f"grad_{name}" for name in subset)
            label = f"with only {wanted}: " if wanted else "with no gradient: "
            attempts.append(_Attempt(label, nullcontext(placed), needed=subset))
        if self.case.private_formats:
            attempts += [_Attempt(*each) for each in backend.formats(self.operator, placed).items()]
        kept: Named = {}
        for attempt in attempts:
            result.message = attempt.label  # This goes before an exception too.
            actual, faults, chunked = self._attempt(backend, attempt, result)
            result.message = ""
            if faults:
                return [attempt.label + fault for fault in faults], actual
            if not kept and chunked and not self.case.large and (self.case.exact or not self.operator.suite.is_a_sum):
                attempts.append(_Attempt("in small chunks: ", nullcontext(placed), halving=True))
            kept = kept or actual
        if self.case.derivatives and self.dtype == sum_dtype(self.dtype):
            factor = general_tolerance(self.dtype, backend.rounds_factors(device) or uses_tf32(device))
            other = draw(self.operator, self.case, self.dtype, self.seed + 1)
            faults, left_out = _derivatives.wrong_derivatives(self.sample, other, backend, device, self.dtype, factor)
            if left_out:
                result.message = f"PyTorch cannot do these for the definition on {device}: {', '.join(left_out)}"
            return faults, kept
        return [], kept

    def _attempt(self, backend: Backend, attempt: _Attempt, result: Result) -> tuple[Named, list[str], bool]:
        """The results that were computed, the faults, and whether a kernel worked in chunks."""
        with attempt.tensors as tensors, audit.audit(attempt.halving) as record, determinism(self.case.deterministic):
            sample = self.sample.with_tensors(tensors)
            with backends.using(backend):
                results = sample.results(sample.as_users_call, attempt.needed)
            actual = {name: tensor.cpu() for name, tensor in results.items()}
            unchanged = digest([tensor.cpu() for tensor in tensors]) == result.inputs_sha256
        result.kernels += [kernel for kernel in record.kernels if not (attempt.label and kernel in result.kernels)]
        spares = [each.name for each in backends.AVAILABLE.values() if each.spare]
        if any(kernel.partition(":")[0] not in (backend.name, *spares, backends.PORTABLE) for kernel in record.kernels):
            raise RuntimeError(f"another backend ran in {backend.name}'s place: {', '.join(record.kernels)}")
        if not record.kernels:
            raise RuntimeError(f"no kernel of {backend.name} ran")
        if any(":vendor_" in kernel for kernel in record.kernels):
            result.rule = "vendor"
        faults = self._judge(actual, result, backend)
        for name, tensor in results.items():
            if not tensor.is_contiguous(memory_format=self._formats[name]):
                faults.append(f"{name} has strides {tensor.stride()}, not {self._formats[name]}")
        if record.overran():
            faults.append("a kernel wrote outside its output")
        if not unchanged:
            faults.append("a kernel changed its input")
        return actual, faults, record.chunked

    @cached_property
    def _formats(self) -> dict[str, torch.memory_format]:
        """Each result's. The gradient of an operand that has no other order of its axes is always contiguous."""
        option = self.operator.signature.channels_last
        asked = option is not None and getattr(self.sample.case.options, option)
        plain = {f"grad_{slot.name}" for slot in self.sample.slots if not slot.permuted}
        return {
            name: torch.channels_last if asked and value.dim() == 4 and name not in plain else torch.contiguous_format
            for name, value in self.expected.values.items()
        }

    def _judge(self, actual: Named, result: Result, backend: Backend) -> list[str]:
        """The result keeps each tensor's worst deviation in any attempt."""
        faults = []
        worst = {deviation.tensor: deviation for deviation in result.tensors}
        bounds = self.allowed(result, backend)
        for name, tensor in actual.items():
            value, dtype = self.expected.values[name], self.expected.dtypes[name]
            if (tensor.shape, tensor.dtype) != (value.shape, dtype):
                faults.append(f"{name} is {tensor.dtype} {list(tensor.shape)}, not {dtype} {list(value.shape)}")
                continue
            deviation = compare(name, *self._comparable(name, tensor, bounds.get(name)))
            if name not in worst or deviation.tolerance_share > worst[name].tolerance_share:
                worst[name] = deviation
            if deviation.mismatches:
                faults.append(str(deviation))
        result.tensors = list(worst.values())
        return faults

    def _comparable(self, name: str, actual: Tensor, allowed: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The arguments of `compare`, without the elements that are rightly not finite."""
        value = self.expected.values[name]
        if allowed is None:
            return actual, value, None
        if self.case.spoiled is not None:  # Only a finite value can be wrong here, as a NaN that spreads is not silent.
            swallowed = self.expected.must_be_spoiled[name] & actual.isfinite()
            compared = swallowed | (actual.isfinite() & value.isfinite() & allowed.isfinite())
            return actual.where(compared, 0), value.where(compared, 0), allowed.where(compared & ~swallowed, 1)
        if actual.isfinite().all():
            return actual, value, allowed
        if value.isnan().all():
            raise ValueError(f"the definition's {name} is NaN throughout; draw the case's tensors within its domain")
        agreed = (actual.isnan() & value.isnan()) | (actual.isinf() & (actual == value.to(actual.dtype)))
        return actual.masked_fill(agreed, 0), value.masked_fill(agreed, 0), allowed
