"""The two generated files that join a user's CUDA file to its operator: the header that it includes, and the entry."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..runtime import _store
from ._cache import unfinished
from ._header import Field, Signature, fields_of, header

_PUBLIC_TYPES = {"Index": "int64_t", "List": "std::vector"}


class Generated(NamedTuple):
    entry: Path  # It is compiled beside the user's sources.
    flags: list[str]  # These find the headers.


def written(signature: Signature) -> Generated:
    """The files lie in the cache, in a folder that is named by their text."""
    files = _texts(signature)
    folder = _store.cache_root() / "operators" / hashlib.sha256(repr(files).encode()).hexdigest()[:16]
    if not all((folder / name).exists() for name in files):
        with unfinished(folder) as directory:
            for name, text in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / "file").write_text(text, encoding="utf-8")
                (directory / "file").replace(folder / name)  # Another process may be compiling it.
    common = _store.SOURCES / "csrc_common"
    return Generated(folder / "entry.cu", [f"-I{folder / 'include'}", f"-I{common / 'public'}", f"-I{common}"])


def _texts(signature: Signature) -> Mapping[str, str]:
    fields = fields_of(signature)
    public = [
        f"// The named arguments of {signature.name}. This file is generated from its declaration.",
        "#pragma once",
        "#include <accelops/tensor.h>",
        "namespace accelops {",
        *_struct("Inputs", reads=[*fields.operands, *fields.options], writes=[]),
        *_struct("Forward : Inputs", reads=[], writes=fields.results),
        *_struct("Backward : Inputs", reads=[*fields.incoming, *fields.saved], writes=fields.outgoing),
        "}  // namespace accelops",
    ]
    inherited = "  fill(static_cast<accelops::Inputs&>(args), given);"
    entry = [
        "#include <accelops/operator.h>",
        '#include "given.h"',
        '#include "user_entry.h"',
        "namespace accelops::detail {",
        "void fill(accelops::Inputs& args, const given::Inputs& given) {",
        *_bindings([*fields.operands, *fields.options]),
        "}",
        "void fill(Forward& args, const given::ForwardArguments& given) {",
        inherited,
        *_bindings(fields.results),
        "}",
        "void fill(Backward& args, const given::BackwardArguments& given) {",
        inherited,
        *_bindings([*fields.incoming, *fields.saved, *fields.outgoing]),
        "}",
        "}  // namespace accelops::detail",
    ]
    return {
        "include/accelops/operator.h": "\n".join(public) + "\n",
        "given.h": header(signature._replace(name="given")),
        "entry.cu": "\n".join(entry) + "\n",
    }


def _struct(name: str, reads: Sequence[Field], writes: Sequence[Field]) -> list[str]:
    members = [f"  {_public_type(field, 'Input')} {field.name};" for field in reads]
    members += [f"  {_public_type(field, 'Output')} {field.name};" for field in writes]
    return [f"struct {name} {{", *members, "};"]


def _public_type(field: Field, tensor: str) -> str:
    types = _PUBLIC_TYPES | {"TensorArgument": tensor, "TensorList": f"std::vector<{tensor}>"}
    return re.sub(r"\w+", lambda word: types.get(word[0], word[0]), field.type)


def _bindings(fields: Sequence[Field]) -> list[str]:
    return [f'  Binder::bind(args.{field.name}, given.{field.name}, "{field.name}");' for field in fields]
