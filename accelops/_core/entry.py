"""An operator's two entries in `torch.ops`: their schemas, and the way between their arguments and a Call."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import audit
from .checks import plan_for
from .execution import execute
from .protocol import Declaration
from .signature import Call, Tensors


class Entry:
    """`<name>` takes the definition's arguments. `<name>_backward` takes the results' gradients before those, and the
    saved results and `needs` after them.
    """

    def __init__(self, operator: Declaration, library: torch.library.Library, backward: bool) -> None:
        self.operator = operator
        self.signature = signature = operator.signature
        self.backward = backward
        self.returns_a_list = backward and signature.has_lists
        self.returns = len(signature.operands if backward else signature.results)
        self.name = operator.name.rpartition("::")[2] + "_backward" * backward
        self.names = self._flat([slot.name for slot in signature.operands], list(signature.kinds))
        self.may_have_enums = any(kind.schema.startswith("str") for kind in signature.kinds.values())
        self.defaults = [] if backward else self._trailing_defaults()
        tags = [torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout]
        if backward and operator.wanted and hasattr(torch.Tag, "cudagraph_unsafe"):  # A replay would not ask again.
            tags.append(torch.Tag.cudagraph_unsafe)
        library.define(self._schema(), tags=tags)
        self.op = getattr(getattr(torch.ops, library.ns), self.name).default

    def _flat(self, operands: Sequence[object], options: Sequence[object]) -> list[object]:
        """The fields of a NamedTuple of options are arguments of their own here."""
        return [*operands, *options] if self.signature.group else self.signature.ordered(operands, options)

    def _trailing_defaults(self) -> list[object]:
        """As far as a schema can spell them."""
        defaults: list[object] = []
        for name in reversed(self.names):
            if name not in self.signature.defaults:
                break
            value = self.signature.defaults[name]
            if name in self.signature.kinds:
                value = _encoded(self.signature.kinds[name].parse(name, value))
            if _spelled(value) is None or (name not in self.signature.kinds and value is not None):
                break
            defaults.insert(0, value)
        return defaults

    def _schema(self) -> str:
        signature = self.signature
        operands = [f"Tensor{'?' * slot.optional}{'[]' * slot.is_list}" for slot in signature.operands]
        kinds = self._flat(operands, [kind.schema for kind in signature.kinds.values()])
        defaults = [*[""] * (len(kinds) - len(self.defaults)), *(f"={_spelled(value)}" for value in self.defaults)]
        arguments = [f"{kind} {name}{default}" for kind, name, default in zip(kinds, self.names, defaults, strict=True)]
        if self.backward:
            optional = "?" * (len(signature.visible) > 1)
            grads = [f"Tensor{optional} {self._free('grad_' + name)}" for name in signature.visible_names]
            saved = [f"Tensor{'?' * result.optional} {result.name}" for result in signature.results if result.saved]
            needs = f"bool[{'' if signature.has_lists else self.returns}] {self._free('needs')}"
            arguments = [*grads, *arguments, *saved, needs]
        tensors = ", ".join(["Tensor"] * self.returns)
        returns = "Tensor[]" if self.returns_a_list else tensors if self.returns == 1 else f"({tensors})"
        return f"{self.name}({', '.join(arguments)}) -> {returns}"

    def _free(self, name: str) -> str:
        return f"_{name}" if name in self.names else name

    def call_of(self, args: Sequence[Any]) -> Call:
        """The dispatcher leaves out the last arguments if they have their defaults."""
        signature = self.signature
        grads: Sequence[Any] = ()
        saved: Sequence[Any] = ()
        needs = None
        if self.backward:
            needs = tuple(args[-1])
            grads, args, saved = signature.parts(args[:-1])
        elif len(args) < len(self.names):
            args = [*args, *self.defaults[len(args) - len(self.names) :]]
        if signature.is_flat:
            count = len(signature.operands)
            return Call([*grads, *args[:count], *saved], args[count:], (), needs)
        operands, lengths = signature.flattened([args[place] for place in signature.tensor_places])
        options = tuple([value for place, value in enumerate(args) if place not in signature.tensor_places])
        return Call([*grads, *operands, *saved], options, lengths, needs)

    def arguments_of(self, call: Call) -> list[object]:
        """The call's options must be checked ones."""
        options = [_encoded(value) for value in call.options] if self.may_have_enums else call.options
        if self.signature.is_flat and not self.backward:
            return [*call.tensors, *options]
        grads, operands, saved = self.signature.parts(call.tensors) if self.backward else ((), call.tensors, ())
        arguments = self._flat(self.signature.nested(operands, call.lengths), options)
        return [*grads, *arguments, *saved, call.needs] if self.backward else arguments

    def run(self, call: Call) -> object:
        """The end of a call on real tensors that came through the dispatcher."""
        plan = plan_for(self.operator, call)
        if call.needs is None:
            results = execute(plan, call.tensors)
            return self.returned(self.with_placeholders(results, call) if self.signature.optional else results)
        wanted = self.operator.wanted(call.needs) if self.operator.wanted else call.needs
        fewer = plan if wanted == call.needs else plan_for(self.operator, call._replace(needs=wanted))
        grads = list(execute(fewer, call.tensors))
        for place, spec in enumerate(plan.outputs):
            if spec is not None and not wanted[place]:  # A compiled graph expects all that it was traced with.
                grads[place] = audit.allocator(*spec, plan.device)().zero_()
        return self.returned(self.with_placeholders(grads, call))

    def returned(self, outputs: Sequence[object]) -> object:
        """As the schema has them."""
        return list(outputs) if self.returns_a_list else outputs[0] if self.returns == 1 else tuple(outputs)

    def with_placeholders(self, outputs: Tensors, call: Call) -> list[Tensor]:
        """A schema cannot return None, so an output that is left out is a tensor with no elements."""
        like = next(tensor for tensor in call.tensors if tensor is not None and tensor.is_floating_point())
        return [like.new_empty(0) if output is None else output for output in outputs]


def outputs_of(returned: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    """The inverse of `Entry.returned`."""
    return [returned] if isinstance(returned, Tensor) else returned


def _encoded(value: object) -> object:
    return value.name if isinstance(value, enum.Enum) else value


def _spelled(value: object) -> str | None:
    if isinstance(value, (tuple, list)):
        plain = all(type(each) is int for each in value)
        return str(list(value)) if plain else None
    if isinstance(value, str):
        return f'"{value}"' if value.isidentifier() and value.isascii() else None
    plain = value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return repr(value) if plain else None
