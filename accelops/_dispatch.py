"""From an operator's declaration to `torch.ops.accelops.<name>` and `<name>_backward`."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from . import _audit, _autograd, _backend, _gradients
from ._operator import Operator
from ._plan import make_plan, signature

OPERATORS: dict[str, Operator] = {}
_library = torch.library.Library("accelops", "DEF")
_cached_plan = lru_cache(maxsize=1024)(make_plan)
_AUTOCAST_DEVICES = {"cpu", "cuda"} | {backend.device.type for backend in _backend.AVAILABLE.values()}


def register(operator: Operator) -> Callable[[Sequence[Tensor], Sequence[Any]], Tensor]:
    """Define the operator's two dispatcher entries, and return `call(tensors, options)` for its public function."""
    OPERATORS[operator.name] = operator
    forward, backward = _Entry(operator, backward=False), _Entry(operator, backward=True)
    rules = _gradients.rules(operator, forward.op, backward.op)
    for entry, rule in zip((forward, backward), rules, strict=True):
        kernel = _autograd.kernel(entry.op, entry.run, entry.arity, rule)
        _library.impl(entry.op, kernel, "Autograd", with_keyset=True)
    for device in _AUTOCAST_DEVICES:
        _library.impl(forward.op, partial(_autocast, operator, forward.op, device), _autograd.autocast_key(device))
    op, execute, names = forward.op, forward.execute, tuple(operand.name for operand in operator.operands)

    def call(tensors: Sequence[Tensor], options: Sequence[Any]) -> Tensor:
        # The dispatcher would turn a wrong type into a RuntimeError that names no remedy.
        for name, tensor in zip(names, tensors, strict=True):
            if not isinstance(tensor, Tensor) or tensor.is_nested:
                raise TypeError(f"{name} is a {type(tensor).__name__}; pass a plain torch.Tensor")
        parsed = operator.parse(options)
        output: Tensor = execute(tensors, parsed) if _autograd.unobserved(tensors) else op(*tensors, *parsed)
        return output

    return call


class _Entry:
    """One dispatcher operator, with its kernels for real, fake and batched tensors."""

    def __init__(self, operator: Operator, backward: bool) -> None:
        self.operator, self.backward = operator, backward
        inputs = [operand.name for operand in operator.operands]
        self.arity = len(inputs) + backward
        name, returns = operator.name, "Tensor"
        arguments = [f"Tensor {name}" for name in inputs] + [f"{kind.schema} {name}" for name, kind in operator.kinds]
        if backward:
            name, returns = f"{name}_backward", f"({', '.join(['Tensor'] * len(inputs))})"
            arguments = ["Tensor grad_output", *arguments, f"bool[{len(inputs)}] needs"]
        tags = torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout
        _library.define(f"{name}({', '.join(arguments)}) -> {returns}", tags=tags)
        self.op = getattr(torch.ops.accelops, name).default
        _library.impl(name, self.run, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, self.fake, lib=_library)
        torch.library.register_vmap(self.op, self.vmap, lib=_library)

    def run(self, *args: Any) -> Any:
        arguments = tuple([tuple(arg) if type(arg) is list else arg for arg in args[self.arity :]])
        return self.execute(args[: self.arity], arguments)

    def execute(self, inputs: Sequence[Tensor], arguments: tuple[Any, ...]) -> Any:
        plan = _cached_plan(self.operator, self.backward, signature(inputs), arguments)
        backend = _backend.for_device(plan.device)
        if plan.dtype not in backend.dtypes:
            served = " or ".join(map(str, backend.dtypes))
            raise TypeError(f"backend {backend.name!r} does not serve {plan.dtype}; convert the inputs to {served}")
        if plan.empty or not any(plan.outputs):
            outputs, kernel = [None if out is None else out.zero_() for out in plan.allocate()], "empty"
        else:
            outputs, kernel = backend.run(plan, inputs)  # type: ignore[assignment]
        if (record := _audit.current.get()) is not None:
            record.kernels.append(f"{backend.name}:{kernel}")
        return self._returns(outputs, inputs[0])

    def fake(self, *args: Any) -> Any:
        outputs = make_plan(self.operator, self.backward, signature(args[: self.arity]), args[self.arity :]).outputs
        return self._returns([spec and args[0].new_empty(spec[0], dtype=spec[1]) for spec in outputs], args[0])

    def _returns(self, outputs: Sequence[Any], like: Tensor) -> Any:
        """A schema cannot return None, so a gradient that nobody needs has no elements."""
        return tuple([like.new_empty(0) if out is None else out for out in outputs]) if self.backward else outputs[0]

    def vmap(self, info: Any, in_dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
        """Fold the mapped axis into the batch."""
        tensors = [
            tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(args[: self.arity], in_dims, strict=False)
        ]
        examples = [(shape[1:], *rest) for shape, *rest in signature(tensors)]
        plan = make_plan(self.operator, self.backward, examples, args[self.arity :])
        results = self.op(*(tensor.flatten(0, 1) for tensor in tensors), *args[self.arity :])
        outputs = [
            result if spec is None else result.unflatten(0, (info.batch_size, spec[0][0]))
            for result, spec in zip(results if self.backward else [results], plan.outputs, strict=True)
        ]
        dims = [None if spec is None else 0 for spec in plan.outputs]
        return (tuple(outputs), tuple(dims)) if self.backward else (outputs[0], 0)


def _autocast(operator: Operator, op: Callable[..., Tensor], device: str, *args: Any) -> Tensor:
    """Features go to the autocast dtype; precise operands stay in it or go up to float32. float64 is left alone."""
    low = torch.get_autocast_dtype(device)
    cast = list(args)
    for index, (operand, tensor) in enumerate(zip(operator.operands, args, strict=False)):
        if tensor.is_floating_point() and tensor.dtype not in (low, torch.float64):
            cast[index] = tensor.to(torch.float32 if operand.precise else low)
    with _autograd.without_autocast(device):
        return op(*cast)
