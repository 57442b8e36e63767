"""Building after the install, into a cache that many processes and nodes may share."""

import fcntl
import hashlib
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..runtime import _store
from ._build import Target, build


def cached(targets: Sequence[Target]) -> list[Path]:
    """The libraries, built unless they are there and whole."""
    folder = _store.cache_folder(str(targets[0].manifest.get("machine", platform.machine()))) / _key(targets)
    libraries = [folder / target.library for target in targets]
    if not _store.faults(libraries):
        return libraries
    with unfinished(folder) as directory:
        if _store.faults(libraries):
            print(f"accelops: building in {folder}", file=sys.stderr, flush=True)
            for library in build(targets, directory):
                _publish(library, folder)
    return libraries


@contextmanager
def unfinished(folder: Path) -> Iterator[Path]:
    """Lock a folder of the cache, and give a temporary one in it. The kernel ends the lock with its holder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            _remove_abandoned(folder)
            # Changing the folder first also makes NFS forget that the libraries were missing.
            with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder) as directory:
                yield Path(directory)
            _remove_abandoned(folder)  # A killed build's compiler may have been writing there the first time.
    except OSError as error:
        raise RuntimeError(
            f"cannot build in {_store.cache_root()} ({error}); set ACCELOPS_CACHE_DIR to another folder"
        ) from error


def described(targets: Sequence[Target]) -> dict[Path, dict[str, object]]:
    return {library: _store.manifest(library) for library in cached(targets)}


def _remove_abandoned(folder: Path) -> None:
    for abandoned in folder.glob("unfinished-*"):
        shutil.rmtree(abandoned, ignore_errors=True)


def _publish(library: Path, folder: Path) -> None:
    """Loaders look for the manifest, so that comes last."""
    for file in library, library.with_suffix(".json"):
        with file.open("rb") as written:
            os.fsync(written.fileno())
        file.replace(folder / file.name)


def _key(targets: Sequence[Target]) -> str:
    """Of the compiler, its flags, and every file in a folder that it reads. Where those lie does not count."""
    words = [word for target in targets for command in target.compilers.values() for word in command]
    folders = [folder for target in targets if target.digest is None for folder in _folders(target)]
    read = _store.digest(_store.sources_in(dict.fromkeys(folders))), [target.digest for target in targets]
    parts = [target.manifest for target in targets], [word for word in words if not word.startswith("-I")], read
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _folders(target: Target) -> list[Path]:
    included = [Path(word[2:]) for command in target.compilers.values() for word in command if word.startswith("-I")]
    return [*(source.parent for source in target.compilers), *included]
