"""The declaration of an operator. Dispatch, gradients, `verify`, `bench` and the tests all read it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._arguments import Kind, kinds
from ._cases import Case, Peer, Row

Shape = Sequence[int]


class Operand(NamedTuple):
    """A tensor argument. The first one holds features, and the output has its dtype. Axis 0 is the batch."""

    name: str
    axes: tuple[str, ...]
    precise: bool = False  # may be float32 beside half features, and autocast never lowers it
    permuted: tuple[int, ...] | None = None  # the other order of the axes in memory that models produce


class Terms(NamedTuple):
    """For each element of a result: the sum of its terms' magnitudes, and their number."""

    magnitude: Tensor
    number: Tensor | int


@dataclass(eq=False, repr=False)
class Operator:
    name: str
    operands: tuple[Operand, ...]
    #: A NamedTuple whose fields are annotated with the kinds in `_arguments`.
    options: Any
    #: `(*shapes, options)` gives the output's shape, or raises ValueError. Ranks are already checked.
    output_shape: Callable[..., Shape]
    #: `(*inputs, options, precision)`: the definition in plain PyTorch, with coordinates rounded to `precision`.
    reference: Callable[..., Tensor]
    #: `(grad_output, *inputs, options, precision)`: the gradients in differentiable ATen calls, from which higher
    #: orders come. None declares the operator bilinear: its own kernels then give every order.
    aten_backward: Callable[..., Sequence[Tensor]] | None
    #: `(evaluate, grad_output, *inputs, options, precision)` gives the Terms of the output and of each gradient;
    #: `evaluate(grad_output, *inputs)` gives the output and the gradients in float64.
    terms: Callable[..., Sequence[Terms]]
    cases: Sequence[Case]
    rows: Sequence[Row]
    tiny: Row  # a call whose time is all overhead
    peers: Sequence[Peer]  # the first is the eager form that speed targets refer to
    #: `(extent, options)` gives the floating-point operations of the forward kernel; backward takes twice as many.
    operations: Callable[..., int]
    kinds: tuple[tuple[str, Kind], ...] = field(init=False)

    def __post_init__(self) -> None:
        self.kinds = kinds(self.options)

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    def parse(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([kind.parse(name, value) for (name, kind), value in zip(self.kinds, values, strict=True)])

    def reference_results(
        self, grad_output: Tensor, *inputs: Tensor, options: Any, precision: torch.dtype
    ) -> list[Tensor]:
        """The reference's output, then its gradients by autograd."""
        # Leaving inference mode also turns autograd back on inside a dispatcher kernel.
        with torch.inference_mode(False), torch.enable_grad():
            leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
            output = self.reference(*leaves, options, precision)
            return [output.detach(), *torch.autograd.grad(output, leaves, grad_output.detach().clone())]


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The precision of sums and coordinates for features of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32
