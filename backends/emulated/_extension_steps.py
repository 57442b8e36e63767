"""The steps of an extension's build. Each result has a folder and a lock in the cache, so that builds share them."""

import hashlib
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ..builder._cache import unfinished
from ..runtime import _store

_LINES_OF_ERRORS = 40


@dataclass(frozen=True)
class Step:
    output: str
    command: Sequence[str]  # It runs in the result's folder, and lacks only `-o`.
    reads: str  # It changes with everything that the command reads, apart from `needs` and `files`.
    needs: Sequence["Step"] = ()
    files: Mapping[str, str] = field(default_factory=dict)  # Their texts are written into the folder first.

    @cached_property
    def path(self) -> Path:
        key = hashlib.sha256(repr((self.output, self.command, self.reads, self.files)).encode()).hexdigest()
        return _store.cache_root() / "extensions" / key[:24] / self.output

    def is_done(self) -> bool:
        """The size is noted last. Opening a truncated library would end the process."""
        try:
            return self.path.with_name("size").read_bytes() == b"%d" % self.path.stat().st_size
        except OSError:
            return False


def made(step: Step, *, verbose: bool) -> Path:
    if not step.is_done():
        print(f"accelops: building {step.output} in {step.path.parent}", file=sys.stderr, flush=True)
        _make(step, verbose)
    return step.path


def _make(step: Step, verbose: bool) -> None:
    if step.is_done():
        return
    pool = ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0))))
    try:
        for future in [pool.submit(_make, need, verbose) for need in step.needs]:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
    with unfinished(step.path.parent) as directory:
        if not step.is_done():  # Another process may have held the lock.
            _run(step, directory / step.output, verbose)


def _run(step: Step, draft: Path, verbose: bool) -> None:
    folder = step.path.parent
    for name, text in step.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    command = [*step.command, "-o", str(draft)]
    if verbose:
        print(shlex.join(command), file=sys.stderr, flush=True)
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if verbose:
        print(done.stderr, end="", file=sys.stderr, flush=True)
    if done.returncode:
        first = "\n".join(line[:400] for line in done.stderr.splitlines()[:_LINES_OF_ERRORS])
        raise RuntimeError(f"cannot build {step.output.removesuffix('.o')}; verbose=True prints every error\n{first}")
    with draft.open("rb") as written:
        os.fsync(written.fileno())
    draft.replace(step.path)
    (folder / "size").write_bytes(b"%d" % step.path.stat().st_size)
