"""The decorator that makes an operator, and the operator that it makes."""

import difflib
import functools
import inspect
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from .._core import backends
from .._core.checks import direct_plan, forget_plans, plan_for
from .._core.definition import DTYPES, Gradient
from .._core.dispatcher import Registration
from .._core.execution import execute
from .._core.kernels import run_function, with_a_second_try
from .._core.protocol import Declaration, Kernel, Library, Plan
from .._core.signature import Call, Options, Tensors
from ._cases import Case
from ._suite import Benchmark, Cases, Peer, Suite, Tiny, Tolerance

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
C = TypeVar("C", bound=Cases)
F = TypeVar("F", bound=Callable[..., object])
Runner = TypeVar("Runner", bound=Callable[..., tuple[Tensors, str]])

#: Every operator that has been defined, by its name.
OPERATORS: dict[str, "Operator[object]"] = {}
OWN_NAMESPACE = "accelops"


def operator(
    name: str,
    *,
    gradient: Gradient = None,
    tangent: Callable[..., object] | None = None,
    unread: Callable[[Options], Collection[str]] | None = None,
    tolerance: Tolerance = None,
    shape: Callable[..., object] | None = None,
    autocast: Literal["lower", "float32"] = "lower",
    onnx: Callable[..., object] | None = None,
    operations: Callable[..., int] | None = None,
    flops: Callable[[Plan], int] | None = None,
    vendor: Library | None = None,
    wanted: Callable[[Sequence[bool]], tuple[bool, ...]] | None = None,
    folded: Callable[[Options, int], Options] | None = None,
    package: str | None = None,
    sources: Sequence[str | os.PathLike[str]] = (),
    parts: Sequence["Operator[object]"] = (),
) -> Callable[[Callable[..., R]], "Operator[R]"]:
    """Turn an annotated PyTorch function, the *definition*, into an operator. All else is optional.

    >>> @operator("docs::soft_gate")
    ... def soft_gate(x: Tensor, bias: Tensor | None = None, *, slope: float = 0.25) -> Tensor:
    ...     return torch.nn.functional.leaky_relu(x if bias is None else x + bias, slope)
    >>> soft_gate(torch.tensor([-2.0, 3.0]))
    tensor([-0.5000,  3.0000])
    >>> torch.func.grad(soft_gate)(torch.tensor(-2.0))
    tensor(0.2500)

    A tensor parameter is a `Tensor`, a `Tensor | None` or a `list[Tensor]`; see `Operand`. An option is an `int`, a
    `float`, a `bool`, a `str`, a `torch.dtype`, a `Literal`, an `Enum`, a list or tuple of one of the first four, or
    any of these `| None`; see `Kind`. A NamedTuple as the last parameter may hold all of the options. The definition
    returns a `Tensor`, or a tuple or NamedTuple of them; see `Result`.

    Half types are computed in float32 and rounded once. The definition must not change its arguments, draw random
    numbers or read other trainable tensors, and the shapes of its results must not depend on the tensors' values.

    Every function below that is "called as the definition is" takes the definition's arguments, and also `precision`
    if it has a parameter of that name; see `Precision`.

    Args:
        name: "namespace::name", under which it appears in `torch.ops`.
        gradient: By default, autograd differentiates the definition. "linear" declares the operator linear in its
            differentiable tensors. "bilinear" declares it linear in each of the first two, plus a linear map of the
            others, such as a bias. With either, every order of gradient runs on the operator's kernels. A function is
            called as the definition is, after a gradient for each result, and returns the tensors' gradients by
            differentiable calls. It may have parameters for `needs` and for saved results.
        tangent: It goes with a gradient function, and lets tangents and second gradients run on kernels. It is called
            as the definition is, after a tuple with each tensor's change, and returns the results' changes by
            differentiable calls, usually of the operator itself. The tensors keep their dtypes. The change of a
            constant is None, and that of an optional tensor may be. It may have parameters for saved results.
        unread: `unread(options)` names the tensors whose values no gradient function or backward kernel reads. They
            are not kept for backward, and reach those functions with their shapes but any values. With this or with
            `tangent`, each saved result must declare an integer dtype.
        tolerance: How near a kernel must come to the definition; see `docs/tolerances.md`. The default admits any
            sound kernel. "pointwise" and "sum_of_products" demand float32 arithmetic and a single rounding. A function
            is called as a gradient function is, and returns the `Terms` of each result and of each gradient. A number,
            or a dict of them by dtype, allows that many times `|expected| + rms(expected)`.
        shape: It is called as the definition is, with shapes for tensors. It returns the result's shape (or one for
            each result), or raises ValueError. Without it the definition is run on meta tensors for each new shape.
        autocast: Under autocast, "lower" gives the features the autocast dtype, and "float32" gives them float32.
        onnx: It is called as the definition is while a model is exported to ONNX, with the tensors in their own dtype.
        operations: It is called as `shape` is, and returns the forward call's floating-point operations.
        flops: `flops(plan)` is what `FlopCounterMode` counts, if that is not to follow from `operations`.
        vendor: `vendor(plan, inputs)` gives a call's outputs by the device's own library. `portable` runs it.
        wanted: `wanted(needs)` says which of the needed gradients a backward pass is to compute just now.
        folded: `folded(options, count)` gives the options for that many calls, joined along their `fold` axes.
        package: The name of a package whose modules `kernels`, `cases` and `bench` declare more. Each one that exists
            is imported when it is first needed.
        sources: The .cu files, and any .cpp files, of its kernels for `cuda`, `rocm` and both emulators. Paths are
            relative to the calling module. They are built at first use or by `accelops build`; see `docs/tutorial.md`.
        parts: Operators that exist for this one's kernels to `run`. They need no cases, since this one's check them,
            and the commands do not list them. A backend that `supports` the whole runs its own kernel instead.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError(f"name is {name!r}; pass a namespace and a name, as in @operator('mylib::soft_gate')")
    if not (gradient in (None, "linear", "bilinear") or callable(gradient)):
        raise ValueError(f"gradient is {gradient!r}; pass 'linear', 'bilinear' or a function, or leave it out")
    if autocast not in ("lower", "float32"):
        raise ValueError(f"autocast is {autocast!r}; pass 'lower' or 'float32'")
    if not isinstance(parts, (list, tuple)) or not all(isinstance(part, Operator) for part in parts):
        raise TypeError(f"parts is {parts!r}; pass a list of what @operator returns")
    _check_tolerance(tolerance)
    files = _source_files(sources, module=sys._getframe(1).f_globals.get("__file__"))

    def define(function: Callable[..., R]) -> Operator[R]:
        defined: Operator[R] = Operator(
            name=name.removeprefix(f"{OWN_NAMESPACE}::"),
            function=function,
            gradient=gradient,
            shape=shape,
            autocast=autocast,
            onnx=onnx,
            operations=operations,
            flops=flops,
            vendor=vendor,
            wanted=wanted,
            folded=folded,
            package=package,
            sources=files,
            tangent=tangent,
            unread=unread,
            parts=tuple(parts),
        )
        defined._register(name.partition("::")[0], tolerance)
        return defined

    return define


def _source_files(sources: Sequence[str | os.PathLike[str]], module: str | None) -> tuple[Path, ...]:
    """A notebook has no file, so its paths are relative to the working directory."""
    if not isinstance(sources, (list, tuple)) or not all(isinstance(each, (str, os.PathLike)) for each in sources):
        raise TypeError(f"sources is {sources!r}; pass a list of paths, as in sources=['kernel.cu']")
    folder = Path(module).parent if module else Path()
    files = tuple(dict.fromkeys((folder / each).absolute() for each in sources))
    for file in files:
        if file.suffix not in (".cu", ".cpp"):
            raise ValueError(f"sources has {file.name!r}; list only .cu and .cpp files, whose headers accelops finds")
        if not file.is_file():
            raise FileNotFoundError(
                f"sources has {file}, which is missing; give its path from {folder.absolute()}, "
                "and in a wheel list it as package data"
            )
    return files


def _check_tolerance(tolerance: Tolerance) -> None:
    if tolerance is None or tolerance in ("pointwise", "sum_of_products") or callable(tolerance):
        return
    by_dtype = tolerance if isinstance(tolerance, Mapping) else {DTYPES[0]: tolerance}
    for dtype, value in by_dtype.items():
        if dtype not in DTYPES or not isinstance(value, (int, float)) or not 0 <= value < math.inf:
            raise ValueError(
                f"tolerance is {tolerance!r}; pass 'pointwise', 'sum_of_products', a function, "
                "a finite number from 0 up, or a dict of such numbers by dtype"
            )


class Operator(Declaration, Generic[R_co]):
    """What `operator` returns. Call it as you would call its definition.

    Attributes:
        name: "mylib::soft_gate", or for one of accelops' own operators just "dcnv3".
        function: The definition, as it was written.
    """

    _registration: Registration
    suite: Suite

    def _register(self, namespace: str, tolerance: Tolerance) -> None:
        differentiable = [slot.name for slot in self.operands if slot.gradient]
        if self.gradient == "bilinear" and len(differentiable) < 2:
            raise ValueError(f"gradient is 'bilinear', but {self.name} has only {differentiable}; pass 'linear'")
        if isinstance(self.gradient, str) and self.signature.saved:
            raise ValueError(f"gradient is {self.gradient!r}, which reads no result; do not save any of {self.name}'s")
        if (self.tangent or self.unread) and not (callable(self.gradient) and self.signature.saves_only_integers):
            raise ValueError(
                f"{self.name} declares `tangent` or `unread`; give it a gradient function, "
                "and save only results that declare an integer dtype"
            )
        if self.signature.optional and self.shape is None:
            raise ValueError(f"{self.name} has an optional result; declare its `shape`")
        if (earlier := OPERATORS.get(self.name)) is not None:
            if earlier.function.__module__ != self.function.__module__:
                raise ValueError(f"name {self.name!r} is taken by {earlier.function.__module__}; choose another")
            earlier._registration.withdraw()  # A notebook's cell has run again.
        self._registration = Registration(self, namespace)
        self.suite = Suite(self, tolerance)
        functools.update_wrapper(self, self.function, updated=())
        self.__signature__ = inspect.signature(self.function).replace(parameters=self.signature.parameters)
        OPERATORS[self.name] = self

    def __call__(self, *args: object, **kwargs: object) -> R_co:
        call = self.signature.bind(args, kwargs)
        if (plan := direct_plan(self, call)) is not None:
            results = self._registration.autograd.directly(call, plan)
        else:
            results = self._registration.observed(call)
        packed: R_co = results[0] if self.signature.returns_one else self.signature.packed(results)  # type: ignore[assignment]
        return packed

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    def __reduce__(self) -> str:
        """It is pickled by its name, as a function is."""
        return self.function.__qualname__

    def kernel(
        self, *names: str, backward: bool = False, when: Callable[[Plan], bool] | None = None
    ) -> Callable[[F], F]:
        """Decorate a function that computes the operator on the backends of these names, or with none on all.

        It is called as the definition is, with the tensors in their own dtype and strides, and never with an empty
        one. A `backward` kernel takes a gradient for each result first, and returns the tensors' gradients; it may have
        parameters for `needs` and for saved results. A kernel that has a parameter `out` fills the outputs that it is
        given there, where a gradient that is not needed is None. `when(plan)` may limit the calls that it takes, and
        is asked once for like calls.

        A "portable" kernel also serves Ascend, and with a warning every backend that lacks a kernel of its own.

        >>> @operator("docs::softplus")
        ... def softplus(x: Tensor) -> Tensor:
        ...     return (1 + x.exp()).log()
        >>> @softplus.kernel("cpu", "portable")
        ... def _(x):
        ...     return torch.nn.functional.softplus(x)
        """

        def add(function: F) -> F:
            self._add(Kernel(names, [backward], when, functools.partial(run_function, function)))
            return function

        self._check_names(names)
        return add

    def runner(self, *names: str, when: Callable[[Plan], bool] | None = None) -> Callable[[Runner], Runner]:
        """As `kernel`, for a function that does what `Backend.run` does, forward and backward.

        `function(plan, inputs, backend)` returns the outputs and the kernel's name, which is "" if it has only `run`
        other operators. `backend` is None on a device that has none.
        """

        def add(function: Runner) -> Runner:
            self._add(Kernel(names, [False, True], when, function))
            return function

        self._check_names(names)
        return add

    def _add(self, kernel: Kernel) -> None:
        self.declared_kernels.insert(0, kernel._replace(run=functools.partial(with_a_second_try, kernel.run)))
        forget_plans()  # Each has noted the kernel that serves it.

    def _check_names(self, names: Sequence[str]) -> None:
        """A backend that is not installed may have a kernel too, so only a near miss is taken for a slip."""
        known = [*backends.KNOWN, *backends.UNAVAILABLE]
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"a backend's name is {name!r}; write @{self.signature.name}.kernel('portable')")
            if name not in known and (near := difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.85)):
                raise ValueError(f"backend {name!r} is unknown; did you mean {near[0]!r}?")

    def run(self, tensors: Tensors, options: Sequence[object], needs: Sequence[bool] | None = None) -> Tensors:
        """The outputs of one call on real tensors, without autograd, for a kernel that is made of other operators.

        With `needs` it is a backward call. The tensors are in the order of `Plan.inputs`, and none is in a list.
        """
        call = Call(tensors, options, (), needs and tuple(needs))
        return execute(direct_plan(self, call) or plan_for(self, call), tensors)

    def parse(self, *values: object, **named: object) -> Options:
        """The options as a NamedTuple, checked and in their usual form."""
        defaults = self.signature.all_defaults
        rest = {name: defaults[name] for name in list(self.signature.kinds)[len(values) :] if name in defaults}
        return self.signature.parse(self.options(*values, **rest | named))

    def cases(self, cases: C, through: Callable[..., object] | None = None) -> C:
        """Decorate a function that yields the operator's cases, or pass them as a list.

        The frame adds variations of them: other strides, NaN and infinities, a zero gradient, and higher derivatives.

        Args:
            through: If users reach the operator through a wrapper, this is called as the definition is, and calls that.
        """
        self.suite.add(cases)
        self.suite.declared_through = through or self.suite.declared_through
        return cases

    def benchmark(
        self,
        rows: Iterable[Case] = (),
        peers: Iterable[Peer] = (),
        tiny: tuple[Case, Callable[..., Any]] | None = None,
        through: Callable[..., object] | None = None,
        calls: int = 1,
        gathers: bool = False,
    ) -> None:
        """Say what `accelops bench` times.

        Args:
            rows: The default is the large cases, or else the first case.
            peers: The first is the one that the mean speed-up refers to. The default is the definition, run eagerly
                and under `torch.compile`.
            tiny: A case whose time is all overhead, and a function that calls the operator on its tensors alone.
            through: As for `cases`, whose function is the default.
            calls: `through` and each peer make this many calls, as a model does after it has prepared them once.
            gathers: Each multiply-add of `operations` loads a value of its own, as a bilinear sampler's does. The rate
                of loads from the cache then limits the rows too.
        """
        self.suite.declared_benchmark = Benchmark(
            list(rows), list(peers), tiny and Tiny(*tiny), through, calls, gathers
        )
