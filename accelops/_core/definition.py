"""Running an operator's definition, which is plain PyTorch, and differentiating it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from . import torch_private
from .signature import Call, Options, Signature, Tensors

T = TypeVar("T")
Gradient = Literal["linear", "bilinear"] | Callable[..., object] | None
DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums and coordinates are kept for features of `dtype`: float64 for itself, or else float32."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_floating(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point()


def converted(tensors: Tensors, dtype: torch.dtype) -> list[Any]:
    """The floating-point tensors in this dtype, and the others as they are."""
    return [tensor.to(dtype) if tensor is not None and tensor.is_floating_point() else tensor for tensor in tensors]


@contextmanager
def autograd_on() -> Iterator[None]:
    """Leaving inference mode also turns autograd back on inside a kernel of the dispatcher.

    It turns autograd's device threads on as well, which would see neither an audit nor the backend in effect.
    """
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
        torch_private.tracking_views(),
    ):
        yield


def vjp(function: Callable[[Tensors], Tensors], inputs: Tensors, needs: Sequence[bool], grads: Tensors) -> Tensors:
    """The needed gradients of `function(inputs)`, which are differentiable in turn if grad mode is on."""
    places = [place for place, need in enumerate(needs) if need]
    given = [grad for grad in grads if grad is not None]

    def selected(*variables: Tensor) -> list[Tensor]:
        replaced = dict(zip(places, variables, strict=True))
        results = function([replaced.get(place, tensor) for place, tensor in enumerate(inputs)])
        return [result for result, grad in zip(results, grads, strict=True) if grad is not None]  # type: ignore[misc]

    variables: list[Any] = [inputs[place] for place in places]
    # Transforms refuse plain autograd, and `torch.func.vjp` refuses saved-tensor hooks, so each has its place.
    if torch_private.transforms_active() or any(map(torch_private.is_wrapped, variables)):
        found = torch.func.vjp(selected, *variables)[1](given)
    else:
        found = _by_autograd(selected, variables, given)
    by_place = dict(zip(places, found, strict=True))
    return [by_place.get(place) for place in range(len(inputs))]


def _by_autograd(function: Callable[..., list[Tensor]], inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Tensors:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [tensor.view_as(tensor).requires_grad_() for tensor in inputs]  # One tensor may be passed twice.
        live = [pair for pair in zip(function(*aliases), grads, strict=True) if pair[0].requires_grad]
        if not live:
            return [torch.zeros_like(tensor) for tensor in inputs]
        results, seeds = zip(*live, strict=True)
        return torch.autograd.grad(results, aliases, seeds, create_graph=create_graph, materialize_grads=True)


class Definition:
    """The methods that take a Call want its options checked, and compute in the dtypes of its tensors."""

    def __init__(self, function: Callable[..., object], gradient: Gradient) -> None:
        self.function = function
        self.gradient = gradient
        self.signature = Signature(function)
        self.operands = self.signature.operands
        self.options = self.signature.options

    def features(self, operands: Tensors, lengths: Sequence[int]) -> int:
        """The place of the tensor that sets a call's dtype and device."""
        slots = self.signature.slots(lengths)
        present = [place for place, tensor in enumerate(operands) if tensor is not None]
        if not present:
            raise TypeError(f"{self.signature.name} got no tensor; pass at least one")

        def rank(place: int) -> tuple[bool, bool, bool]:
            slot = slots[place]
            return not (slot.floating or is_floating(operands[place])), slot.dtype is not None, slot.precise

        return min(present, key=rank)

    def results(self, call: Call, precision: torch.dtype, function: Callable[..., object] | None = None) -> Tensors:
        """All results of the definition, or of another function with its arguments."""
        returned = self.signature.arguments(self._operands(call), call.options, call.lengths).apply(
            function or self.function, precision=precision
        )
        return self.checked_results(returned)

    def _operands(self, call: Call) -> Tensors:
        """A definition may take any view of them, and cannot differentiate those that have no gradient."""
        return [
            tensor if tensor is None else (tensor if slot.gradient else tensor.detach()).contiguous()
            for slot, tensor in zip(self.signature.slots(call.lengths), call.tensors, strict=True)
        ]

    def checked_results(self, returned: object) -> Tensors:
        results: Sequence[Any] = returned if isinstance(returned, (tuple, list)) else [returned]
        optional = self.signature.optional
        due = [each for index, each in enumerate(results) if each is not None or index not in optional]
        if len(results) != len(self.signature.results) or not all(isinstance(each, Tensor) for each in due):
            kinds = ", ".join(type(each).__name__ for each in results)
            names = ", ".join(result.name for result in self.signature.results)
            raise TypeError(f"a function of {self.signature.name} returned ({kinds}); return a tensor for {names}")
        return results

    def gradients(self, backward: Call, precision: torch.dtype) -> Tensors:
        """The needed gradients of the definition, by autograd."""
        assert backward.needs is not None
        grads, operands, _ = self.signature.parts(backward.tensors)

        def visible(tensors: Tensors) -> Tensors:
            results = self.results(Call(tensors, backward.options, backward.lengths), precision)
            return [results[index] for index in self.signature.visible]

        return vjp(visible, operands, backward.needs, grads)

    def by_formula(self, backward: Call, precision: torch.dtype) -> Tensors:
        """The gradients by the operator's own gradient function."""
        assert callable(self.gradient)
        grads, operands, saved = self.signature.parts(backward.tensors)
        operands = self._operands(backward._replace(tensors=operands))
        return self.call_backward(self.gradient, backward._replace(tensors=[*grads, *operands, *saved]), precision)

    def call_backward(
        self, function: Callable[..., object], backward: Call, precision: torch.dtype, **offered: object
    ) -> Tensors:
        """Call a gradient function or a backward kernel, and return a gradient or None for each tensor."""
        assert backward.needs is not None
        signature = self.signature
        grads, operands, saved = signature.parts(backward.tensors)
        offered |= {signature.results[index].name: each for index, each in zip(signature.saved, saved, strict=True)}
        needs = tuple(signature.nested(backward.needs, backward.lengths))
        arguments = signature.arguments(operands, backward.options, backward.lengths)
        returned = arguments.apply(function, *grads, precision=precision, needs=needs, **offered)
        return [] if returned is None else self._per_tensor(returned, backward.lengths)

    def _per_tensor(self, returned: object, lengths: Sequence[int]) -> Tensors:
        """The operands that are declared to have no gradient may be left out."""
        grads = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        if len(self.operands) == 1 and self.operands[0].is_list and all(isinstance(each, Tensor) for each in grads):
            grads = [grads]
        differentiable = [slot.name for slot in self.operands if slot.gradient]
        names = differentiable if len(grads) == len(differentiable) else [slot.name for slot in self.operands]
        if len(grads) != len(names):
            raise TypeError(
                f"a backward function of {self.signature.name} returned {len(grads)} values; "
                f"return a gradient or None for each of {', '.join(differentiable)}"
            )
        by_name = dict(zip(names, grads, strict=True))
        empty = self.signature.nested([None] * len(self.signature.slots(lengths)), lengths)
        nested = [
            none if by_name.get(slot.name) is None else by_name[slot.name]
            for slot, none in zip(self.operands, empty, strict=True)
        ]
        flat, found = self.signature.flattened(nested)
        if found != tuple(lengths):
            raise TypeError(f"a backward function of {self.signature.name} returned lists of {found}, not {lengths}")
        return flat

    # Backends that were written for the first release call these three.

    def filled(self, given: Sequence[T]) -> list[T | None]:
        """With None for each optional operand that is left out at the end."""
        return [*given, *[None] * (len(self.operands) - len(given))]

    def reference(self, *arguments: Any) -> Tensor:
        """`reference(*operands, options, precision)` is the definition, for an operator that takes no list."""
        *operands, options, precision = arguments
        output: Tensor = self.signature.packed(self.results(Call(operands, options), precision))
        return output

    def reference_results(
        self, grad_output: Tensor, *inputs: Tensor, options: Options, precision: torch.dtype
    ) -> list[Tensor]:
        """The definition's one output, and then the gradient of each floating-point input."""
        with autograd_on():
            leaves = [tensor.detach().clone().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
            output = self.reference(*self.filled(leaves), options, precision)
            variables = [leaf for leaf in leaves if leaf.requires_grad]
            return [output.detach(), *torch.autograd.grad(output, variables, grad_output.detach().clone())]
