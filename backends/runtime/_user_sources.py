"""What an operator's own library is built from, and where one that is already built may lie."""

import hashlib
import os
import platform
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from accelops.extend import Declaration

from ..builder._header import fields_of, signature_of
from . import _store

_COMMENT_OR_STRING = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_INCLUDE = re.compile(r'[ \t]*#[ \t]*include\b[ \t]*(?:"([^"]+)"|(<))?')


class UserSources:
    def __init__(self, operator: Declaration) -> None:
        self.operator = operator
        self.signature = signature_of(operator)
        fields_of(self.signature)  # This refuses the arguments that C++ cannot take.
        self._prefix = f"libaccelops_op.{operator.name.replace('::', '.')}."

    @cached_property
    def files(self) -> list[Path]:
        """The sources, and the headers that they include by quotes and that lie relative to them."""
        files = list(self.operator.sources)
        for file in files:
            if not file.is_file():
                raise FileNotFoundError(f"{file}, a source of {self.operator.name}, is missing; restore it")
            files += [header for header in dict.fromkeys(_included(file)) if header not in files]
        return files

    @cached_property
    def facts(self) -> dict[str, str]:
        """What the manifest says of them. Only `folder` depends on where they lie."""
        contents = [(file.name, _store.digest([file])) for file in self.files]
        return {
            "declaration": hashlib.sha256(repr(self.signature).encode()).hexdigest(),
            "files": hashlib.sha256(repr(contents).encode()).hexdigest(),
            "folder": str(self.folder),
        }

    @property
    def folder(self) -> Path:
        """A package's own libraries lie beside its first source."""
        return self.operator.sources[0].parent

    def library_name(self, variant: str) -> str:
        """The variant is an emulator's name, or a vendor's with its toolkit's major version, as in "cuda13"."""
        return f"{self._prefix}{variant}.so"

    def in_place(self, variants: str) -> list[Path]:
        return sorted(self.folder.glob(self.library_name(variants)), reverse=True)

    def in_cache(self, variants: str) -> list[Path]:
        """Those that were built from these very files, the latest first. This needs no compiler."""
        found = []
        if os.access(_store.cache_root(), os.X_OK):
            for library in _store.cache_folder(platform.machine()).glob(f"*/{self.library_name(variants)}"):
                with suppress(RuntimeError):  # A library that is not whole is built again.
                    if self.facts.items() <= _store.manifest(library).items():
                        found.append(library)
        return sorted(found, key=os.path.getmtime, reverse=True)

    def staleness(self, manifest: Mapping[str, object]) -> str | None:
        if manifest.get("declaration") != self.facts["declaration"]:
            return "the operator's arguments or results have changed since it was built"
        if manifest.get("files") != self.facts["files"]:
            return f"one of {', '.join(file.name for file in self.files)} has changed since it was built"
        return None

    def deliver(self, library: Path) -> Path:
        """Copy a library of the cache to its place beside the sources."""
        try:
            for file in library, library.with_suffix(".json"):
                (self.folder / file.name).unlink(missing_ok=True)  # A running process may have it mapped.
                shutil.copy(file, self.folder)
        except OSError as error:
            raise RuntimeError(f"cannot write to {self.folder} ({error}); leave out --in-place") from error
        return self.folder / library.name


def _included(file: Path) -> Iterator[Path]:
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    code = _COMMENT_OR_STRING.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    for number, line in enumerate(code.split("\n"), 1):
        if not (include := _INCLUDE.match(line)) or include[2]:
            continue
        if not include[1]:
            raise ValueError(
                f"{file}:{number} includes a macro, so accelops could not tell when that header changes; "
                "name the header itself, in quotes"
            )
        if (header := file.parent / include[1]).is_file():
            yield header.parent.resolve() / header.name
