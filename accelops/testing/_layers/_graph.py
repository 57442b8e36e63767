"""Cutting autograd's graph between layers, and differentiating one piece of it."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from .._sample import Named


class Source(NamedTuple):
    """A tensor at which a piece begins. `key` is the same on both sides, and `name` is for the user."""

    key: object
    name: str


class _Alias(torch.autograd.Function):
    """The same memory with the same strides. Unlike a leaf or a view of one, it may be changed in place."""

    @staticmethod
    def forward(ctx: object, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> Tensor:
        return grad


def cut(tensor: Tensor, source: Source) -> Tensor:
    """The tensor, as the beginning of a new piece."""
    leaf = tensor.detach().requires_grad_()
    mark(leaf, source)
    with torch.enable_grad():
        alias: Tensor = _Alias.apply(leaf)  # type: ignore[no-untyped-call]
    vars(alias).update(vars(tensor))
    return alias


def mark(leaf: Tensor, source: Source) -> None:
    vars(leaf)["_accelops_source"] = source


def _leaves(tensors: Iterable[Tensor]) -> Iterator[tuple[Source, Tensor]]:
    waiting: list[Node | None] = [get_gradient_edge(tensor).node for tensor in tensors]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, Tensor) and (source := vars(leaf).get("_accelops_source")):
            yield source, leaf


def gradients(ends: Named, seeds: Named) -> dict[Source, Tensor]:
    """Those of the piece that ends in these tensors, with respect to all that it begins with."""
    outputs = [ends[name] for name in seeds]
    leaves = dict(_leaves(outputs))
    if not leaves:
        return {}
    # The code after a layer may use the same nodes again, as a residual connection does.
    grads = torch.autograd.grad(outputs, [*leaves.values()], [*seeds.values()], retain_graph=True, allow_unused=True)
    return {source: grad for source, grad in zip(leaves, grads, strict=True) if grad is not None}


class Seeds:
    """Each piece gets a random gradient of its own. The model's real one may be zero there, or may underflow."""

    def __init__(self) -> None:
        self._seed = lru_cache(maxsize=16)(_seed)

    def of(self, ends: Named, scale: float) -> Named:
        return {
            name: (self._seed(place, tensor.shape) * scale).to(tensor.dtype).to(tensor.device)
            for place, (name, tensor) in enumerate(ends.items())
            if tensor.requires_grad
        }


def _seed(place: int, shape: torch.Size) -> Tensor:
    """It is exact in every dtype. No element is zero, which would leave a gradient unchecked."""
    generator = torch.Generator().manual_seed(place)
    steps = torch.randint(-64, 64, shape, generator=generator, dtype=torch.float32, device="cpu")
    return (steps + 0.5) / 64
