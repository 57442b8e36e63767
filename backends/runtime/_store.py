"""Where built libraries lie, and the manifest beside each, which says whether it may be opened."""

import hashlib
import json
import os
import platform
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

SOURCES = next(folder for folder in Path(__file__).resolve().parents if (folder / "csrc_cpu").is_dir())
_SUFFIXES = ".h", ".cuh", ".hpp", ".cu", ".cpp"


def digest(files: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for file in files:
        total.update(file.read_bytes())
    return total.hexdigest()


def sources_in(folders: Iterable[Path]) -> list[Path]:
    """The stand-ins for torch's CUDA headers are read only by extensions, so they count only where they are named."""
    return [
        file
        for folder in folders
        for file in sorted(folder.rglob("*"))
        if file.suffix in _SUFFIXES and not (folder.name == "csrc_emulator" and file.is_relative_to(folder / "torch"))
    ]


@cache
def sources() -> str:
    """Names this release's native code, wherever it is installed."""
    return digest(sources_in(sorted(SOURCES.glob("csrc_*"))))[:16]


def cache_root() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "accelops")
    return Path(os.path.expanduser(os.environ.get("ACCELOPS_CACHE_DIR") or usual)).absolute()


def cache_folder(machine: str) -> Path:
    """It has a folder for each compiler and list of architectures. A node needs no compiler to look there."""
    return cache_root() / f"{sources()}-{machine}"


def installed(directory: Path, pattern: str) -> list[Path]:
    return sorted(directory.glob(f"libaccelops_{pattern}.so"), reverse=True)


def libraries(directory: Path, pattern: str) -> list[Path]:
    """Those of `accelops build`, the latest first, and then the install's own."""
    built = []
    if os.access(cache_root(), os.X_OK):
        built = list(cache_folder(platform.machine()).glob(f"*/libaccelops_{pattern}.json"))
    latest = sorted(built, key=os.path.getmtime, reverse=True)
    return [*(path.with_suffix(".so") for path in latest), *installed(directory, pattern)]


def write_manifest(library: Path, facts: Mapping[str, object]) -> None:
    content = {"machine": platform.machine(), **facts, "sources": sources(), "sha256": digest([library])}
    library.with_suffix(".json").write_text(json.dumps(content), encoding="utf-8")


def manifest(library: Path) -> dict[str, Any]:
    """Of a library that is whole and ours. Opening a truncated one would end the process with SIGBUS."""
    try:
        facts = dict(json.loads(library.with_suffix(".json").read_bytes()))
        whole = facts["sha256"] == digest([library])
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise RuntimeError(f"{library} or its manifest is unreadable ({error})") from None
    if not whole:
        raise RuntimeError(f"{library} is corrupt, or was changed after its build")
    if facts.get("sources") != sources() and not facts.get("any_release"):
        raise RuntimeError(f"{library} was built from other sources than this accelops has")
    return facts


def faults(paths: Iterable[Path]) -> list[str]:
    found = []
    for path in paths:
        try:
            manifest(path)
        except RuntimeError as error:
            found.append(str(error))
    return found
