"""Registering an operator with PyTorch's dispatcher, and the way of a call that something observes."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import torch

from . import audit, batching, capture, flops, torch_private
from .autograd import Autograd
from .checks import make_plan
from .definition import converted, sum_dtype
from .entry import Entry, outputs_of
from .options import check_tensor
from .protocol import Declaration
from .signature import Call, Tensors

_AUTOCAST_KEYS = "CPU", "CUDA", "MPS", "XPU", "HPU", "XLA", "MTIA", "PrivateUse1"
_CAST = torch.float32, torch.float16, torch.bfloat16


class Registration:
    """`torch.ops.<namespace>.<name>` and `<name>_backward`, with kernels for real, fake, batched and dual tensors."""

    def __init__(self, operator: Declaration, namespace: str) -> None:
        self.library = library = torch.library.Library(namespace, "FRAGMENT")
        self.forward = Entry(operator, library, backward=False)
        self.backward = Entry(operator, library, backward=True)
        self.autograd = Autograd(self.forward, self.backward)
        for entry in self.forward, self.backward:
            library.impl(entry.op, partial(_on_the_device, entry), "CompositeExplicitAutograd")
            library.impl(entry.op, partial(self._on_the_autograd_key, entry), "Autograd", with_keyset=True)
            torch.library.register_fake(entry.op, partial(_fake, entry), lib=library)
            torch.library.register_vmap(entry.op, partial(batching.vmap, entry), lib=library)
            flops.register(entry)
        for key in _AUTOCAST_KEYS:
            with suppress(RuntimeError):  # This torch does not know the key.
                library.impl(self.forward.op, self._under_autocast, f"Autocast{key}")

    def withdraw(self) -> None:
        """Make room for a new definition. The dispatcher's handles to this one would dangle."""

        def refuse(*args: object) -> NoReturn:
            raise RuntimeError(f"{self.forward.operator.name} has been defined again; call the new definition")

        torch_private.destroy_library(self.library)
        for entry in self.forward, self.backward:
            flops.withdraw(entry)
            entry.op = refuse

    def observed(self, call: Call) -> Tensors:
        """A forward call that goes through the dispatcher, which would answer a wrong type with no remedy."""
        entry = self.forward
        signature = entry.signature
        if capture.has_proxy([*call.tensors, *call.options]):
            proxy = entry.op(*entry.arguments_of(call))
            return [proxy] if entry.returns == 1 else [proxy[index] for index in range(entry.returns)]
        slots = signature.per_tensor(signature.operands, call.lengths)  # torch 2.7 cannot compile `slots`.
        for slot, name, tensor in zip(slots, signature.tensor_names(call.lengths), call.tensors, strict=True):
            if tensor is not None or not slot.optional:
                check_tensor(name, tensor)
        if capture.is_tracing() and capture.is_exporting_onnx():
            return _for_onnx(entry.operator, call)  # The older exporter's tracer would not look inside the operator.
        checked = Call(call.tensors, signature.checked(call.options), call.lengths)
        return outputs_of(entry.op(*entry.arguments_of(checked)))

    def _under_autocast(self, *args: object) -> object:
        """Features go to the autocast dtype, and precise operands stay in it or go up to float32. float64 stays."""
        entry = self.forward
        call = entry.call_of(args)
        device = "cpu"
        for tensor in call.tensors:
            if tensor is not None and not tensor.is_cpu:
                device = tensor.device.type
        if device != "cpu" and any(tensor is not None and tensor.device.type != device for tensor in call.tensors):
            make_plan(entry.operator, call)  # This refuses tensors on two devices.
        low = torch.get_autocast_dtype(device) if entry.operator.autocast == "lower" else torch.float32
        cast = []
        for slot, tensor in zip(entry.signature.slots(call.lengths), call.tensors, strict=True):
            if tensor is not None and slot.dtype is None and tensor.dtype in _CAST and tensor.dtype != low:
                tensor = tensor.to(dtype=torch.float32 if slot.precise else low)
            cast.append(tensor)
        with torch_private.without_autocast(device):
            results = self.autograd.call(Call(cast, call.options, call.lengths))
        return entry.returned(entry.with_placeholders(results, call))

    def _on_the_autograd_key(self, entry: Entry, keyset: object, *args: object) -> object:
        """The ONNX exporter traces a graph again from here down, also one that was exported earlier."""
        if entry.backward or not capture.is_exporting_onnx():
            return self.autograd.kernel(entry, keyset, *args)
        call = entry.call_of(args)
        make_plan(entry.operator, call)
        return entry.returned(entry.with_placeholders(_for_onnx(entry.operator, call), call))


def _on_the_device(entry: Entry, *args: object) -> object:
    return entry.run(entry.call_of(args))


def _fake(entry: Entry, *args: object) -> object:
    call = entry.call_of(args)
    plan = make_plan(entry.operator, call)
    outputs = [None if spec is None else audit.allocator(*spec, plan.device)() for spec in plan.outputs]
    return entry.returned(entry.with_placeholders(outputs, call))


def _for_onnx(operator: Declaration, call: Call) -> Tensors:
    """The ordinary PyTorch calls that the operator declares for ONNX, or else its definition."""
    tensors: Sequence[Any] = call.tensors
    dtype = tensors[operator.features(tensors, call.lengths)].dtype
    precision = sum_dtype(dtype)
    signature = operator.signature
    options = signature.parse(call.options)
    arguments = signature.arguments(tensors if operator.onnx else converted(tensors, precision), options, call.lengths)
    results = operator.checked_results(arguments.apply(operator.onnx or operator.function, precision=precision))
    narrowed = []
    for result, declared in zip(results, signature.results, strict=True):
        if result is not None and result.dtype == precision and not (declared.precise or declared.dtype):
            result = result.to(dtype)
        narrowed.append(result)
    return narrowed
