"""What operators and backends know of each other: a declaration, the plan of one call, and a backend.

They share this file because the types of each name the other two.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from . import audit, torch_private
from .definition import DTYPES, Definition, Gradient, autograd_on, converted, sum_dtype
from .signature import Call, Options, Tensors

Shape = Sequence[int]
Role = Literal["first", "second", "added", "constant"]
Library = Callable[["Plan", Tensors], Tensors]

# A backend that does not say what it serves was written for these.
_FIRST_RELEASE = {"correlation", "dcnv3", "dcnv4", "depthwise_conv2d", "dynamic_conv1d", "ms_deform_attn"}


class Spec(NamedTuple):
    """An input without its data."""

    shape: Shape
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...] | None  # A tensor that is not strided has none, and is refused.


class Output(NamedTuple):
    """A result that is yet to be allocated."""

    shape: Shape
    dtype: torch.dtype
    memory_format: torch.memory_format


class Kernel(NamedTuple):
    """A kernel in Python, as `Declaration.kernel_for` gives it. `run` is called as a `runner` is."""

    backends: Sequence[str]  # With no names it serves every backend, and a device that has none.
    backward: Collection[bool]  # These are the directions that it serves.
    when: Callable[["Plan"], bool] | None
    run: Callable[["Plan", Tensors, "Backend | None"], tuple[Tensors, str]]


class Route(NamedTuple):
    """How one backend serves a call."""

    backend: "Backend | None"
    kernel: Kernel | None  # The operator has declared this for the backend.
    supported: bool  # The backend has one of its own.


@dataclass(eq=False, repr=False)
class Declaration(Definition):
    """An operator as a backend sees it, in `plan.operator`. It has a `name`, and the arguments that `operator` got."""

    name: str
    function: Callable[..., object]
    gradient: Gradient
    shape: Callable[..., object] | None
    autocast: Literal["lower", "float32"]
    onnx: Callable[..., object] | None
    operations: Callable[..., int] | None
    flops: Callable[["Plan"], int] | None
    vendor: Library | None
    wanted: Callable[[Sequence[bool]], tuple[bool, ...]] | None
    folded: Callable[[Options, int], Options] | None
    package: str | None
    sources: tuple[Path, ...] = ()
    tangent: Callable[..., object] | None = None
    unread: Callable[[Options], Collection[str]] | None = None
    parts: tuple["Declaration", ...] = ()

    def __post_init__(self) -> None:
        super().__init__(self.function, self.gradient)
        self.declared_kernels: list[Kernel] = []
        factors: list[Role] = ["second", "first"] if self.gradient == "bilinear" else []
        #: A bilinear operator is the product of its first two differentiable operands, plus a linear map of the others.
        self.roles: list[Role] = [
            "constant" if not slot.gradient else factors.pop() if factors else "added" for slot in self.operands
        ]

    def load(self, module: str) -> None:
        """Import this module of the operator's `package`, if it has one, and so declare the kernels in it."""
        if self._has(module):
            import_module(f"{self.package}.{module}")

    def _has(self, module: str) -> bool:
        return bool(self.package and find_spec(f"{self.package}.{module}"))

    def declares(self, name: str) -> bool:
        """Whether it has a kernel for this name, or a module of this name that is yet to be loaded."""
        return any(name in kernel.backends for kernel in self.kernels) or self._has(name)

    @cached_property
    def kernels(self) -> list[Kernel]:
        self.load("kernels")
        return self.declared_kernels

    def kernel_for(self, plan: "Plan", backend: str | None) -> Kernel | None:
        """The kernel in Python that serves the call on the backend of this name, or None. The latest comes first.

        Call it as `kernel.run(plan, inputs, backend)`.
        """
        for kernel in self.kernels:
            serves = plan.backward in kernel.backward and (backend in kernel.backends or not kernel.backends)
            if serves and (kernel.when is None or kernel.when(plan)):
                return kernel
        return None

    def reads(self, needs: tuple[bool, ...], lengths: tuple[int, ...], options: Options) -> Sequence[bool]:
        if self.unread:
            names = self.unread(options if type(options) is self.options else self.signature.parse(options))
            return self.signature.per_tensor([slot.name not in names for slot in self.operands], lengths)
        if not isinstance(self.gradient, str):
            return [True] * len(needs)
        return _reads(tuple(self.signature.per_tensor(self.roles, lengths)), needs)


@lru_cache(maxsize=1024)
def _reads(roles: tuple[Role, ...], needs: tuple[bool, ...]) -> Sequence[bool]:
    """Whether the needed gradients depend on each operand's values. Each factor serves only the other's."""
    needed = [role for role, need in zip(roles, needs, strict=True) if need]
    read = {"first": "second" in needed, "second": "first" in needed, "added": False, "constant": True}
    return [read[role] for role in roles]


@dataclass(frozen=True, eq=False)
class Plan:
    """A checked call. Like calls share one Plan, so a backend may cache on it.

    A forward call takes the operands and gives the results. A backward call takes the results' gradients, the operands
    and the saved results, and gives a gradient for each operand. The tensors of a list come one after another.

    Attributes:
        operator: The operator. Its `name` is "mylib::soft_gate", or for one of accelops' own just "dcnv3".
        backward: Whether this is a backward call.
        options: The options, as a NamedTuple.
        inputs: The `shape`, `dtype`, `device` and `strides` of each input, or None for one that is left out.
        outputs: The `shape`, `dtype` and `memory_format` of each output, or None for one that is not needed.
        dtype: The dtype of the features.
        device: The device of all tensors.
        empty: Whether a tensor has no elements. No kernel gets such a call.
        lengths: The length of each list of tensors.
    """

    operator: Declaration
    backward: bool
    options: Options
    inputs: tuple[Spec | None, ...]
    outputs: tuple[Output | None, ...]
    dtype: torch.dtype
    device: torch.device
    empty: bool
    lengths: tuple[int, ...] = ()

    @cached_property
    def kernel(self) -> str:
        """The operator's name, with "_backward" after it in a backward call."""
        return self.operator.name + "_backward" * self.backward

    @property
    def precision(self) -> torch.dtype:
        """The dtype in which sums and coordinates are kept."""
        return sum_dtype(self.dtype)

    @cached_property
    def needs(self) -> tuple[bool, ...]:
        """Whether each output is to be computed."""
        return tuple(spec is not None for spec in self.outputs)

    @cached_property
    def reads(self) -> tuple[bool, ...]:
        """Whether the outputs depend on each input's values. An input on which they do not may hold anything."""
        if not self.backward:
            return (True,) * len(self.inputs)
        grads, operands, saved = self.operator.signature.parts(self.inputs)
        pairs = zip(operands, self.operator.reads(self.needs, self.lengths, self.options), strict=True)
        reads = [read or (spec is not None and not spec.dtype.is_floating_point) for spec, read in pairs]
        return (*[True] * len(grads), *reads, *[True] * len(saved))

    @cached_property
    def unrecorded(self) -> "Plan":
        # This is the call as it runs where no backward call can follow.
        optional = self.operator.signature.optional
        if self.backward or not optional:
            return self
        outputs = [None if index in optional else spec for index, spec in enumerate(self.outputs)]
        return replace(self, outputs=tuple(outputs))

    def operations(self) -> int:
        """The floating-point operations of the forward call, or 0 if the operator does not declare them."""
        operator = self.operator
        operands = operator.signature.parts(self.inputs)[1] if self.backward else self.inputs
        shapes = [spec and spec.shape for spec in operands]
        arguments = operator.signature.arguments(shapes, self.options, self.lengths)
        return arguments.apply(operator.operations) if operator.operations else 0

    def allocate(self) -> list[Tensor | None]:
        """Outputs for a kernel to fill. While they are being checked, they start as NaN between two fences."""
        if (record := audit.current.get()) is not None:
            return [None if spec is None else record.fenced(*spec, self.device) for spec in self.outputs]
        return [None if allocator is None else allocator() for allocator in self._allocators]

    @cached_property
    def _allocators(self) -> list[Callable[[], Tensor] | None]:
        return [None if spec is None else audit.real_allocator(*spec, self.device) for spec in self.outputs]

    @cached_property
    def _strides(self) -> list[tuple[int, ...] | None]:
        return [None if spec is None else audit.strides_of(*spec) for spec in self.outputs]

    @cached_property
    def routes(self) -> dict[int, Route]:
        # `execute` notes here how each backend serves this call, by the backend's `id`.
        return {}

    def zeros(self) -> Tensors:
        """Outputs that are all zero."""
        return [None if output is None else output.zero_() for output in self.allocate()]

    def by_definition(self, inputs: Tensors, formula: bool = True) -> Tensors:
        """The outputs by the operator's definition, or by its gradient function if it has one and `formula` is true."""
        operator = self.operator
        with self.without_autocast():
            wide = converted([None if tensor is None else tensor.detach() for tensor in inputs], self.precision)
            call = Call(wide, self.options, self.lengths, self.needs if self.backward else None)
            if not self.backward:
                results = operator.results(call, self.precision)
            elif (formula or operator.unread) and callable(operator.gradient):
                results = operator.by_formula(call, self.precision)
            else:
                with autograd_on(), torch.no_grad():
                    plain = [each.clone() if each is not None and each.is_inference() else each for each in wide]
                    results = operator.gradients(call._replace(tensors=plain), self.precision)
            return self.settled(results, inputs)

    def without_autocast(self) -> AbstractContextManager[object]:
        """A context manager in which PyTorch's operators on this device keep their inputs' dtypes."""
        kind = self.device.type
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            return torch_private.without_autocast(kind)
        return nullcontext()

    def settled(self, results: Tensors, inputs: Tensors) -> Tensors:
        """Make what PyTorch code has returned into the outputs, each of them dense, fresh and of its own dtype."""
        taken = {_address(tensor) for tensor in inputs if tensor is not None}
        outputs: list[Tensor | None] = []
        for index, spec in enumerate(self.outputs):
            result = results[index] if spec and index < len(results) else None
            if spec is not None:
                result = self._as_output(index, spec, result, taken)
                taken.add(_address(result))
            outputs.append(result)
        return outputs

    def _as_output(self, index: int, spec: Output, result: Tensor | None, taken: Collection[int]) -> Tensor:
        if result is None and self.backward:  # As in autograd, this stands for zeros.
            return audit.allocator(*spec, self.device)().zero_()
        fits = isinstance(result, Tensor) and result.shape == tuple(spec.shape) and result.device == self.device
        if result is None or not fits or result.dtype not in (spec.dtype, *_wider(spec.dtype)):
            found = f"{result.dtype} {list(result.shape)} on {result.device}" if torch.is_tensor(result) else result
            raise RuntimeError(
                f"output {index} of {self.kernel} is {found}, not {spec.dtype} {list(spec.shape)} on {self.device}; "
                "its shape and dtype must be the definition's, and must not depend on the tensors' values"
            )
        usual = result.dtype == spec.dtype and result.stride() == self._strides[index] and not result.storage_offset()
        if usual and not (result.is_neg() or result.is_conj() or _address(result) in taken):
            return result.detach()
        return audit.allocator(*spec, self.device)().copy_(result)


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except (NotImplementedError, RuntimeError):  # Not every device's tensors have a storage.
        return 0


def _wider(dtype: torch.dtype) -> Sequence[torch.dtype]:
    return (torch.float32, torch.float64) if dtype.is_floating_point and dtype != torch.float64 else ()


class Backend:
    """The base of a class in the entry-point group `accelops.backends`. A class without this base is given it.

    A backend sets `name` and `device`, and has `supports` and `run`. Everything else has a default.

    Attributes:
        name: What it is called, as in its entry point.
        device: The device whose tensors it serves.
        dtypes: The features' dtypes that it serves.
        automatic: Whether it serves its device without being asked.
        any_device: Whether it serves tensors on every device once it is asked.
        execution: "hardware", or "emulated" if another processor does the device's work.
        spare: Whether it serves, before `portable`, the calls for which its device's own backend has no kernel. It
            gets those whose `path` is its name.
        looks_up: The names of the kernels in Python that `run` looks up itself, with `Declaration.kernel_for`.
    """

    name: str
    device: torch.device
    dtypes: Collection[torch.dtype] = DTYPES
    automatic = False
    any_device = False
    execution = "hardware"
    spare = False
    looks_up: Collection[str] = ()

    def __repr__(self) -> str:
        where = ""
        with suppress(RuntimeError):  # torch knows the name of a plugin's device only once that has loaded.
            where = f" on {self.device}"
        return f"<accelops backend {self.name!r}{where}, {self.execution}>"

    def supports(self, plan: Plan) -> bool:
        """Whether it has a kernel for this call. If it has none, the call takes the next best path.

        It is asked once for like calls.
        """
        return plan.operator.name in _FIRST_RELEASE

    def run(self, plan: Plan, inputs: Tensors) -> tuple[Tensors, str]:
        """The tensors of `plan.outputs`, and the name of the kernel. Take them from `plan.allocate()`.

        A name that starts with "vendor_" stands for the device's own library, which is held to a wider tolerance.
        A backend that has several paths puts the one that it took before a slash, as in "triton/dcnv3".
        """
        raise NotImplementedError(f"backend {self.name!r} has no `run`")

    def path(self, plan: Plan) -> str:
        """The path that `run` would take for a call that it supports, if it has several."""
        return "kernel"

    def advice(self, operator: Declaration) -> list[str]:
        """What a user could install to make the operator faster here, for `accelops doctor` and the reports."""
        return []

    def probe(self) -> str | None:
        """Why it cannot run here, with the remedy, or None. It runs at import, so it loads and starts nothing."""
        return None

    def describe(self, device: torch.device) -> dict[str, str | None]:
        """`device_name`, `driver`, `library`, `library_sha256` and `isa` for the reports, as far as they apply."""
        return {}

    def unfit(self, device: torch.device) -> str | None:
        """Why it cannot serve this one device, which then runs `portable`; or None. It is asked at the first call."""
        return None

    def devices(self) -> list[torch.device] | None:
        """All of the node's devices, if it can have several, for a check of the fleet and for `accel_device`."""
        return None

    def current(self, device: torch.device) -> AbstractContextManager[object]:
        """A context manager that makes this device the current one."""
        return nullcontext()

    def checking(self, operator: Declaration, device: torch.device) -> AbstractContextManager[object]:
        """A context manager around an operator's cases in `check_operator` and `verify`.

        It may build what the operator needs, so that a failure is reported once, and may turn on slower checks.
        """
        return nullcontext()

    def present(self) -> bool:
        """Whether the node has the hardware, usable or not."""
        return False

    def diagnose(self) -> list[str]:
        """What keeps the node's hardware from its kernels, each with the remedy, for `accelops doctor`."""
        return []

    def rounds_factors(self, device: torch.device) -> bool:
        """Whether the device's own library rounds float32 factors, as TF32 does."""
        return False

    def rounds_products(self, device: torch.device) -> bool:
        """Whether the user has let float32 matmul round its factors, so that a kernel that calls it does."""
        matmul = getattr(torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda, "matmul", None)
        if (precision := getattr(matmul, "fp32_precision", None)) is not None:  # torch has had this since 2.9.
            return precision not in ("none", "ieee")
        return torch.get_float32_matmul_precision() != "highest"

    def saturates(self) -> bool:
        """Whether the device has no NaN and no infinity, so that the cases with them are skipped."""
        return False

    def convolve(self, library: Library, plan: Plan, inputs: Tensors) -> Tensors:
        """`library(plan, inputs)`, which calls the device's own library, with any conversions that the device needs."""
        return library(plan, inputs)

    def vendor_bound(
        self, operator: Declaration, name: str, expected: Tensor, dtype: torch.dtype, usual: Tensor
    ) -> Tensor:
        """The error that is allowed in each element of the result `name` of the device's own library."""
        return usual

    def formats(
        self, operator: Declaration, tensors: Sequence[Tensor]
    ) -> Mapping[str, AbstractContextManager[Sequence[Tensor]]]:
        """For each of the device's private storage formats, a label and a context manager that gives `tensors` in it.

        It is asked in the cases that have `private_formats`.
        """
        return {}
