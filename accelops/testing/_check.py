"""`check_operator`: the cases of `accelops verify`, and PyTorch's own checks of an operator."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from .._core import backends
from .._core.definition import DTYPES, autograd_on
from .._core.protocol import Backend
from ..extend import Case, Operator
from ..extend._operator import OPERATORS
from ._parity import Trial, dtype_name
from ._sample import Sample, draw

_MOST_SHOWN = 10
_MOST_KINDS = 6  # This many cases with different options or operands get the costlier checks.


def check_operator(
    op: Callable[..., object] | str,
    backend: Backend | str | None = None,
    *,
    dtypes: Iterable[torch.dtype] | None = None,
    cases: Iterable[Case] | None = None,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless the operator keeps accelops' contract on the backend.

    Each case runs in each dtype, and its results and gradients are held to the definition's in float64 on the CPU. So
    are variations with other strides, with NaN and infinities, and with every subset of `requires_grad`. No kernel
    may change its input or write outside its output. A declared `gradient` must be true. Tangents, the second order
    and `vmap` must be the definition's, and `torch.library.opcheck` must pass. On an emulator, the kernels of an
    operator's `sources` get the "strict" checks. Sources that do not build raise RuntimeError.

    >>> @operator("docs::squash")
    ... def squash(x: Tensor) -> Tensor:
    ...     return x.tanh()
    >>> check_operator(squash, cases=[Case("matrix", x=(5, 7))])

    Args:
        op: An operator, or its name. One of accelops' own functions, such as `accelops.dcnv3`, will do too.
        backend: A backend or its name. The default is `accelops.backend()`.
        dtypes: The default is all that the backend serves.
        cases: The default is the operator's own, but for the large ones.
        seed: It chooses the cases' numbers.
    """
    __tracebackhide__ = True
    operator = _operator(op)
    chosen = _backend(backend)
    served = [dtype for dtype in DTYPES if dtype in chosen.dtypes]
    wanted = served if dtypes is None else list(dtypes)
    if not wanted or any(dtype not in served for dtype in wanted):
        raise ValueError(f"dtypes is {wanted}; pass some of those that backend {chosen.name!r} serves, {served}")
    suite = operator.suite
    declared = [case for case in suite.declared if not case.large] if cases is None else list(map(suite.checked, cases))
    if not declared:
        raise ValueError(f"{operator.name} has no small case; declare one with its `cases`, or pass `cases` here")
    with chosen.checking(operator, chosen.device):
        faults = list(_faults(operator, chosen, wanted, declared, seed))
    if len(faults) > _MOST_SHOWN:
        faults[_MOST_SHOWN:] = [f"... and {len(faults) - _MOST_SHOWN} more"]
    if faults:
        raise AssertionError("\n  ".join([f"{operator.name} fails on {chosen.name}:", *faults]))


def _operator(op: object) -> Operator[object]:
    if isinstance(op, Operator):
        return op
    is_ours = getattr(op, "__module__", "").startswith("accelops.")
    name = getattr(op, "__name__", None) if is_ours else op
    if not isinstance(name, str) or name not in OPERATORS:
        raise TypeError(f"op is {op!r}; pass what @accelops.extend.operator returns, or one of {', '.join(OPERATORS)}")
    return OPERATORS[name]


def _backend(backend: Backend | str | None) -> Backend:
    if not isinstance(backend, (Backend, str, type(None))):
        raise TypeError(f"backend is {backend!r}; pass a backend's name, such as 'portable'")
    return backends.find(backend) if isinstance(backend, str) else backend or backends.backend()


def _faults(
    operator: Operator[object], backend: Backend, dtypes: Sequence[torch.dtype], declared: Sequence[Case], seed: int
) -> Iterator[str]:
    """The derivatives come first, since a false declaration explains every other fault."""
    widest = min(dtypes, key=DTYPES.index)
    kinds = _of_each_kind(declared)
    varied = operator.suite.with_variations(declared)
    jobs = [(case.replace(derivatives=True), widest) for case in kinds]
    jobs += [(case, dtype) for case in varied for dtype in dtypes]
    passed = True
    for case, dtype in jobs:
        result, _ = Trial(operator, case, dtype, seed).run(backend, backend.device)
        if result.status in ("mismatch", "error"):
            passed = False
            yield f"case {case.name} in {dtype_name(dtype)}: {result.message}"
    for case in kinds[:2] if passed else ():
        with backends.using(backend):
            yield from _opcheck(draw(operator, case, widest, seed).on(backend.device))


def _of_each_kind(cases: Sequence[Case]) -> list[Case]:
    kinds: dict[str, Case] = {}
    for case in cases:
        absent = [name for name, value in case.arguments.items() if value is None]
        kinds.setdefault(repr((case.options, absent)), case.replace(exact=False))
    return list(kinds.values())[:_MOST_KINDS]


def _opcheck(sample: Sample) -> Iterator[str]:
    """Its schema, its autograd registration, its fake tensors, and its gradients under compilation."""
    entry = sample.operator._registration.forward
    tests = ["test_schema", "test_autograd_registration", "test_faketensor"]
    if all(each.isfinite().all() for each in sample.results(sample.as_users_call).values()):
        tests.append("test_aot_dispatch_dynamic")  # It takes a NaN for a difference.
    with autograd_on():
        call = sample.call({name: sample.operands[name].detach().requires_grad_() for name in sample.variables})
        arguments = tuple(entry.arguments_of(call))
        outcomes = torch.library.opcheck(entry.op, arguments, test_utils=tests, raise_exception=False)
    for test, outcome in outcomes.items():
        if outcome != "SUCCESS":
            yield f"case {sample.case.name} in opcheck's {test}: {type(outcome).__name__}: {outcome}"
