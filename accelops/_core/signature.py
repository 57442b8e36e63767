"""An operator's arguments, as the user's functions have them and as the frame has them, and the ways between."""

import inspect
import keyword
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, NamedTuple, TypeVar, get_type_hints

import torch
from torch import Tensor

from .options import CHANNELS_LAST, Kind, kind_of
from .parameters import Hint, Slot, fields_of, results_of, slot_of, unwrapped

T = TypeVar("T")
Tensors = Sequence[Tensor | None]
#: An instance of the operator's own NamedTuple of checked options.
Options = Any
_PRECISION = "the dtype of the call's sums and coordinates"
Precision = Annotated[torch.dtype, _PRECISION]

_TYPES = (
    "Tensor, Tensor | None, list[Tensor], int, float, bool, str, torch.dtype, a Literal, an Enum, "
    "a list or tuple of int, float, bool or str, accelops.extend.Size for an int or a pair, or any such option | None"
)


class Call(NamedTuple):
    """The arguments of one call, with the tensors of a list one after another.

    In a backward call the operands come after a gradient for each visible result, and before the saved results.
    """

    tensors: Tensors
    options: Sequence[object]
    lengths: tuple[int, ...] = ()  # Each list of tensors has one.
    needs: Sequence[bool] | None = None  # Only a backward call has these, one for each operand.


class Signature:
    """It is read from the annotations of a definition."""

    def __init__(self, function: Callable[..., object]) -> None:
        self.name = function.__name__
        try:
            annotations = get_type_hints(function, include_extras=True)
        except NameError as error:
            raise TypeError(f"an annotation of {self.name} is not known in its module ({error}); import it") from None
        self.parameters: list[inspect.Parameter] = []
        self.kinds: dict[str, Kind] = {}
        self.group: type | None = None  # This is a NamedTuple that holds all of the options.
        operands = []
        for parameter in inspect.signature(function).parameters.values():
            name = parameter.name
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or name not in annotations:
                raise TypeError(f"{self.name} has the parameter `{parameter}`; name and annotate each one as {_TYPES}")
            hint = unwrapped(annotations[name])
            if _PRECISION in hint.marks:
                if name != "precision":
                    raise TypeError(f"{self.name} annotates {name} as Precision; name that parameter `precision`")
                continue
            self.parameters.append(parameter)
            if (slot := slot_of(name, hint)) is not None:
                operands.append(slot)
            else:
                self._add_option(name, hint)
        if not operands:
            raise TypeError(f"{self.name} takes no tensor; annotate at least one parameter as Tensor")
        self.operands = tuple(operands)
        self.names = tuple(parameter.name for parameter in self.parameters)
        self.positional = sum(parameter.kind != parameter.KEYWORD_ONLY for parameter in self.parameters)
        self.defaults = {each.name: each.default for each in self.parameters if each.default is not each.empty}
        self.tensor_places = tuple(self.names.index(slot.name) for slot in operands)
        self.option_places = tuple(place for place in range(len(self.names)) if place not in self.tensor_places)
        self.has_lists = any(slot.is_list for slot in operands)
        #: The tensors come first and none is in a list, so that a slice tells them from the options.
        self.is_flat = not self.has_lists and self.tensor_places[-1] == len(operands) - 1
        self._complete = len(self.names) if self.positional == len(self.names) else None
        if self.group and self.option_places != (len(operands),):
            raise TypeError(f"{self.name} takes a NamedTuple of options; make that its last parameter and only option")
        #: These have the defaults of the NamedTuple's fields too.
        self.all_defaults = {**self.defaults, **getattr(self.group, "_field_defaults", {})}
        self.options: Any = self.group or namedtuple("Options", self.kinds, rename=True)
        self.channels_last = next((name for name, kind in self.kinds.items() if kind is CHANNELS_LAST), None)

        returned = annotations.get("return")
        results = results_of(returned, fold=operands[0].fold)
        if results is None:
            raise TypeError(f"{self.name} returns {returned}; annotate it as Tensor, or a tuple or NamedTuple of them")
        self.results = results
        self.visible = tuple(index for index, result in enumerate(results) if not result.auxiliary)
        self.visible_names = tuple(results[index].name for index in self.visible)
        self.saved = tuple(index for index, result in enumerate(results) if result.saved)
        self.optional = tuple(index for index, result in enumerate(results) if result.optional)
        #: No derivative passes through a saved result, since each is declared to hold integers.
        self.saves_only_integers = all(
            (dtype := results[index].dtype) is not None and not dtype.is_floating_point for index in self.saved
        )
        self.returned = unwrapped(returned).type
        self.single = len(self.visible) == 1 and (self.returned is Tensor or len(results) > 1)
        self.returns_one = self.returned is Tensor
        self.returns_fields = fields_of(self.returned) is not None and len(self.visible) == len(results)
        taken = [*self.names, *self.kinds]
        for index in self.saved:
            if (name := results[index].name) in taken or not name.isidentifier() or keyword.iskeyword(name):
                raise ValueError(f"{self.name} saves a result as {name!r}; give it a name that no parameter has")

    def _add_option(self, name: str, hint: Hint) -> None:
        hints = {name: hint}
        if (fields := fields_of(hint.type)) is not None:
            self.group = hint.type  # type: ignore[assignment]
            hints = {field: unwrapped(annotation) for field, annotation in fields.items()}
        for field, each in hints.items():
            kind = kind_of(*each)
            if kind is None:
                raise TypeError(f"{self.name} annotates {field} as {each.type}; use {_TYPES}")
            self.kinds[field] = kind

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, object]) -> Call:
        """The Call of these arguments, which are as the definition takes them."""
        if kwargs or len(args) != self._complete:
            args = self._completed(args, kwargs)
        if self.is_flat:
            count = len(self.operands)
            return Call(args[:count], args[count] if self.group else args[count:])
        options = [args[place] for place in self.option_places]
        tensors, lengths = self.flattened([args[place] for place in self.tensor_places])
        return Call(tensors, tuple(options) if self.group is None else options[0], lengths)

    def _completed(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> tuple[object, ...]:
        """`inspect` would take longer than the rest of a small call."""
        if len(args) > self.positional:
            raise TypeError(f"{self.name}() takes {self.positional} positional arguments, but {len(args)} were given")
        rest = self.names[len(args) :]
        for name in kwargs:
            if name not in rest:
                fault = "multiple values for" if name in self.names else "an unexpected keyword"
                raise TypeError(f"{self.name}() got {fault} argument {name!r}; it takes {', '.join(self.names)}")
        given = {**self.defaults, **kwargs}
        for name in rest:
            if name not in given:
                raise TypeError(f"{self.name}() is missing the argument {name!r}; it takes {', '.join(self.names)}")
        return (*args, *[given[name] for name in rest])

    def parse(self, values: Sequence[object]) -> Options:
        """Check the options, which are given in order."""
        return self.options(*self.checked(values))

    def checked(self, values: Sequence[object]) -> list[object]:
        if len(values) != len(self.kinds):
            raise TypeError(f"{self.name} got the options {values!r}; pass {', '.join(self.kinds)}")
        return [kind.parse(name, value) for (name, kind), value in zip(self.kinds.items(), values, strict=True)]

    def flattened(self, operands: Sequence[object]) -> tuple[Sequence[Any], tuple[int, ...]]:
        """From one value for each tensor parameter to one for each tensor, with the lengths of the lists."""
        if not self.has_lists:
            return operands, ()
        flat, lengths = [], []
        for slot, value in zip(self.operands, operands, strict=True):
            if not slot.is_list:
                flat.append(value)
            elif isinstance(value, (list, tuple, torch.nn.ParameterList)):
                flat.extend(value)
                lengths.append(len(value))
            else:
                raise TypeError(f"{slot.name} is a {type(value).__name__}; pass a list of tensors")
        return flat, tuple(lengths)

    def nested(self, flat: Sequence[T], lengths: Sequence[int]) -> Sequence[T | list[T]]:
        """The inverse of `flattened`."""
        if not self.has_lists:
            return flat
        operands: list[T | list[T]] = []
        start = lists = 0
        for slot in self.operands:
            size = lengths[lists] if slot.is_list else 1
            operands.append(list(flat[start : start + size]) if slot.is_list else flat[start])
            start += size
            lists += slot.is_list
        return operands

    def per_tensor(self, values: Sequence[T], lengths: Sequence[int]) -> Sequence[T]:
        """Given a value for each tensor parameter, repeat a list's for each of its tensors."""
        if not self.has_lists:
            return values
        sizes = iter(lengths)
        pairs = zip(self.operands, values, strict=True)
        return [value for slot, value in pairs for _ in range(next(sizes) if slot.is_list else 1)]

    def slots(self, lengths: Sequence[int]) -> Sequence[Slot]:
        """One for each tensor of a call."""
        if not self.has_lists:
            return self.operands
        return [
            slot._replace(name=name)
            for slot, name in zip(self.per_tensor(self.operands, lengths), self.tensor_names(lengths), strict=True)
        ]

    def tensor_names(self, lengths: Sequence[int]) -> list[str]:
        names = []
        sizes = iter(lengths)
        for slot in self.operands:
            names += [f"{slot.name}[{index}]" for index in range(next(sizes))] if slot.is_list else [slot.name]
        return names

    def parts(self, backward: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """Cut a backward call's tensors into the results' gradients, the operands and the saved results."""
        first, last = len(self.visible), len(backward) - len(self.saved)
        return backward[:first], backward[first:last], backward[last:]

    def joined(self, results: Sequence[T], operands: Sequence[T]) -> list[T]:
        """Given a value for each result and each operand, one for each tensor of a backward call."""
        return [*(results[index] for index in self.visible), *operands, *(results[index] for index in self.saved)]

    def ordered(self, operands: Sequence[object], options: Sequence[object]) -> list[object]:
        """Interleave the operands and the options as they were declared."""
        if self.tensor_places[-1] == len(operands) - 1:
            return [*operands, *options]
        by_place = dict(zip([*self.tensor_places, *self.option_places], [*operands, *options], strict=True))
        return [by_place[place] for place in range(len(by_place))]

    def arguments(self, operands: Sequence[object], options: Options, lengths: Sequence[int]) -> "Arguments":
        """As the definition takes them. `operands` has a tensor, or what stands for it, for each slot."""
        values = self.ordered(self.nested(operands, lengths), [options] if self.group else options)
        named = dict(zip(self.names[self.positional :], values[self.positional :], strict=True))
        return Arguments(values[: self.positional], named, self.names)

    def packed(self, results: Tensors) -> Any:
        """All results as the caller gets them."""
        if self.single:
            return results[self.visible[0]]
        visible = [results[index] for index in self.visible]
        return self.returned(*visible) if self.returns_fields else tuple(visible)  # type: ignore[operator]


class Arguments(NamedTuple):
    """Every function that belongs to an operator is called with the arguments of its definition."""

    positional: Sequence[object]
    named: Mapping[str, object]
    own_names: Sequence[str]

    def apply(self, function: Callable[..., T], *leading: object, **offered: object) -> T:
        """The function also gets those of the `offered` values for which it has a parameter."""
        names = parameter_names(function)
        wanted = {name: value for name, value in offered.items() if name in names and name not in self.own_names}
        return function(*leading, *self.positional, **self.named, **wanted)


@lru_cache(maxsize=1024)
def parameter_names(function: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
