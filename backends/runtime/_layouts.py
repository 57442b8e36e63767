"""The layouts in which a GPU kernel gets its tensors. `csrc_cuda/include/layouts.h` is the other side."""

import ctypes
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from accelops.extend import Plan, Shape, Tensors

from ._library import Library

_LAYOUTS = torch.contiguous_format, torch.channels_last  # in the order of `Layout`


class Layouts:
    """Its `plan` has the strides that the kernel really gets, which are not the caller's where it makes a copy."""

    def __init__(self, library: Library, plan: Plan) -> None:
        layouts = _chosen(library, plan)
        self.plan = _laid_out(plan, layouts)
        self._inputs = layouts[: len(plan.inputs)]
        self._copied = [
            wanted is not None and not _blank(wanted.shape, given).is_contiguous(memory_format=wanted.memory_format)
            for wanted, given in zip(plan.outputs, layouts[len(plan.inputs) :], strict=True)
        ]

    def inputs(self, inputs: Tensors) -> Tensors:
        """An input on which no output depends is left out."""
        return [
            _dense(tensor, layout) if read and tensor is not None else None
            for tensor, layout, read in zip(inputs, self._inputs, self.plan.reads, strict=True)
        ]

    def results(self, outputs: Tensors) -> Tensors:
        """What the kernel is to write: the caller's outputs, or stand-ins for those that have another layout."""
        if not any(self._copied):
            return outputs
        results = []
        for output, spec, copied in zip(outputs, self.plan.outputs, self._copied, strict=True):
            if copied and spec and output is not None:
                output = torch.empty_like(output, memory_format=spec.memory_format)
            results.append(output)
        return results


@lru_cache(maxsize=1024)
def layouts_of(library: Library, plan: Plan) -> Layouts:
    return Layouts(library, plan)


def _dense(tensor: Tensor, layout: torch.memory_format) -> Tensor:
    """One copy at the speed of memory lets every layout have the tuned kernels."""
    if tensor.is_contiguous(memory_format=layout) and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=layout)


def _chosen(library: Library, plan: Plan) -> list[torch.memory_format]:
    """The layout of each input and each output."""
    specs = (*plan.inputs, *plan.outputs)
    choose = getattr(library.symbols, f"accelops_{plan.operator.name}_layouts", None)
    if choose is None:
        return [torch.contiguous_format] * len(specs)
    as_given = [_layout_of(spec.shape, spec.strides or ()) if spec else _LAYOUTS[0] for spec in plan.inputs]
    as_given += [spec.memory_format if spec else _LAYOUTS[0] for spec in plan.outputs]
    answers = (ctypes.c_uint8 * len(specs))(*map(_LAYOUTS.index, as_given))
    call = library.without_data(_laid_out(plan, as_given))
    for place, (spec, used) in enumerate(zip(specs, (*plan.reads, *plan.needs), strict=True)):
        call.data[place] = ctypes.addressof(answers) + place if spec and used else None
    if choose(ctypes.byref(call), plan.backward):
        raise RuntimeError(f"{plan.kernel} failed: {call.message.decode()}")
    return [_LAYOUTS[answer] for answer in answers]


def _layout_of(shape: Shape, strides: Sequence[int]) -> torch.memory_format:
    tensor = torch.empty_strided(shape, strides, device="meta")
    channels_last = tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()
    return _LAYOUTS[channels_last]


def _blank(shape: Shape, layout: torch.memory_format) -> Tensor:
    return torch.empty(shape, device="meta", memory_format=layout)


def _laid_out(plan: Plan, layouts: Sequence[torch.memory_format]) -> Plan:
    inputs = zip(plan.inputs, layouts, strict=False)
    outputs = zip(plan.outputs, layouts[len(plan.inputs) :], strict=True)
    return replace(
        plan,
        inputs=tuple(spec and spec._replace(strides=_blank(spec.shape, layout).stride()) for spec, layout in inputs),
        outputs=tuple(spec and spec._replace(memory_format=layout) for spec, layout in outputs),
    )
