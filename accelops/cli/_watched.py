"""Running the checks in a second process, so that a crash or a hang there still leaves a report."""

import argparse
import json
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO

from . import _checks, _report
from ._report import Record

# `-c` would put the working directory first, where a checkout could hide the install.
_START = "import sys; sys.path[:] = sys.argv[1:]; from accelops.cli._watched import _work; _work()"


def timeout(args: argparse.Namespace) -> float:
    return float(args.timeout or (3600 if args.full else 900))


def check(args: argparse.Namespace, share: tuple[int, int] | None, path: Path | None) -> Record:
    """`share` is that of `_checks.entries`. The report is saved at `path` too."""
    if path and (path.is_file() or not path.exists()):  # if this process is killed, no earlier file stands for it
        _report.write(_report.dumps(_checks.assemble(args, [{"problems": ["it did not finish"]}])), path)
    with tempfile.TemporaryFile() as orders, tempfile.TemporaryFile() as journal:
        pickle.dump((args, share, journal.fileno()), orders)
        orders.seek(0)
        child = subprocess.Popen([sys.executable, "-c", _START, *sys.path], stdin=orders, pass_fds=[journal.fileno()])
        try:
            code = child.wait(timeout(args))
            fate = (
                f"it was ended by signal {-code}, {signal.strsignal(-code)}," if code < 0 else f"it exited with {code}"
            )
        except subprocess.TimeoutExpired:
            fate = f"it passed its --timeout of {timeout(args):g} s"
        finally:
            child.kill()  # and no wait: a process that is stuck in a driver may never end
        journal.seek(0)
        entries = [json.loads(line) for line in journal if line.endswith(b"\n")]
    if not entries or entries[-1]:
        running = next((entry["running"] for entry in reversed(entries) if "running" in entry), "its start")
        entries.append({"problems": [f"{fate} during {running}"]})
    _report.write(_report.dumps(report := _checks.assemble(args, entries)), path)
    return report


def _work() -> None:
    args, share, descriptor = pickle.load(sys.stdin.buffer)
    with open(descriptor, "w", encoding="utf-8") as journal:
        try:
            for entry in _checks.entries(args, share):
                _note(journal, entry)
        except (ValueError, RuntimeError, OSError) as error:
            _note(journal, {"problems": [str(error)]})
        _note(journal, {})  # the end


def _note(journal: IO[str], entry: Record) -> None:
    print(_report.dumps(entry, indent=None), end="", file=journal, flush=True)
