"""Running the checks in a second process, so that a crash or a hang there still leaves a report."""

import argparse
import json
import subprocess
import tempfile
from functools import partial
from typing import IO

from .._fleet.record import Record, dumps
from . import _checks, _worker

_THE_END: Record = {}


def timeout(args: argparse.Namespace) -> float:
    return float(args.timeout or (3600 if args.full else 900))


def check(args: argparse.Namespace, share: tuple[int, int] | None) -> Record:
    """`share` is that of `_checks.entries`."""
    with tempfile.TemporaryFile() as journal:
        child = _worker.start(partial(_work, args, share), output=journal)
        try:
            fate = _worker.fate(child.wait(timeout(args)))
        except subprocess.TimeoutExpired:
            fate = f"it passed its --timeout of {timeout(args):g} s"
        finally:
            child.kill()  # There is no wait, since a process that is stuck in a driver may never end.
        journal.seek(0)
        entries = [json.loads(line) for line in journal if line.endswith(b"\n")]
    if _THE_END not in entries:
        running = next((entry["running"] for entry in reversed(entries) if "running" in entry), "its start")
        entries.append({"problems": [f"{fate} during {running}"]})
    return _checks.assemble(args, entries)


def _work(args: argparse.Namespace, share: tuple[int, int] | None, journal: IO[bytes]) -> None:
    def note(entry: Record) -> None:
        journal.write(dumps(entry, indent=None).encode())
        journal.flush()

    try:
        for entry in _checks.entries(args, share):
            note(entry)
    except (ValueError, RuntimeError, OSError) as error:
        note({"problems": [str(error)]})
    note(_THE_END)
