"""One of the two runs of `assert_matches_cpu`, on its own copies of the inputs and the module."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook

from . import _contents
from ._sample import Named


@dataclass
class Conversion:
    dtype: torch.dtype | None  # None leaves each tensor's own.
    device: torch.device
    widened: bool  # After the rounding to `dtype`, it goes on to float64.

    def tensor(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.detach().to(self.device, copy=True)
        rounded = tensor.detach().to(self.dtype or tensor.dtype).to(self.device, copy=True)
        return rounded.double() if self.widened else rounded

    def module(self, module: Module) -> Module:
        twin = copy.deepcopy(module).to(dtype=self.dtype).to(self.device)
        return twin.double() if self.widened else twin


class Side:
    def __init__(
        self,
        call: Callable[..., object],
        inputs: Sequence[object],
        kwargs: Mapping[str, object],
        conversion: Conversion,
        gradients: bool,
    ) -> None:
        given = inputs, dict(kwargs)
        marked = any(isinstance(leaf, Tensor) and leaf.requires_grad for _, leaf in _contents.leaves(given, ""))

        def convert(tensor: Tensor) -> Tensor:
            needed = gradients and tensor.is_floating_point() and (tensor.requires_grad or not marked)
            return conversion.tensor(tensor).requires_grad_(needed)

        self._inputs, self._kwargs = _contents.replaced(given, tensor=convert, module=conversion.module)
        self._twin: Module | None = None
        self._call = call
        module = getattr(call, "__self__", call)
        if isinstance(module, Module):  # The call may be a method of one.
            self._twin = conversion.module(module)
            self._call = self._twin if module is call else getattr(self._twin, call.__name__)
        self._gradients = gradients
        self._dtype = conversion.dtype
        self.sources = self._tensors(self._inputs, self._kwargs)

    def operands(self) -> list[Tensor]:
        """The inputs and the parameters."""
        return list(_contents.tensors((self._inputs, self._kwargs, self._twin), "", buffers=False).values())

    def layers(self) -> dict[str, Module]:
        """Every module in the call and the inputs. With a single model, they have the names that it gives them."""
        given = {"": self._twin, "input": self._inputs, "kwargs": self._kwargs}
        found = (each for name, value in given.items() for each in _contents.leaves(value, name))
        models = {name: leaf for name, leaf in found if isinstance(leaf, Module)}
        return {
            name: layer
            for prefix, model in models.items()
            for name, layer in model.named_modules(prefix=prefix if len(models) > 1 else "")
        }

    def _tensors(self, inputs: Sequence[object], kwargs: Mapping[str, object]) -> Named:
        given = _contents.tensors(inputs, "input") | _contents.tensors(kwargs, "kwargs")
        return given | _contents.tensors(self._twin, "")

    def forward(self) -> None:
        """Sets `outputs`, the `constants` among them such as counts and strings, and the `state` that it leaves."""
        with torch.set_grad_enabled(self._gradients):
            given = self._inputs, self._kwargs
            inputs, kwargs = _contents.replaced(given, tensor=Tensor.clone, module=lambda twin: twin)
            self.outputs, self.constants = _contents.results(self._call(*inputs, **kwargs), "output")
        if not self.outputs:
            raise TypeError("fn_or_module returns no tensor; return one, or a tuple, list or dict of them")
        self.state = {
            f"after the call, {name}": tensor
            for name, tensor in self._tensors(inputs, kwargs).items()
            if _contents.is_dense(tensor)
        }

    def backward(self, seeds: Named) -> Named:
        sources = {name: tensor for name, tensor in self.sources.items() if tensor.requires_grad}
        outputs = {name: self.outputs[name] for name in seeds if self.outputs[name].requires_grad}
        grads = [torch.zeros_like(tensor) for tensor in sources.values()]
        if outputs and sources:
            given = [seeds[name].to(output.dtype).to(output.device) for name, output in outputs.items()]
            grads = list(torch.autograd.grad([*outputs.values()], [*sources.values()], given, materialize_grads=True))
        return {f"the gradient of {name} at ": grad for name, grad in zip(sources, grads, strict=True)}

    @contextmanager
    def refusing_closures(self) -> Iterator[None]:
        """Goes around the float64 side's `forward`. Weights that a function closes over are the same on both sides.

        With floating-point inputs PyTorch itself refuses the mixed dtypes, but a lookup by integers would pass.
        """
        floating = [tensor.is_floating_point() for tensor in self.sources.values()]
        if self._twin is not None or (floating and all(floating)):
            yield
            return
        own = set(map(id, self.sources.values()))

        def refuse_a_foreign(module: Module, inputs: object, output: object) -> None:
            foreign = any(each.is_floating_point() and id(each) not in own for each in module.parameters(recurse=False))
            narrow = any(tensor.dtype != torch.float64 for tensor in _floating(output))
            if foreign and (narrow or not any(floating)):
                raise _closure(f"calls a module, {type(module).__name__}, that it was not given")

        with register_module_forward_hook(refuse_a_foreign):
            yield
        if any(floating) or not (outputs := _floating(self.outputs)):
            return
        if any(tensor.requires_grad for tensor in outputs) or _floating(_closed_over(self._call)):
            raise _closure("uses floating-point tensors that it was not given")
        if self._dtype is not None:
            raise _closure(f"was given nothing to convert to {self._dtype}")


def _floating(value: object) -> list[Tensor]:
    return [tensor for tensor in _contents.tensors(value, "").values() if tensor.is_floating_point()]


def _closed_over(call: Callable[..., object]) -> object:
    if not inspect.isfunction(call):
        return getattr(call, "__self__", call)
    variables = inspect.getclosurevars(call)
    return variables.nonlocals, variables.globals, call.__defaults__


def _closure(fault: str) -> ValueError:
    return ValueError(
        f"fn_or_module {fault}, so it would be compared with itself; pass the module itself, "
        "or make it or the tensors inputs, as in `assert_matches_cpu(lambda model, ids: ..., model, ids)`"
    )
