"""The kinds of option that operators take. Each is checked in the same way on every backend."""

import enum
import numbers
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Literal, NamedTuple, get_args, get_origin

import torch

MAX_OPTION = 2**24
_MAX_INTEGER = 2**63 - 1
_MAX_REAL = torch.finfo(torch.float32).max

_INTEGERS = int, numbers.Integral, torch.SymInt
_REALS = float, int, numbers.Real, torch.SymFloat

Pair = tuple[int, int]
IntOrPair = int | tuple[int, int] | list[int]
Parser = Callable[[str, object], object]


class Kind(NamedTuple):
    """What an option may be. Annotate a parameter with `Annotated[type, Kind(...)]` to give it a check of your own.

    Attributes:
        schema: The option's type in the dispatcher's schema, such as "int[2]".
        parse: `parse(name, value)` returns the value in its usual form, or raises ValueError or TypeError.
    """

    schema: str
    parse: Parser


def check_tensor(name: str, value: object) -> None:
    """Raise TypeError unless the argument of this name is a plain tensor."""
    if not isinstance(value, torch.Tensor) or value.is_nested:
        raise TypeError(f"{name} is a {type(value).__name__}; pass a plain torch.Tensor")


def count(name: str, value: object, least: int = 1, most: int = MAX_OPTION) -> int:
    """Return the argument as an int, or raise unless it is one from `least` to `most`."""
    if isinstance(value, torch.Tensor) and value.dim() == 0 and value.dtype in (torch.int32, torch.int64):
        value = int(value)  # This is a size under torch.jit.trace, which warns that the trace keeps its value.
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise TypeError(f"{name} is {value!r}, a {type(value).__name__}; pass an int")
    if not least <= value <= most:  # type: ignore[operator]
        raise ValueError(f"{name} is {value}; pass a value from {least} to {most}")
    return value if type(value) is int or isinstance(value, torch.SymInt) else operator.index(value)  # type: ignore[return-value]


def pair(name: str, value: object, least: int = 1, most: int = MAX_OPTION) -> Pair:
    """Return an int or an `(h, w)` pair as a pair, or raise unless both halves are from `least` to `most`.

    >>> pair("stride", 2)
    (2, 2)
    """
    if type(value) is int and least <= value <= most:
        return value, value
    if not isinstance(value, (tuple, list)):
        value = value, value
    if len(value) != 2:
        raise ValueError(f"{name} is {value!r}; pass an int or an (h, w) pair")
    h, w = value
    if type(h) is int and type(w) is int and least <= h <= most and least <= w <= most:
        return h, w
    return count(name, h, least, most), count(name, w, least, most)


def margin(name: str, value: object) -> Pair:
    return pair(name, value, 0)


def real(name: str, value: object) -> float:
    """Return the argument as a float, or raise unless it is a number that is finite in float32."""
    number = _number(name, value)
    if not -_MAX_REAL <= number <= _MAX_REAL:
        raise ValueError(f"{name} is {value}; pass a number that is finite in float32")
    return number


def flag(name: str, value: object) -> bool:
    # InternImage passes its flags as 0 and 1.
    if isinstance(value, torch.Tensor) or value not in (False, True):
        raise TypeError(f"{name} is {value!r}; pass True or False")
    return bool(value)


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, _REALS):
        raise TypeError(f"{name} is {value!r}, a {type(value).__name__}; pass a float")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is {value}; pass a number that fits a float") from None


def _integer(name: str, value: object, least: int = -_MAX_INTEGER, most: int = _MAX_INTEGER) -> object:
    """A symbolic one is checked when the graph runs, since a comparison here would bound an exported size."""
    symbolic = isinstance(value, torch.SymInt) or (type(value) is int and torch.compiler.is_dynamo_compiling())
    return value if symbolic else count(name, value, least, most)


def _instance(kind: type, name: str, value: object) -> object:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is {value!r}, a {type(value).__name__}; pass a {kind.__name__}")
    return value


def _one_of(choices: Sequence[object], parse: Parser, name: str, value: object) -> object:
    if (parsed := parse(name, value)) not in choices:
        raise ValueError(f"{name} is {value!r}; pass one of {', '.join(map(repr, choices))}")
    return parsed


def _member(members: type[enum.Enum], name: str, value: object) -> enum.Enum:
    """The dispatcher knows a member by its name."""
    if isinstance(value, members):
        return value
    if not isinstance(value, str) or value not in members.__members__:
        raise ValueError(f"{name} is {value!r}; pass one of {', '.join(map(str, members))}")
    return members[value]


def _several(parse: Parser, length: int | None, what: str, name: str, values: object) -> tuple[object, ...]:
    if not isinstance(values, (tuple, list)):
        raise TypeError(f"{name} is {values!r}, a {type(values).__name__}; pass a list of {what}s")
    if length not in (None, len(values)):
        raise ValueError(f"{name} is {values!r}; pass {length} {what}s")
    return tuple([parse(name, value) for value in values])


def _as_list(parse: Callable[[str, object], Sequence[object]], name: str, values: object) -> list[object]:
    return list(parse(name, values))


def _or_none(parse: Parser, name: str, value: object) -> object:
    return None if value is None else parse(name, value)


CHANNELS_LAST = Kind("bool", partial(flag))
_COUNTS = Kind("SymInt[]", partial(_several, partial(_integer, least=1, most=MAX_OPTION), None, "int"))

Size = Annotated[Pair, Kind("int[2]", pair)]
Margin = Annotated[Pair, Kind("int[2]", margin)]
Count = Annotated[int, Kind("int", count)]
Counts = Annotated[tuple[int, ...], _COUNTS]
Steps = Annotated[int, Kind("SymInt", partial(count, least=0))]
Real = Annotated[float, Kind("float", real)]
ChannelsLast = Annotated[bool, CHANNELS_LAST]

_PLAIN: dict[object, Kind] = {
    int: Kind("SymInt", _integer),
    float: Kind("float", _number),
    bool: Kind("bool", flag),
    str: Kind("str", partial(_instance, str)),
    torch.dtype: Kind("ScalarType", partial(_instance, torch.dtype)),
}


def kind_of(hint: object, optional: bool, marks: Sequence[object]) -> Kind | None:
    """The Kind of a parameter with this type and these `Annotated` marks, or None if no option can have the type."""
    kind = next((mark for mark in marks if isinstance(mark, Kind)), None) or _by_type(hint)
    if kind is None or not optional:
        return kind
    return Kind(f"{kind.schema}?", partial(_or_none, kind.parse))


def _by_type(hint: object) -> Kind | None:
    origin, inner = get_origin(hint), get_args(hint)
    if origin is Literal:
        kind = _PLAIN.get(type(inner[0]))
        return kind and Kind(kind.schema, partial(_one_of, inner, kind.parse))
    if origin in (tuple, list, Sequence) and inner and inner[0] in (int, float, bool, str):
        if set(inner) - {inner[0], Ellipsis}:
            return None
        schema, parse = _PLAIN[inner[0]]
        length = len(inner) if origin is tuple and Ellipsis not in inner else None
        several = partial(_several, parse, length, inner[0].__name__)
        return Kind(f"{schema}[]", partial(_as_list, several) if origin is list else several)
    if origin is None and isinstance(hint, type) and issubclass(hint, enum.Enum):
        return Kind("str", partial(_member, hint))
    return _PLAIN.get(hint)
