"""Copying a user's sources through the source pass, with the headers of theirs that they include."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..builder._cache import unfinished
from ..runtime import _store
from ._translation import translated

INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>)', re.MULTILINE)
# Code that has one of these may have been built for one warp size, or sized its launch by it.
_ASKS_FOR_ITS_WARP = re.compile(r"C10_WARP_SIZE|warp_size\(\)|(\.|->)warpSize|DevAttrWarpSize|__HIP|USE_ROCM|WAVEFRONT")


class Mirror(NamedTuple):
    sources: list[Path]
    flags: list[str]
    digest: str


def mirrored(
    sources: Sequence[str | Path], include_dirs: Sequence[str | Path] = (), rewrite: Callable[[str], str] = str
) -> Mirror:
    """The copies lie as the originals do, so relative includes work. Messages name the originals and their lines.

    `rewrite` gets each file's text before the pass does.
    """
    files, folders = ([Path(os.path.abspath(each)) for each in given] for given in (sources, include_dirs))
    texts = dict(_reachable(files, folders))
    copies = {path: f'#line 1 "{_quoted(path)}"\n{translated(rewrite(text))}\n' for path, text in texts.items()}
    digest = hashlib.sha256(ascii((copies, folders)).encode()).hexdigest()[:16]
    root = _store.cache_root() / "sources" / digest
    if not root.is_dir():
        _write(root, copies, folders)
    flags = [f"-I{_within(root, folder)}" for folder in folders]
    if any(map(_ASKS_FOR_ITS_WARP.search, texts.values())):
        flags.append("-DEMULATED_KNOWS_ITS_WARP")
    return Mirror(sources=[_within(root, file) for file in files], flags=flags, digest=digest)


def _reachable(files: Sequence[Path], folders: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    """Each file with its text. Bytes that are not UTF-8, as in an old comment, stay as they are."""
    waiting, seen = list(files), set()
    while waiting:
        path = waiting.pop()
        if path in seen:
            continue
        seen.add(path)
        try:
            text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
        except OSError as error:
            raise ValueError(f"the source {str(path)!r} cannot be read ({error.strerror}); check its path") from None
        if "\0" in text:
            raise ValueError(f"the source {str(path)!r} is binary, or UTF-16; save it as UTF-8")
        yield path, text
        for quoted, angled in INCLUDE.findall(text):
            places = (folder / (quoted or angled) for folder in ([path.parent, *folders] if quoted else folders))
            if found := next((place for place in places if os.path.isfile(place)), None):
                waiting.append(Path(os.path.normpath(found)))


def _within(root: Path, path: Path) -> Path:
    return root / path.relative_to(path.anchor)


def _quoted(path: Path) -> str:
    return str(path).replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


def _write(root: Path, copies: dict[Path, str], folders: Sequence[Path]) -> None:
    """The folder appears whole."""
    with unfinished(root.parent) as directory:
        if root.is_dir():  # Another process has held the lock.
            return
        draft = directory / "whole"
        for folder in (*folders, *(path.parent for path in copies)):
            _within(draft, folder).mkdir(parents=True, exist_ok=True)
        for path, text in copies.items():
            _within(draft, path).write_text(text, encoding="utf-8", errors="surrogateescape")
        draft.rename(root)
