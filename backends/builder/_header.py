"""The header of named arguments that an operator's native kernels read.

An install has no torch to ask, so the headers of our own operators are committed. `make headers` writes them again.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..runtime._store import SOURCES

if TYPE_CHECKING:
    from accelops.extend import Declaration

_SCALARS = {"int": "Index", "SymInt": "Index", "float": "double", "bool": "bool", "str": "std::string_view"}
# A field with one of these names gets a trailing underscore. They are the keywords of C++ that Python does not have,
# and the two variables of a generated constructor.
_RESERVED = """
    alignas alignof and_eq asm auto bitand bitor bool case catch char char8_t char16_t char32_t co_await co_return
    co_yield compl concept const const_cast consteval constexpr constinit decltype default delete do double
    dynamic_cast enum explicit export extern false float friend goto inline int long mutable namespace new noexcept
    not_eq nullptr operator or_eq private protected public register reinterpret_cast requires short signed sizeof
    static static_assert static_cast struct switch template this thread_local throw true typedef typeid typename union
    unsigned using virtual void volatile wchar_t xor xor_eq call reader
"""


class Operand(NamedTuple):
    name: str
    is_list: bool = False


class Result(NamedTuple):
    name: str
    saved: bool = False  # Backward gets it too.
    auxiliary: bool = False  # It has no gradient.


class Option(NamedTuple):
    name: str
    schema: str  # its type as the dispatcher spells it, such as "int[2]" or "float?"


class Signature(NamedTuple):
    name: str
    operands: Sequence[Operand]
    results: Sequence[Result]
    options: Sequence[Option]


class Field(NamedTuple):
    type: str
    name: str
    read: str  # the call of the `Reader` that fills it


class Fields(NamedTuple):
    operands: Sequence[Field]
    options: Sequence[Field]
    results: Sequence[Field]
    saved: Sequence[Field]
    incoming: Sequence[Field]  # the results' gradients
    outgoing: Sequence[Field]  # the operands' gradients


def fields_of(signature: Signature) -> Fields:
    operands = [_tensor(operand.name, operand.is_list) for operand in signature.operands]
    options = [_field(_option_type(option), option.name, "option") for option in signature.options]
    results = [_tensor(result.name) for result in signature.results]
    saved = [_tensor(result.name) for result in signature.results if result.saved]
    incoming = [_tensor(f"grad_{result.name}") for result in signature.results if not result.auxiliary]
    outgoing = [_gradient(operand) for operand in signature.operands]

    names = [field.name for field in (*operands, *options, *results, *incoming, *outgoing)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{signature.name} would have two fields named {repeated[0]}; rename one of its arguments")
    return Fields(operands, options, results, saved, incoming, outgoing)


def header(signature: Signature) -> str:
    """The text that declares `Inputs`, `ForwardArguments` and `BackwardArguments` in the operator's namespace."""
    if _identifier(signature.name) != signature.name:
        raise ValueError(f"{signature.name!r} is reserved in C++; give the operator another name")
    operands, options, results, saved, incoming, outgoing = fields_of(signature)
    lines = [
        "// An operator's named arguments. This file is generated from its declaration, so edit that instead.",
        "#pragma once",
        "",
        '#include "reader.h"',
        "",
        f"namespace accelops::{signature.name} {{",
        "",
        "// Both directions have the operands and the options.",
        "struct Inputs {",
        *_declarations([*operands, *options]),
        "};",
        "",
        *_direction("ForwardArguments", results, [*operands, *results, *options]),
        "",
        *_direction(
            "BackwardArguments", [*incoming, *saved, *outgoing], [*incoming, *operands, *saved, *outgoing, *options]
        ),
        "",
        f"}}  // namespace accelops::{signature.name}",
    ]
    return "\n".join(lines) + "\n"


def _direction(name: str, own: Sequence[Field], in_order: Sequence[Field]) -> list[str]:
    return [
        f"struct {name} : Inputs {{",
        *_declarations(own),
        "",
        f"  explicit {name}(const accelops_call& call) {{",
        "    Reader reader(call);",
        *(f"    reader.{field.read};" for field in in_order),
        "    reader.finish();",
        "  }",
        "};",
    ]


def _declarations(fields: Iterable[Field]) -> list[str]:
    return [f"  {field.type} {field.name};" for field in fields]


def _identifier(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(f"{name!r} is not a name in C++; use ASCII letters, digits and underscores")
    return f"{name}_" if name in _RESERVED.split() else name


def _field(type: str, name: str, method: str, *others: str) -> Field:
    return Field(type, _identifier(name), f"{method}({', '.join(map(_identifier, (name, *others)))})")


def _tensor(name: str, is_list: bool = False) -> Field:
    return _field("TensorList", name, "list") if is_list else _field("TensorArgument", name, "tensor")


def _gradient(operand: Operand) -> Field:
    name = f"grad_{operand.name}"
    return _field("TensorList", name, "gradients", operand.name) if operand.is_list else _tensor(name)


def _option_type(option: Option) -> str:
    parts = re.fullmatch(r"(\w+)(\[(\d*)\])?(\?)?", option.schema)
    if not parts or parts[1] not in _SCALARS or (parts[1] == "str" and parts[2]):
        raise ValueError(
            f"{option.name} has the type {option.schema}, which a native kernel cannot take; "
            "use an int, a float, a bool, a str, or a list of numbers"
        )
    scalar, is_list, length, is_optional = parts.groups()
    type = _SCALARS[scalar]
    if length:
        type = f"std::array<{type}, {length}>"
    elif is_list:
        type = "List<double>" if scalar == "float" else "List<Index>"
    return f"std::optional<{type}>" if is_optional else type


def signature_of(operator: "Declaration") -> Signature:
    declared = operator.signature
    return Signature(
        name=operator.name.rpartition("::")[2],
        operands=[Operand(slot.name, slot.is_list) for slot in declared.operands],
        results=[Result(result.name, result.saved, result.auxiliary) for result in declared.results],
        options=[Option(name, kind.schema) for name, kind in declared.kinds.items()],
    )


def committed(operators: Iterable["Declaration"]) -> dict[Path, str]:
    """The path and the text of the header of each operator that has a folder of native sources."""
    native = {folder.name for folder in SOURCES.glob("csrc_*/ops/*")}
    signatures = [signature for signature in map(signature_of, operators) if signature.name in native]
    return {SOURCES / "csrc_common/ops" / each.name / "arguments.h": header(each) for each in signatures}


if __name__ == "__main__":
    from accelops.extend._operator import OPERATORS

    for path, text in committed(OPERATORS.values()).items():
        if not path.exists() or path.read_text(encoding="utf-8") != text:  # A newer file would be compiled again.
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
