"""The tensors of a case, and what the operator and its definition make of them."""

import hashlib
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._core.checks import make_plan
from .._core.definition import autograd_on, sum_dtype
from .._core.entry import outputs_of
from .._core.parameters import Slot
from .._core.protocol import Plan
from .._core.signature import Arguments, Call
from ..extend import Case, Operator, Random
from ._strides import expanded, laid_out, shuffled

Named = dict[str, Tensor]
Function = Callable[[Named], Named]
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Sample:
    """`grads` has a gradient for each floating-point result, by that result's name. An absent operand has no entry."""

    operator: Operator[object]
    case: Case
    grads: Named
    operands: Named
    lengths: tuple[int, ...] = ()

    @property
    def slots(self) -> Sequence[Slot]:
        return self.operator.signature.slots(self.lengths)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.grads.values(), *self.operands.values()]

    @property
    def variables(self) -> list[str]:
        """The names of the operands that can have a gradient."""
        present = [slot for slot in self.slots if slot.name in self.operands and slot.gradient and self.grads]
        return [slot.name for slot in present if self.operands[slot.name].is_floating_point()]

    def with_tensors(self, tensors: Iterable[Tensor]) -> "Sample":
        remaining = iter(tensors)
        grads = {name: next(remaining) for name in self.grads}
        return replace(self, grads=grads, operands={name: next(remaining) for name in self.operands})

    def map(self, function: Callable[[Tensor], Tensor]) -> "Sample":
        """With the function applied to each floating-point tensor."""
        return self.with_tensors(function(each) if each.is_floating_point() else each for each in self.tensors)

    def on(self, device: torch.device) -> "Sample":
        """Copies on the device, with the same values and the case's strides."""
        orders = [_other_order(slot, self.operands[slot.name]) for slot in self.slots if slot.name in self.operands]
        first = self.operator.operands[0]
        follows_the_input = first.axes is None or self.operator.signature.channels_last
        of_grads = [_other_order(first, grad) if follows_the_input else None for grad in self.grads.values()]
        return self.with_tensors(
            shuffled(tensor, order, Random(index, digest([tensor])), device)
            if self.case.layout == "shuffled"
            else laid_out(tensor, self.case.layout, order, index, device)
            for index, (tensor, order) in enumerate(zip(self.tensors, of_grads + orders, strict=True))
        )

    def call(self, operands: Named | None = None) -> Call:
        given = self.operands | (operands or {})
        return Call([given.get(slot.name) for slot in self.slots], self.case.options, self.lengths)

    def plan(self) -> Plan:
        return make_plan(self.operator, self.call(), real=True)

    def backward_plan(self) -> Plan:
        """That of a backward call for every gradient."""
        operands = self.call().tensors
        tensors = self.operator.signature.joined(self.plan().allocate(), operands)
        return make_plan(self.operator, Call(tensors, self.case.options, self.lengths, (True,) * len(operands)))

    def arguments(self, operands: Named | None = None) -> Arguments:
        return self.operator.signature.arguments(self.call(operands).tensors, self.case.options, self.lengths)

    def named(self, returned: Tensor | Sequence[Tensor]) -> Named:
        """What a call returns, by the results' names."""
        return dict(zip(self.operator.signature.visible_names, outputs_of(returned), strict=True))

    def as_users_call(self, operands: Named) -> Named:
        """The results with some operands replaced."""
        positional, named, _ = self.arguments(operands)
        function: Callable[..., Any] = self.operator.suite.through or self.operator
        return self.named(function(*positional, **named))

    def definition(self, precision: torch.dtype) -> Function:
        """As `as_users_call`, in plain PyTorch."""
        operator = self.operator
        return lambda operands: self.named(operator.signature.packed(operator.results(self.call(operands), precision)))

    def results(self, function: Function, needed: Collection[str] | None = None) -> Named:
        """The function's results, and then the gradients of all variables or of the `needed` ones."""
        names = [name for name in self.variables if needed is None or name in needed]
        with autograd_on():
            leaves = {name: self.operands[name].detach().requires_grad_() for name in names}
            results = function(leaves)
            grads = vjp(results, leaves, self.grads)
        found = {name: result.detach() for name, result in results.items()}
        return found | {f"grad_{name}": grad for name, grad in grads.items()}


def vjp(results: Named, leaves: Named, grads: Named, create_graph: bool = False) -> Named:
    live = [name for name in grads if results[name].requires_grad]
    if not (live and leaves):
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    outputs, seeds = [results[name] for name in live], [grads[name] for name in live]
    found = torch.autograd.grad(outputs, [*leaves.values()], seeds, create_graph=create_graph, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def directions(like: Named, label: str) -> Named:
    """Random tangents or gradients. They are the same on both sides of a comparison, and exact in every dtype."""
    found = {}
    for name, tensor in like.items():
        steps = Random(0, label + name).integers(tensor.shape, -64, 64)
        found[name] = torch.as_tensor(steps / 64).to(tensor.dtype).to(tensor.device)
    return found


def _other_order(slot: Slot, tensor: Tensor) -> Sequence[int] | None:
    if slot.permuted and len(slot.permuted) == tensor.dim():
        return slot.permuted
    return None if slot.axes else range(tensor.dim())[::-1]


def draw(operator: Operator[object], case: Case, dtype: torch.dtype, seed: int) -> Sample:
    """Dense CPU tensors, with the same bits on every node."""
    case = operator.suite.checked(case)
    random = Random(seed, f"{operator.name}/{case.name}")
    signature = operator.signature
    if case.draw:
        given, lengths = signature.flattened(operator.filled(case.draw(case, random)))
    else:
        given, lengths = signature.flattened([case.arguments[slot.name] for slot in operator.operands])
    slots = signature.slots(lengths)
    pairs = [(slot, value) for slot, value in zip(slots, given, strict=True) if value is not None]
    arrays = {slot.name: _array(slot, value, case, random) for slot, value in pairs}
    dtypes = {slot.name: slot.dtype or (sum_dtype(dtype) if case.mixed and slot.precise else dtype) for slot in slots}

    def operands() -> Named:
        return {name: _tensor(array, dtypes[name]) for name, array in arrays.items()}

    sample = Sample(operator, case, {}, operands(), lengths)
    outputs = sample.plan().outputs
    results = [(signature.results[index].name, outputs[index]) for index in signature.visible]
    specs = {name: spec for name, spec in results if spec is not None and spec.dtype.is_floating_point}
    seeds = {name: np.asarray(random.data(spec.shape, case.exact)) for name, spec in specs.items()}
    if case.zero_gradient:
        for array in seeds.values():
            array.fill(0)
    if case.spoiled is not None:
        candidates = {f"grad_{name}": array for name, array in seeds.items()} | arrays
        spoiled = candidates.get(case.spoiled, candidates.get(f"{case.spoiled}[0]"))
        if spoiled is not None and spoiled.dtype.kind == "f":
            _spoil(spoiled, random)
            sample = replace(sample, operands=operands())
    sample = replace(sample, grads={name: _rounded(array, specs[name].dtype) for name, array in seeds.items()})
    if case.layout == "expanded":
        return sample.with_tensors(expanded(tensor, index).contiguous() for index, tensor in enumerate(sample.tensors))
    return sample


def _array(slot: Slot, value: object, case: Case, random: Random) -> NDArray[Any]:
    """From a shape, a function, an array or a tensor."""
    if callable(value):
        with torch.random.fork_rng(devices=[]):  # The function may use torch's own generator.
            torch.default_generator.manual_seed(int(random.integers([], 0, 2**31)))
            value = value(random) if _takes_an_argument(value) else value()
    if isinstance(value, Tensor):
        return (value.double() if value.is_floating_point() else value).numpy(force=True).copy()
    if isinstance(value, (np.ndarray, np.generic)):
        return np.asarray(value) if case.draw else np.array(value)
    if not isinstance(value, (tuple, list)) or not all(isinstance(size, int) and size >= 0 for size in value):
        raise TypeError(f"case {case.name!r} has {slot.name}={value!r}; pass a shape, a tensor or a function")
    if slot.dtype == torch.bool:
        return np.asarray(random.uniform(value) > 0)
    if slot.integer:
        raise TypeError(f"case {case.name!r} has only a shape for the integers of {slot.name}; pass a function")
    return np.asarray(random.data(value, case.exact))


def _takes_an_argument(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def _tensor(array: NDArray[Any], dtype: torch.dtype) -> Tensor:
    if array.dtype.kind == "f" and dtype.is_floating_point:
        return _rounded(array, dtype)
    tensor = torch.from_numpy(array)
    return tensor if dtype.is_floating_point else tensor.to(dtype)


def _rounded(array: NDArray[Any], dtype: torch.dtype) -> Tensor:
    """It goes through float32, since torch's version decides whether a double is rounded to half once or twice."""
    return torch.from_numpy(array).to(sum_dtype(dtype)).to(dtype)


def _spoil(array: NDArray[Any], random: Random) -> None:
    """There are few enough that some results read an infinity and no NaN, and others neither."""
    count = 3 * max(array.size // 1500, 1)
    places = np.argsort(random.uniform([array.size]), kind="stable")[:count]
    array.flat[places] = [math.nan, math.inf, -math.inf]


def digest(tensors: Sequence[Tensor]) -> str:
    """Names the values, whatever the bits of their NaNs."""
    total = hashlib.sha256()
    for tensor in tensors:
        values = tensor.nan_to_num(0.0, math.inf, -math.inf)
        total.update(values.view(_BITS[tensor.itemsize]).numpy().tobytes())
    return total.hexdigest()[:16]
